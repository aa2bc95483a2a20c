//! A consumer's responses on their way to the client.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, ready},
};

use futures_util::Stream;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};

use crate::{
    model::Result,
    pb::{ConsumeStreamResponse, Notice},
};

/// A client that leaves this many notices unread has stopped reading.
const UNREAD_NOTICES: usize = 8192;

enum Item {
    Response(ConsumeStreamResponse, Room),
    End(Result<()>),
}

/// The right to queue one response, given back when the client takes it.
pub(super) type Room = Option<OwnedSemaphorePermit>;

pub(super) struct Output {
    items: mpsc::UnboundedSender<Item>,
    /// One batch waits at a time, so the next grows for as long as the client is busy.
    batches: Arc<Semaphore>,
    notices: Arc<Semaphore>,
    busy: AtomicBool,
}

/// Dropping it ends the consumer.
pub struct Responses(mpsc::UnboundedReceiver<Item>);

pub(super) fn channel() -> (Output, Responses) {
    let (items, received) = mpsc::unbounded_channel();
    let output = Output {
        items,
        batches: Semaphore::new(1).into(),
        notices: Semaphore::new(UNREAD_NOTICES).into(),
        busy: false.into(),
    };
    (output, Responses(received))
}

impl Output {
    pub fn room(&self) -> impl Future<Output = Room> + use<> {
        let batches = self.batches.clone();
        async move { batches.acquire_owned().await.ok() }
    }

    pub fn send(&self, response: ConsumeStreamResponse, room: Room) {
        self.busy.store(true, Ordering::Relaxed);
        let _ = self.items.send(Item::Response(response, room));
    }

    /// Never waits, so that a slow reader holds up no settlement. Returns whether there was room.
    pub fn notify(&self, notice: Notice) -> bool {
        let Ok(room) = self.notices.clone().try_acquire_owned() else { return false };
        let _ = self.items.send(Item::Response(
            ConsumeStreamResponse { notice: Some(notice), ..Default::default() },
            Some(room),
        ));
        true
    }

    /// Whether nothing was sent since this was last asked, and nothing waits to be read.
    pub fn was_idle(&self) -> bool {
        !self.busy.swap(false, Ordering::Relaxed)
            && self.batches.available_permits() > 0
            && self.notices.available_permits() == UNREAD_NOTICES
    }

    pub fn end(&self, outcome: Result<()>) {
        let _ = self.items.send(Item::End(outcome));
    }

    pub async fn abandoned(&self) {
        self.items.closed().await;
    }
}

impl Stream for Responses {
    type Item = Result<ConsumeStreamResponse>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Poll::Ready(match ready!(self.0.poll_recv(cx)) {
            Some(Item::Response(response, _room)) => Some(Ok(response)),
            Some(Item::End(outcome)) => {
                self.0.close();
                outcome.err().map(Err)
            }
            None => None,
        })
    }
}
