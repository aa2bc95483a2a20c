//! The receiving end of a Consume call.

use std::{collections::VecDeque, time::Duration};

use rabbitgate::pb::{ConsumeResponse, Delivery, Notice, NoticeKind};
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::{PATIENCE, within};

/// Reads only when asked, and keeps deliveries and notices until they are asked for.
/// Dropping it cancels the call.
#[derive(Debug)]
pub struct Consumer {
    pub id: String,
    /// The raw responses, for a test that cares how deliveries are grouped.
    pub stream: Streaming<ConsumeResponse>,
    deliveries: VecDeque<Delivery>,
    notices: VecDeque<Notice>,
}

impl Consumer {
    /// Waits for READY, which must come first.
    pub async fn ready(stream: Streaming<ConsumeResponse>) -> Result<Self, Status> {
        let (deliveries, notices) = Default::default();
        let mut consumer = Self { id: String::new(), stream, deliveries, notices };
        within(PATIENCE, "READY", consumer.read()).await?;
        let first = consumer.notices.pop_front().expect("a stream starts with a notice");
        assert_eq!(first.kind(), NoticeKind::Ready);
        consumer.id = first.consumer_id;
        Ok(consumer)
    }

    pub async fn next(&mut self) -> Delivery {
        within(PATIENCE, "a delivery", self.try_next()).await.unwrap().expect("the stream ended")
    }

    /// The next delivery, however long it takes, or the stream's end. It is safe to cancel.
    pub async fn try_next(&mut self) -> Result<Option<Delivery>, Status> {
        while self.deliveries.is_empty() && self.read().await? {}
        Ok(self.deliveries.pop_front())
    }

    pub async fn take(&mut self, count: usize) -> Vec<Delivery> {
        let mut taken = Vec::with_capacity(count);
        while taken.len() < count {
            taken.push(self.next().await);
        }
        taken
    }

    /// The oldest notice of that kind that has not been returned yet.
    pub async fn notice(&mut self, kind: NoticeKind) -> Notice {
        let search = async {
            loop {
                if let Some(index) = self.notices.iter().position(|notice| notice.kind() == kind) {
                    return self.notices.remove(index).unwrap();
                }
                assert!(self.read().await.unwrap(), "the stream ended before {kind:?}");
            }
        };
        within(PATIENCE, kind.as_str_name(), search).await
    }

    /// Asserts that the stream stays open and delivers nothing for that long.
    pub async fn assert_idle(&mut self, period: Duration) {
        if let Ok(event) = timeout(period, self.try_next()).await {
            panic!("expected an idle stream, got {event:?}");
        }
    }

    /// Reads to the end, and returns the call's status.
    pub async fn end(&mut self) -> Result<(), Status> {
        let rest = async {
            while self.read().await? {}
            Ok(())
        };
        within(PATIENCE, "the stream to end", rest).await
    }

    /// False once the stream has ended OK.
    async fn read(&mut self) -> Result<bool, Status> {
        let Some(response) = self.stream.message().await? else { return Ok(false) };
        self.deliveries.extend(response.deliveries);
        self.notices.extend(response.notice);
        Ok(true)
    }
}
