//! The calls about a consumer that has already started, whichever replica they reach.

use std::sync::Arc;

use futures_util::future::join_all;

use super::{
    Settler, Streams,
    ids::Locator,
    plan::Membership,
    settle::Settle,
    source::Source,
    stream::{ConsumerStream, HandleKey},
};
use crate::{
    broker::{UNSENT_WAIT, detached},
    call::Call,
    model::{Failure, Quoted, Result},
    pb::{
        self, NoticeKind, Reason, SourceKey,
        internal::{CallAnswer, forwarded_call::Call as Request},
    },
};

pub struct Control {
    pub streams: Arc<Streams>,
    pub settler: Arc<Settler>,
}

fn gone() -> Failure {
    Failure::not_found("there is no such consumer; its stream has ended")
}

impl Control {
    /// A call that was `forwarded` here goes no further, and lists its failures for the first replica.
    pub async fn answer(
        &self,
        call: &Call,
        mut request: Request,
        forwarded: bool,
    ) -> Result<CallAnswer> {
        call.caller.grants()?;
        if let Some(settle) = Settle::of(&mut request)? {
            let (total, partial_success) = (settle.ack_ids.len(), settle.partial_success);
            let failures = self.settler.settle(call, settle, !forwarded).await;
            if !(partial_success || forwarded) {
                Failure::of_many(
                    "ack_ids",
                    failures.iter().map(|failed| (failed.index, &failed.failure)),
                    total,
                )?;
            }
            return Ok(CallAnswer {
                failures: failures.into_iter().map(Into::into).collect(),
                ..CallAnswer::default()
            });
        }
        Box::pin(self.manage(call, request, forwarded)).await
    }

    async fn manage(&self, call: &Call, request: Request, forwarded: bool) -> Result<CallAnswer> {
        let locator = Locator::of_consumer(match &request {
            Request::Drain(pb::DrainRequest { consumer_id })
            | Request::AddSource(pb::AddSourceRequest { consumer_id, .. })
            | Request::RemoveSource(pb::RemoveSourceRequest { consumer_id, .. })
            | Request::RemoveAllSources(pb::RemoveAllSourcesRequest { consumer_id })
            | Request::ListSources(pb::ListSourcesRequest { consumer_id }) => consumer_id,
            Request::Ack(_) | Request::Nack(_) | Request::Extend(_) => "",
        })?;
        let replicas = &self.streams.context.replicas;
        if locator.replica != replicas.own_id && !forwarded {
            return replicas.forward(call, locator.address(), request, gone).await;
        }
        let stream = self.streams.find(locator.key).ok_or_else(gone)?;
        if stream.call.owner() != call.owner() {
            return Err(Failure::denied("only the identity that started a consumer can manage it"));
        }

        let mut answer = CallAnswer::default();
        match request {
            Request::AddSource(request) => self.add_source(stream, call, request.source).await?,
            Request::RemoveSource(request) => {
                if remove_sources(stream, Some(&request.key)).await?.is_empty() {
                    let key = Quoted(&request.key);
                    return Err(Failure::not_found(format!(
                        "the stream has no dynamic source {key}; a static one cannot be removed"
                    )));
                }
            }
            Request::RemoveAllSources(_) => {
                answer.removed_keys = remove_sources(stream, None).await?
            }
            Request::ListSources(_) => {
                let handles = stream.handles.lock();
                let of_kind = |dynamic| {
                    let found = handles.iter().filter(|(key, _)| key.dynamic == dynamic);
                    found.map(|(_, handle)| handle.description.clone()).collect()
                };
                answer.sources = Some(pb::ListSourcesResponse {
                    static_sources: of_kind(false),
                    dynamic_sources: of_kind(true),
                });
            }
            _ => stream.drain(),
        }
        Ok(answer)
    }

    async fn add_source(
        &self,
        stream: Arc<ConsumerStream>,
        call: &Call,
        source: Option<pb::Source>,
    ) -> Result<()> {
        let source = source.ok_or_else(|| Failure::invalid("source is not set"))?;
        let mut source = Source::new(&self.streams.context, &stream, Membership::Dynamic, source)?;
        // After the source is counted, so that a drain that starts now waits for it.
        if self.streams.shutdown.draining.is_cancelled() {
            return Err(Failure::shutting_down());
        }
        if stream.draining.is_cancelled() || stream.stopped.is_cancelled() {
            return Err(Failure::new(
                Reason::Conflict,
                "the stream is draining, and takes no new source",
            ));
        }
        let deadline = call.deadline(UNSENT_WAIT);
        detached(async move {
            let attached = source.attach_by(deadline).await;
            let kind =
                if attached.is_ok() { NoticeKind::SourceAdded } else { NoticeKind::SourceFailed };
            stream.notify(kind, source.plan.key.as_ref(), attached.as_ref().err().cloned());
            attached.map(|subscription| source.spawn(Ok(subscription)))
        })
        .await
    }
}

/// Returns once they deliver no more. What they have delivered can still be settled.
async fn remove_sources(stream: Arc<ConsumerStream>, only: Option<&str>) -> Result<Vec<String>> {
    let is_chosen = |handle: &HandleKey, _: &mut _| {
        handle.dynamic && only.is_none_or(|only| only == handle.key)
    };
    let removed: Vec<_> = stream.handles.lock().extract_if(.., is_chosen).collect();
    detached(async move {
        let stream = &stream;
        let removals = removed.into_iter().map(|(HandleKey { dynamic, key }, handle)| async move {
            handle.draining.cancel();
            handle.quiet.cancelled().await;
            stream.notify(
                NoticeKind::SourceRemoved,
                Some(&SourceKey { key: key.clone(), dynamic }),
                None,
            );
            key
        });
        Ok(join_all(removals).await)
    })
    .await
}
