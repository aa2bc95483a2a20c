//! ConsumeStream, and the commands that come on it.

use std::{collections::VecDeque, pin::pin, sync::Arc};

use futures_util::{Stream, StreamExt, stream::FuturesOrdered};

use super::{
    Responses, Settler, Streams, plan::Membership, settle::Settle, stream::ConsumerStream,
};
use crate::{
    call::Call,
    model::{Failure, Result},
    pb::{
        self, Reason, consume_stream_request::Command, internal::forwarded_call::Call as Request,
    },
};

/// Commands are not read while this many of their ids await the broker or the client.
const UNANSWERED_IDS: usize = 1 << 16;
const FAILURES_PER_RESPONSE: usize = 1000;
/// About what an id takes until it is answered, with its failure if it has one.
const ID_BYTES: usize = 400;

/// `commands` ends where the client half-closes, which drains the stream.
pub async fn consume_stream(
    streams: &Arc<Streams>,
    settler: Arc<Settler>,
    call: &Call,
    commands: impl Stream<Item = Result<pb::ConsumeStreamRequest>> + Send + 'static,
) -> Result<Responses> {
    call.caller.grants()?;
    let mut commands = Box::pin(commands);
    let first = streams.shutdown.draining.run_until_cancelled(commands.next()).await;
    let first = first.ok_or_else(Failure::shutting_down)?.transpose()?;
    let Some(Command::Start(request)) = first.and_then(|first| first.command) else {
        return Err(Failure::invalid("the first command must be start"));
    };
    let (stream, responses) = streams.open(call, request, Membership::Sole).await?;
    tokio::spawn(async move {
        match stream.stopped.run_until_cancelled(obey(&stream, &settler, commands)).await {
            // The request was cut short, so the client is gone, and its responses are about to say so.
            Some(Err(Failure { reason: Reason::ConsumerCancelled, .. })) => {}
            Some(Err(failure)) => stream.fail(failure),
            _ => {}
        }
    });
    Ok(responses)
}

/// Settles as the commands come, waiting neither for the broker nor for the client to read.
async fn obey(
    stream: &ConsumerStream,
    settler: &Settler,
    commands: impl Stream<Item = Result<pb::ConsumeStreamRequest>>,
) -> Result<()> {
    let (mut commands, mut slot) = (pin!(commands), pin!(stream.output.slot(0)));
    let (mut settling, mut unreported) =
        (FuturesOrdered::new(), VecDeque::<pb::SettleFailure>::new());
    let (mut open, mut unanswered) = (true, 0);
    // The stream does not end before the failures of its last commands are in it.
    let mut answering = None;
    let call = Call { answer_by: None, ..stream.call.clone() };
    let mut unreported_memory = call.quota.calls.force(0);

    while open || unanswered + unreported.len() > 0 {
        let may_read = open && unanswered + unreported.len() < UNANSWERED_IDS;
        tokio::select! {
            biased;
            Some((count, failures)) = settling.next() => {
                let failures: Vec<_> = failures;
                unanswered -= count;
                unreported_memory.merge(call.quota.calls.try_take(failures.len() * ID_BYTES)?);
                unreported.extend(failures.into_iter().map(Into::into));
            }
            taken = &mut slot, if !unreported.is_empty() => {
                slot.set(stream.output.slot(0));
                let count = unreported.len().min(FAILURES_PER_RESPONSE);
                unreported_memory.split(count * ID_BYTES);
                let failures = unreported.drain(..count).collect();
                stream.output.send(pb::ConsumeStreamResponse { failures, ..Default::default() }, taken);
            }
            next = commands.next(), if may_read => {
                open = next.is_some();
                if let Some(settle) = read_command(stream, next.transpose()?)? {
                    let count = settle.ack_ids.len().max(1);
                    let settled = settler.settle(&call, settle, true);
                    unanswered += count;
                    answering.get_or_insert_with(|| stream.attached.token());
                    settling.push_back(async move { (count, settled.await) });
                }
            }
        }
        answering.take_if(|_| unanswered + unreported.len() == 0);
    }
    Ok(())
}

/// The end of the commands drains the stream, as `drain` does.
fn read_command(
    stream: &ConsumerStream,
    request: Option<pb::ConsumeStreamRequest>,
) -> Result<Option<Settle>> {
    let mut settlement = match request.map(|request| request.command) {
        Some(Some(Command::Ack(ack))) => Request::Ack(ack),
        Some(Some(Command::Nack(nack))) => Request::Nack(nack),
        Some(Some(Command::Extend(extend))) => Request::Extend(extend),
        Some(Some(Command::Start(_)) | None) => {
            return Err(Failure::invalid(
                "after start, each command must be ack, nack, extend or drain",
            ));
        }
        Some(Some(Command::Drain(_))) => {
            stream.drain();
            return Ok(None);
        }
        None => {
            stream.draining.cancel();
            return Ok(None);
        }
    };
    Settle::of(&mut settlement)
}
