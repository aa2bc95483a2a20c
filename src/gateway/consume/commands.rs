//! Consume and ConsumeStream, and the commands that come on the latter.

use std::{collections::VecDeque, pin::pin, sync::Arc};

use futures_util::{Stream, StreamExt, stream::FuturesOrdered};

use super::{consumer::Consumer, control::listed, output::Responses, settle::Settle};
use crate::{
    gateway::{Call, Gateway},
    model::{Failure, Result},
    pb::{self, consume_stream_request::Command, internal::forwarded_call::Call as Request},
};

/// Commands are not read while this many of their ids await the broker or the client.
const UNANSWERED_IDS: usize = 1 << 16;
const FAILURES_PER_RESPONSE: usize = 1000;

impl Gateway {
    pub async fn consume(
        self: &Arc<Self>,
        call: &Call,
        request: pb::ConsumeRequest,
    ) -> Result<Responses> {
        self.open_consumer(call, request, false).await.map(|(_, responses)| responses)
    }

    /// `commands` ends where the client half-closes, which drains the stream.
    pub async fn consume_stream(
        self: &Arc<Self>,
        call: &Call,
        commands: impl Stream<Item = Result<pb::ConsumeStreamRequest>> + Send + 'static,
    ) -> Result<Responses> {
        call.caller.grants()?;
        let mut commands = Box::pin(commands);
        let first = self
            .draining
            .run_until_cancelled(commands.next())
            .await
            .ok_or_else(Failure::shutting_down)?;
        let Some(Command::Start(request)) = first.transpose()?.and_then(|first| first.command)
        else {
            return Err(Failure::invalid("the first command must be start"));
        };
        let (consumer, responses) = self.open_consumer(call, request, false).await?;
        tokio::spawn(async move {
            if let Some(Err(failure)) =
                consumer.stopped.run_until_cancelled(consumer.obey(commands)).await
            {
                consumer.fail(failure);
            }
        });
        Ok(responses)
    }
}

impl Consumer {
    /// Settles as the commands come, waiting neither for the broker nor for the client to read.
    async fn obey(
        &self,
        commands: impl Stream<Item = Result<pb::ConsumeStreamRequest>>,
    ) -> Result<()> {
        let (mut commands, mut room) = (pin!(commands), pin!(self.output.room()));
        let (mut settling, mut unreported) = (FuturesOrdered::new(), VecDeque::new());
        let (mut open, mut unanswered) = (true, 0);
        // The stream does not end before the failures of its last commands are in it.
        let mut answering = None;
        let call = Call { answer_by: None, ..self.call.clone() };
        while open || unanswered + unreported.len() > 0 {
            let may_read = open && unanswered + unreported.len() < UNANSWERED_IDS;
            tokio::select! {
                biased;
                Some((count, failures)) = settling.next() => {
                    unanswered -= count;
                    unreported.extend(listed(failures));
                }
                taken = &mut room, if !unreported.is_empty() => {
                    room.set(self.output.room());
                    let count = unreported.len().min(FAILURES_PER_RESPONSE);
                    let failures = unreported.drain(..count).collect();
                    let response = pb::ConsumeStreamResponse { failures, ..Default::default() };
                    self.output.send(response, taken);
                }
                next = commands.next(), if may_read => {
                    open = next.is_some();
                    if let Some(settle) = self.read_command(next.transpose()?)? {
                        let count = settle.ack_ids.len().max(1);
                        let settled = self.gateway.settle(&call, settle, true);
                        unanswered += count;
                        answering.get_or_insert_with(|| self.attached.token());
                        settling.push_back(async move { (count, settled.await) });
                    }
                }
            }
            answering.take_if(|_| unanswered + unreported.len() == 0);
        }
        Ok(())
    }

    /// The end of the commands drains the stream, as `drain` does.
    fn read_command(&self, request: Option<pb::ConsumeStreamRequest>) -> Result<Option<Settle>> {
        Settle::of(&mut match request.map(|request| request.command) {
            Some(Some(Command::Ack(ack))) => Request::Ack(ack),
            Some(Some(Command::Nack(nack))) => Request::Nack(nack),
            Some(Some(Command::Extend(extend))) => Request::Extend(extend),
            Some(Some(Command::Start(_)) | None) => {
                return Err(Failure::invalid(
                    "after start, each command must be ack, nack, extend or drain",
                ));
            }
            Some(Some(Command::Drain(_))) | None => {
                self.draining.cancel();
                return Ok(None);
            }
        })
    }
}
