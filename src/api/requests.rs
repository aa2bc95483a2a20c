//! Reads a call's messages, each within its identity's budget.
//!
//! tonic's own reader reserves a message's size before anyone is asked, and a stream keeps its
//! largest buffer for as long as it is open. So gRPC's framing is read here: a flag for compression,
//! four bytes of length, and the message.

use std::{io::Read, time::Duration};

use bytes::{Buf, Bytes};
use flate2::bufread::GzDecoder;
use futures_util::Stream;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use tokio::time::{Instant, timeout_at};

use super::entries;
use crate::{
    model::{Failure, Result},
    pb::Reason,
    publish::Received,
    quota::{Budget, Permit},
};

const PREFIX_BYTES: usize = 5;
/// A call that is not a stream waits this long for memory.
pub const MEMORY_WAIT: Duration = Duration::from_secs(10);
/// A larger message is inflated on another thread.
const QUICK_TO_INFLATE: usize = 64 << 10;

pub struct Requests {
    pub body: Incoming,
    /// What is left of the latest frame.
    pub unread: Bytes,
    pub is_gzip: bool,
    pub size_limit: usize,
    pub memory: Budget,
    /// While the call is not being read, its client can still fill HTTP/2's window. That is counted here.
    pub windows: Budget,
    pub window_bytes: usize,
    /// Unset for a stream, which waits as long as it takes.
    pub give_up_at: Option<Instant>,
}

fn cut_short(cause: impl std::fmt::Display) -> Failure {
    Failure::new(Reason::ConsumerCancelled, format!("the request was cut short: {cause}"))
}

impl Requests {
    pub async fn only<M: prost::Name + Default>(mut self) -> Result<Received<M>> {
        let request =
            self.next().await?.ok_or_else(|| Failure::invalid("the call has no request"))?;
        match self.has_more().await? {
            true => Err(Failure::invalid("the call has more than one request")),
            false => Ok(request),
        }
    }

    pub fn all<M: prost::Name + Default>(self) -> impl Stream<Item = Result<Received<M>>> + use<M> {
        let requests = Self { give_up_at: None, ..self };
        futures_util::stream::try_unfold(
            (requests, None),
            |(mut requests, window): (Self, Option<Permit>)| async move {
                drop(window);
                let Some(request) = requests.next().await? else { return Ok(None) };
                let window = requests.windows.try_take(requests.window_bytes)?;
                Ok(Some((request, (requests, Some(window)))))
            },
        )
    }

    async fn next<M: prost::Name + Default>(&mut self) -> Result<Option<Received<M>>> {
        if !self.has_more().await? {
            return Ok(None);
        }
        let mut prefix = self.read(PREFIX_BYTES).await?;
        let (is_compressed, length) = (prefix.get_u8() != 0, prefix.get_u32() as usize);
        drop(prefix);
        self.check_size(length)?;
        let mut memory = self.memory.force(0);
        self.reserve(&mut memory, length).await?;
        let mut bytes = self.read(length).await?;
        if is_compressed {
            bytes = Box::pin(self.inflate(bytes, &mut memory)).await?;
        }

        self.reserve(&mut memory, bytes.len() + entries::decoded_overhead::<M>(&bytes)?).await?;
        // From a slice, so that each body is a copy and keeps no more than itself in memory.
        let message = M::decode(&bytes[..]).map_err(|error| {
            Failure::invalid(format!(
                "the message is not valid protobuf, or nests too deep: {error}"
            ))
        })?;
        Ok(Some(Received { message, memory }))
    }

    fn check_size(&self, size: usize) -> Result<()> {
        match size > self.size_limit {
            true => Err(Failure::too_large(
                "the request",
                size,
                self.size_limit,
                "limits.request_bytes",
            )),
            false => Ok(()),
        }
    }

    /// Grows `memory` to `total`. What it holds counts as held back while it waits, so that two calls
    /// can never each hold what the other waits for.
    async fn reserve(&self, memory: &mut Permit, total: usize) -> Result<()> {
        let total = self.memory.within_share(total);
        let missing = total.saturating_sub(memory.amount());
        if missing == 0 {
            return Ok(());
        }
        // A call that has its message goes ahead of those that wait to start theirs.
        let at_once = if memory.amount() > 0 {
            self.memory.try_take(missing)
        } else {
            self.memory.take_now(missing)
        };
        if let Ok(more) = at_once {
            memory.merge(more);
            return Ok(());
        }
        let _held_back = self.windows.take_now(self.window_bytes + memory.amount())?;
        drop(memory.split(usize::MAX));
        let taken = Box::pin(self.memory.take(total));
        *memory = match self.give_up_at {
            Some(deadline) => {
                timeout_at(deadline, taken).await.map_err(|_| self.memory.refusal(total))?
            }
            None => taken.await,
        };
        Ok(())
    }

    async fn inflate(&self, compressed: Bytes, memory: &mut Permit) -> Result<Bytes> {
        if !self.is_gzip {
            return Err(Failure::invalid(
                "the message is compressed, and grpc-encoding does not say how",
            ));
        }
        // gzip ends with the inflated size, and the decoder refuses a message where that is untrue.
        let size = compressed.last_chunk().map_or(0, |size| u32::from_le_bytes(*size) as usize);
        self.check_size(size)?;
        self.reserve(memory, compressed.len() + size).await?;
        let inflate = move || {
            let mut inflated = Vec::with_capacity(size + 1);
            GzDecoder::new(&compressed[..])
                .take(size as u64 + 1)
                .read_to_end(&mut inflated)
                .map(|_| inflated)
        };
        let inflated = match size <= QUICK_TO_INFLATE {
            true => inflate(),
            false => {
                tokio::task::spawn_blocking(inflate).await.unwrap_or_else(|panic| Err(panic.into()))
            }
        };
        let sound = inflated.ok().filter(|inflated| inflated.len() == size);
        sound.map(Bytes::from).ok_or_else(|| Failure::invalid("the message is not valid gzip"))
    }

    async fn has_more(&mut self) -> Result<bool> {
        while self.unread.is_empty() {
            // Even an empty slice keeps its whole buffer.
            self.unread = Bytes::new();
            let Some(frame) = self.body.frame().await else { return Ok(false) };
            self.unread = frame.map_err(cut_short)?.into_data().unwrap_or_default();
        }
        Ok(true)
    }

    async fn read(&mut self, length: usize) -> Result<Bytes> {
        if self.unread.len() >= length {
            return Ok(self.unread.split_to(length));
        }
        let mut bytes = Vec::with_capacity(length);
        while bytes.len() < length {
            if !self.has_more().await? {
                return Err(Failure::invalid("the request ends in the middle of a message"));
            }
            bytes.extend_from_slice(
                &self.unread.split_to(self.unread.len().min(length - bytes.len())),
            );
        }
        Ok(bytes.into())
    }
}
