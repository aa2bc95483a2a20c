//! Consumes, records and settles, and opens a new stream whenever one ends.

use std::sync::Arc;

use rabbitgate::pb::*;
use tokio::time::sleep;
use tonic::Status;

use super::{Incident, Ledger};
use crate::support::*;

/// The body of a job that kills every worker that gets it.
pub const POISON: &str = "poison";

pub struct Worker {
    pub client: Client,
    pub queue: &'static str,
    pub prefetch: u32,
    /// A message that is sent for a retry counts as received only once it has come back.
    pub retry_one_in: Option<usize>,
    /// It dies at the first delivery of these, with nothing of that response recorded or settled.
    pub dies_one_in: Option<usize>,
}

impl Worker {
    pub fn new(client: &Client, queue: &'static str) -> Self {
        Self { client: client.clone(), queue, prefetch: 0, retry_one_in: None, dies_one_in: None }
    }

    pub(super) async fn run(self, ledger: Arc<Ledger>) {
        loop {
            // Why it ended makes no difference to what a worker does next.
            let _ = self.consume(&ledger).await;
            ledger.note(Incident::StreamEnded);
            sleep(millis(100)).await;
        }
    }

    async fn consume(&self, ledger: &Ledger) -> Result<(), Status> {
        let request = from_queue_with(self.queue, prefetch(self.prefetch));
        let mut stream = self.client.consumer().consume(request).await?.into_inner();
        while let Some(response) = stream.message().await? {
            if response.notice.is_some_and(|notice| notice.kind() == NoticeKind::Interrupted) {
                ledger.note(Incident::Interrupted);
            }
            if response.deliveries.iter().any(|delivery| self.dies_of(delivery)) {
                ledger.note(Incident::WorkerDied);
                break;
            }
            let (done, to_retry) = self.record(response.deliveries, ledger);
            if !done.is_empty() {
                self.settle(done, None, ledger).await;
            }
            if !to_retry.is_empty()
                && !self.settle(to_retry.clone(), Some(NackAction::Retry), ledger).await
            {
                self.settle(to_retry, Some(NackAction::Requeue), ledger).await;
            }
        }
        Ok(())
    }

    fn dies_of(&self, delivery: &Delivery) -> bool {
        body(delivery) == POISON || is_new_and_chosen(delivery, self.dies_one_in)
    }

    /// Returns the ack ids of the deliveries to acknowledge, and of those to retry.
    fn record(&self, deliveries: Vec<Delivery>, ledger: &Ledger) -> (Vec<String>, Vec<String>) {
        let (mut done, mut to_retry) = (Vec::new(), Vec::new());
        for delivery in deliveries {
            if delivery.redelivered {
                ledger.note(Incident::Redelivered);
            }
            if delivery.attempt > 1 {
                ledger.note(Incident::Retried);
            }
            if is_new_and_chosen(&delivery, self.retry_one_in) {
                to_retry.push(delivery.ack_id);
            } else {
                ledger.receive(body(&delivery).as_bytes());
                done.push(delivery.ack_id);
            }
        }
        (done, to_retry)
    }

    /// Acknowledges, unless given a nack's action. Returns whether the call succeeded.
    async fn settle(
        &self,
        ack_ids: Vec<String>,
        nack: Option<NackAction>,
        ledger: &Ledger,
    ) -> bool {
        let mut service = self.client.consumer();
        let call = async {
            match nack {
                None => {
                    let request = AckRequest { ack_ids, ..Default::default() };
                    service.ack(with_deadline(request, ledger.deadline)).await.map(drop)
                }
                Some(action) => {
                    let action = action.into();
                    let request = NackRequest { ack_ids, action, ..Default::default() };
                    service.nack(with_deadline(request, ledger.deadline)).await.map(drop)
                }
            }
        };
        let answer = ledger.timed(call).await;
        if let Some(Err(status)) = &answer {
            ledger.note(Incident::SettleFailed(reason(status)));
        }
        matches!(answer, Some(Ok(())))
    }
}

fn is_new_and_chosen(delivery: &Delivery, one_in: Option<usize>) -> bool {
    let chosen = Ledger::id_in(body(delivery).as_bytes()).zip(one_in);
    let is_new = delivery.attempt == 1 && !delivery.redelivered;
    is_new && chosen.is_some_and(|(id, one_in)| id.is_multiple_of(one_in))
}
