//! One Consume stream, passed to a sink until there is a reason to stop.

use std::{
    collections::HashSet,
    io::{self, IsTerminal},
    time::Duration,
};

use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_util::sync::CancellationToken;
use tonic::Streaming;

use super::receipts::Receipts;
use crate::{
    cli::{
        error::{Error, Exit, Result},
        signals, terminal,
    },
    pb::{self, NoticeKind},
};

/// After Ctrl-C, for the write under way. Without a limit a stalled reader would hold the command.
const WRITE_GRACE: Duration = Duration::from_secs(1);
const DRAIN_GRACE: Duration = Duration::from_secs(5);

/// Where deliveries go: standard output, or another queue.
pub trait Sink {
    async fn take(&mut self, deliveries: Vec<pb::Delivery>) -> Taken;
}

#[derive(Default)]
pub struct Taken {
    /// Of those that are safely there.
    pub ack_ids: Vec<String>,
    /// Why the others are not.
    pub error: Option<Error>,
}

pub struct Session<'a, S> {
    responses: Streaming<pb::ConsumeResponse>,
    sink: &'a mut S,
    receipts: Receipts,
    stop: CancellationToken,
    /// Set while the gateway may still deliver.
    consumer_id: Option<String>,
    /// Their silence does not show that their queues are empty.
    interrupted: HashSet<Option<pb::SourceKey>>,
    written: u64,
}

impl<'a, S: Sink> Session<'a, S> {
    pub fn new(
        responses: Streaming<pb::ConsumeResponse>,
        sink: &'a mut S,
        receipts: Receipts,
    ) -> Result<Self> {
        Ok(Self {
            responses,
            sink,
            receipts,
            stop: signals::stop_requests()?,
            consumer_id: None,
            interrupted: HashSet::new(),
            written: 0,
        })
    }

    /// Whatever was not written goes back to its queue when the stream is dropped.
    pub async fn run(mut self, count: Option<u64>, wait: Option<Duration>) -> Result<()> {
        let copied = self.copy(count.unwrap_or(u64::MAX), wait).await;
        if !self.receipts.is_empty() {
            // Should this fail, the cost is only that the acknowledgements fetch messages in vain.
            let _ = timeout(DRAIN_GRACE, self.detach()).await;
        }
        let acknowledged = self.receipts.finish().await;
        copied.and(acknowledged)?;
        match count {
            Some(count) if self.written < count && !self.stop.is_cancelled() => {
                Err(Exit::Incomplete
                    .because(format!("only {} of {count} messages came", self.written)))
            }
            _ => Ok(()),
        }
    }

    async fn copy(&mut self, limit: u64, wait: Option<Duration>) -> Result<()> {
        let mut idle_since = Instant::now();
        while self.written < limit {
            let wait = wait.filter(|_| self.interrupted.is_empty());
            // In this order, one Ack covers every response that was ready.
            let response = tokio::select! {
                biased;
                () = self.stop.cancelled() => break,
                response = self.responses.message() => response,
                () = self.receipts.due() => {
                    self.receipts.send().await;
                    // The broker may have been waiting for just that.
                    idle_since = Instant::now();
                    continue;
                }
                () = sleep_until(idle_since + wait.unwrap_or_default()), if wait.is_some() => break,
            };
            let Some(response) = response.inspect_err(|_| self.consumer_id = None)? else { break };
            if !self.interrupted.is_empty() {
                idle_since = Instant::now();
            }
            if let Some(notice) = response.notice {
                self.heed(notice);
            }
            if !response.deliveries.is_empty() {
                self.write(response.deliveries, limit - self.written).await?;
                idle_since = Instant::now();
            }
        }
        Ok(())
    }

    async fn write(&mut self, mut deliveries: Vec<pb::Delivery>, most: u64) -> Result<()> {
        deliveries.truncate(most.try_into().unwrap_or(usize::MAX));
        let given_up = async {
            self.stop.cancelled().await;
            sleep(WRITE_GRACE).await;
        };
        let Taken { ack_ids, error } = tokio::select! {
            taken = self.sink.take(deliveries) => taken,
            () = given_up => return Ok(()),
        };
        self.written += ack_ids.len() as u64;
        self.receipts.add(ack_ids);
        error.map_or(Ok(()), |error| {
            Err(error.exit.because(format!("{error}\nthat message was not acknowledged")))
        })
    }

    fn heed(&mut self, notice: pb::Notice) {
        // The id changes after an outage. It is kept only while there is something to drain.
        if self.consumer_id.is_some() || notice.kind() == NoticeKind::Ready {
            self.consumer_id = Some(notice.consumer_id.clone());
        }
        match notice.kind() {
            NoticeKind::Interrupted => _ = self.interrupted.insert(notice.source.clone()),
            NoticeKind::Resumed | NoticeKind::SourceFailed => {
                _ = self.interrupted.remove(&notice.source)
            }
            _ => {}
        }
        let news = match notice.kind() {
            NoticeKind::Ready => {
                if !io::stderr().is_terminal() {
                    return;
                }
                "waiting for messages; Ctrl-C stops"
            }
            NoticeKind::Draining => {
                self.consumer_id = None;
                self.receipts.release();
                return;
            }
            NoticeKind::Interrupted => "the gateway lost the broker; waiting for it",
            NoticeKind::Resumed if notice.messages_missed => "resumed; some messages were missed",
            NoticeKind::Resumed => "resumed",
            NoticeKind::SourceFailed => "a source failed",
            NoticeKind::Unspecified
            | NoticeKind::Heartbeat
            | NoticeKind::SourceAdded
            | NoticeKind::SourceRemoved => return,
        };
        match notice.failure {
            Some(failure) => terminal::warn(format!("{news} ({})", Error::from(failure))),
            None => terminal::warn(news),
        }
    }

    /// Returns once the gateway says that no delivery follows.
    async fn detach(&mut self) {
        let Some(consumer_id) = self.consumer_id.take() else { return };
        if !self.receipts.stop_deliveries(consumer_id).await {
            return;
        }
        while let Ok(Some(response)) = self.responses.message().await {
            if response.notice.is_some_and(|notice| notice.kind() == NoticeKind::Draining) {
                return;
            }
        }
    }
}
