//! Publishes numbered messages at a steady rate, and records every verdict.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use rabbitgate::pb::*;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Ledger;
use crate::support::*;

const MESSAGES_PER_STREAM_REQUEST: usize = 100;

type Verdict = Result<(), Reason>;

#[derive(Clone, Copy)]
pub enum Door {
    Unary,
    Batch,
    Stream,
}

pub struct Publisher {
    pub client: Client,
    pub queue: &'static str,
    pub door: Door,
    pub guarantee: Guarantee,
    /// Messages in flight at once.
    pub round: usize,
    /// Confirmed messages a second. It catches up after an outage.
    pub rate: f64,
}

impl Publisher {
    pub fn new(client: &Client, queue: &'static str) -> Self {
        let (client, guarantee) = (client.clone(), Guarantee::Confirmed);
        Self { client, queue, door: Door::Unary, guarantee, round: 4, rate: 50.0 }
    }

    pub(super) async fn run(self, ledger: Arc<Ledger>, stop: CancellationToken) {
        let mut due = Instant::now();
        while !stop.is_cancelled() {
            let confirmed = self.publish_round(&ledger).await;
            if confirmed < self.round {
                sleep(millis(200)).await;
            }
            due += Duration::from_secs_f64(confirmed as f64 / self.rate);
            stop.run_until_cancelled(sleep_until(due)).await;
        }
    }

    /// Returns how many were confirmed.
    async fn publish_round(&self, ledger: &Ledger) -> usize {
        let ids = ledger.attempt(self.round);
        let request = |id| PublishRequest {
            guarantee: self.guarantee.into(),
            ..to_queue(self.queue, Ledger::body_of(id))
        };
        let requests: Vec<_> = ids.clone().map(request).collect();
        let answered = match self.door {
            Door::Unary => ledger.timed(self.singly(requests, ledger.deadline)).await,
            Door::Batch => ledger.timed(self.batched(requests, ledger.deadline)).await,
            Door::Stream => ledger.timed(self.streamed(requests)).await,
        };
        let mut verdicts = answered.unwrap_or_default();
        verdicts.resize(self.round, Err(Reason::Unspecified));
        for (id, verdict) in ids.zip(&verdicts) {
            ledger.answer(id, *verdict);
        }
        verdicts.iter().filter(|verdict| verdict.is_ok()).count()
    }

    async fn singly(&self, requests: Vec<PublishRequest>, deadline: Duration) -> Vec<Verdict> {
        let mut calls = Vec::new();
        for request in requests {
            calls.push(self.client.publish(with_deadline(request, deadline)));
        }
        let answers = join_all(calls).await;
        answers.into_iter().map(|answer| answer.map(drop).map_err(|e| reason(&e))).collect()
    }

    async fn batched(&self, requests: Vec<PublishRequest>, deadline: Duration) -> Vec<Verdict> {
        let batch = PublishBatchRequest { requests, return_partial_success: true };
        match self.client.publisher().publish_batch(with_deadline(batch, deadline)).await {
            Ok(response) => response.into_inner().results.into_iter().map(reason_only).collect(),
            Err(status) => vec![Err(reason(&status)); self.round],
        }
    }

    /// A stream that breaks says nothing of the requests that it has not answered.
    async fn streamed(&self, requests: Vec<PublishRequest>) -> Vec<Verdict> {
        let mut parts = Vec::new();
        for chunk in requests.chunks(MESSAGES_PER_STREAM_REQUEST) {
            parts.push(PublishStreamRequest { requests: chunk.to_vec() });
        }
        let opened = self.client.publisher().publish_stream(tokio_stream::iter(parts)).await;
        let mut verdicts = Vec::new();
        if let Ok(response) = opened {
            let mut responses = response.into_inner();
            while let Ok(Some(response)) = responses.message().await {
                verdicts.extend(response.results.into_iter().map(reason_only));
            }
        }
        verdicts
    }
}

fn reason_only(result: PublishResult) -> Verdict {
    verdict(result).map(drop).map_err(|failure| failure.reason())
}
