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
    quota::{Budget, Permit},
};

/// A client that leaves this many notices unread has stopped reading.
const UNREAD_NOTICES: usize = 8192;

enum Item {
    Response(Box<ConsumeStreamResponse>, Slot),
    End(Result<()>),
}

/// The right to queue one response, given back when the client takes it.
pub struct Slot {
    _turn: Option<OwnedSemaphorePermit>,
    memory: Permit,
}

impl Slot {
    /// Counts the response at the size that it has turned out to have.
    pub fn cover(&mut self, bytes: usize) {
        self.memory.grow_to(bytes);
    }
}

pub struct Output {
    memory: Budget,
    items: mpsc::UnboundedSender<Item>,
    /// One batch waits at a time, so the next grows for as long as the client is busy.
    batches: Arc<Semaphore>,
    notices: Arc<Semaphore>,
    busy: AtomicBool,
}

/// Dropping it ends the consumer.
pub struct Responses(mpsc::UnboundedReceiver<Item>);

pub(super) fn channel(memory: &Budget) -> (Output, Responses) {
    let (items, received) = mpsc::unbounded_channel();
    let output = Output {
        memory: memory.clone(),
        items,
        batches: Semaphore::new(1).into(),
        notices: Semaphore::new(UNREAD_NOTICES).into(),
        busy: false.into(),
    };
    (output, Responses(received))
}

impl Output {
    /// Waits until a response of about that size may be queued.
    pub fn slot(&self, bytes: usize) -> impl Future<Output = Slot> + use<> {
        let (batches, memory) = (self.batches.clone(), self.memory.clone());
        async move {
            Slot { _turn: batches.acquire_owned().await.ok(), memory: memory.take(bytes).await }
        }
    }

    pub fn send(&self, response: ConsumeStreamResponse, slot: Slot) {
        self.busy.store(true, Ordering::Relaxed);
        let _ = self.items.send(Item::Response(response.into(), slot));
    }

    /// Never waits, so that a slow reader holds up no settlement. Returns whether there was room.
    pub fn notify(&self, notice: Notice) -> bool {
        let Ok(turn) = self.notices.clone().try_acquire_owned() else { return false };
        let response = ConsumeStreamResponse { notice: Some(notice), ..Default::default() };
        let slot = Slot { _turn: Some(turn), memory: self.memory.force(size_of_val(&response)) };
        let _ = self.items.send(Item::Response(response.into(), slot));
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

    pub fn is_abandoned(&self) -> bool {
        self.items.is_closed()
    }

    pub async fn abandoned(&self) {
        self.items.closed().await;
    }
}

impl Stream for Responses {
    type Item = Result<ConsumeStreamResponse>;

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Poll::Ready(match ready!(self.0.poll_recv(cx)) {
            Some(Item::Response(response, _slot)) => Some(Ok(*response)),
            Some(Item::End(outcome)) => {
                self.0.close();
                outcome.err().map(Err)
            }
            None => None,
        })
    }
}
