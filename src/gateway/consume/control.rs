//! The calls about a consumer that has already started, whichever replica they reach.

use std::sync::Arc;

use futures_util::future::join_all;

use super::{
    consumer::{Consumer, Membership},
    ids::Locator,
    settle::Settle,
};
use crate::{
    broker::{UNSENT_WAIT, detached},
    gateway::{Call, Gateway},
    model::{Failure, Quoted, Result},
    pb::{
        self, NoticeKind, Reason, SourceKey,
        internal::{CallAnswer, forwarded_call::Call as Request},
    },
};

fn gone() -> Failure {
    Failure::not_found("there is no such consumer; its stream has ended")
}

pub(super) fn listed(failures: Vec<(usize, String, Failure)>) -> Vec<pb::SettleFailure> {
    failures
        .into_iter()
        .map(|(_, ack_id, failure)| pb::SettleFailure { ack_id, failure: Some(failure.into()) })
        .collect()
}

impl Gateway {
    pub async fn consumer_call(
        self: &Arc<Self>,
        call: &Call,
        request: Request,
    ) -> Result<CallAnswer> {
        self.answer(call, request, false).await
    }

    /// A call that was `forwarded` here goes no further, and lists its failures for the first
    /// replica.
    pub(super) async fn answer(
        self: &Arc<Self>,
        call: &Call,
        mut request: Request,
        forwarded: bool,
    ) -> Result<CallAnswer> {
        call.caller.grants()?;
        if let Some(settle) = Settle::of(&mut request)? {
            let (total, partial_success) = (settle.ack_ids.len(), settle.partial_success);
            let failures = self.settle(call, settle, !forwarded).await;
            if !(partial_success || forwarded) {
                Failure::of_many(
                    "ack_ids",
                    failures.iter().map(|(at, _, failure)| (*at, failure)),
                    total,
                )?;
            }
            return Ok(CallAnswer { failures: listed(failures), ..CallAnswer::default() });
        }

        let locator = Locator::of_consumer(match &request {
            Request::Drain(pb::DrainRequest { consumer_id })
            | Request::AddSource(pb::AddSourceRequest { consumer_id, .. })
            | Request::RemoveSource(pb::RemoveSourceRequest { consumer_id, .. })
            | Request::RemoveAllSources(pb::RemoveAllSourcesRequest { consumer_id })
            | Request::ListSources(pb::ListSourcesRequest { consumer_id }) => consumer_id,
            Request::Ack(_) | Request::Nack(_) | Request::Extend(_) => "",
        })?;
        if locator.replica != self.consumers.replica && !forwarded {
            return self.forward(call, locator.address(), request, gone).await;
        }
        let consumer = self.consumers.streams.lock().get(locator.key).cloned().ok_or_else(gone)?;
        if consumer.call.caller.owner() != call.caller.owner() {
            return Err(Failure::denied("only the identity that started a consumer can manage it"));
        }

        let mut answer = CallAnswer::default();
        match request {
            Request::AddSource(request) => consumer.add_source(call, request.source).await?,
            Request::RemoveSource(request) => {
                if consumer.remove_sources(Some(&request.key)).await?.is_empty() {
                    let key = Quoted(&request.key);
                    return Err(Failure::not_found(format!(
                        "the stream has no dynamic source {key}; a static one cannot be removed"
                    )));
                }
            }
            Request::RemoveAllSources(_) => {
                answer.removed_keys = consumer.remove_sources(None).await?
            }
            Request::ListSources(_) => {
                let keyed = consumer.keyed.lock();
                let of_kind = |kind| {
                    keyed
                        .iter()
                        .filter(|((dynamic, _), _)| *dynamic == kind)
                        .map(|(_, handle)| handle.description.clone())
                        .collect()
                };
                answer.sources = Some(pb::ListSourcesResponse {
                    static_sources: of_kind(false),
                    dynamic_sources: of_kind(true),
                });
            }
            _ => consumer.draining.cancel(),
        }
        Ok(answer)
    }
}

impl Consumer {
    async fn add_source(self: Arc<Self>, call: &Call, source: Option<pb::Source>) -> Result<()> {
        let mut source = self.admit(
            Membership::Dynamic,
            source.ok_or_else(|| Failure::invalid("source is not set"))?,
        )?;
        // After the source is counted, so that a drain that starts now waits for it.
        if self.gateway.draining.is_cancelled() {
            return Err(Failure::shutting_down());
        }
        if self.draining.is_cancelled() || self.stopped.is_cancelled() {
            return Err(Failure::new(
                Reason::Conflict,
                "the stream is draining, and takes no new source",
            ));
        }
        let deadline = call.deadline(UNSENT_WAIT);
        detached(async move {
            let attached = source.attach_by(deadline).await;
            let failure = attached.as_ref().err().cloned();
            let kind =
                if attached.is_ok() { NoticeKind::SourceAdded } else { NoticeKind::SourceFailed };
            self.notify(kind, source.key.as_ref(), failure);
            attached.map(|subscription| source.spawn(Ok(subscription)))
        })
        .await
    }

    /// Returns once they deliver no more. What they have delivered can still be settled.
    async fn remove_sources(self: Arc<Self>, only: Option<&str>) -> Result<Vec<String>> {
        let chosen = |(dynamic, key): &(bool, String), _: &mut _| {
            *dynamic && only.is_none_or(|only| only == key)
        };
        let removed: Vec<_> = self.keyed.lock().extract_if(.., chosen).collect();
        detached(async move {
            let removals = removed.into_iter().map(|((dynamic, key), handle)| {
                let consumer = &self;
                async move {
                    handle.draining.cancel();
                    handle.quiet.cancelled().await;
                    consumer.notify(
                        NoticeKind::SourceRemoved,
                        Some(&SourceKey { key: key.clone(), dynamic }),
                        None,
                    );
                    key
                }
            });
            Ok(join_all(removals).await)
        })
        .await
    }
}
