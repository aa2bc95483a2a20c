//! Refuses a request from its length prefix, before it is buffered.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming};
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tonic::Status;

use crate::{
    gateway::Tenant,
    model::{Failure, Result},
};

/// A compression flag and a length.
const PREFIX: usize = 5;
/// Smaller requests are bounded well enough by the number of calls.
const LARGE: usize = 64 << 10;

/// Held by the call until it answers. A stream answers at once, and keeps it until its next read.
pub(super) type Charge = Arc<Mutex<Option<OwnedSemaphorePermit>>>;

pub(super) struct LimitedBody {
    inner: Incoming,
    limit: usize,
    tenant: Arc<Tenant>,
    charge: Charge,
    prefix: [u8; PREFIX],
    prefix_read: usize,
    message_left: usize,
}

impl LimitedBody {
    pub fn new(inner: Incoming, limit: usize, tenant: Arc<Tenant>, charge: Charge) -> Self {
        Self { inner, limit, tenant, charge, prefix: [0; PREFIX], prefix_read: 0, message_left: 0 }
    }

    fn inspect(&mut self, mut data: &[u8]) -> Result<()> {
        loop {
            let skipped = self.message_left.min(data.len());
            (self.message_left, data) = (self.message_left - skipped, &data[skipped..]);
            let Some(byte) = data.split_off_first() else { return Ok(()) };
            self.prefix[self.prefix_read] = *byte;
            self.prefix_read = (self.prefix_read + 1) % PREFIX;
            if self.prefix_read == 0 {
                let [_, length @ ..] = self.prefix;
                self.message_left = u32::from_be_bytes(length) as usize;
                if self.message_left > self.limit {
                    return Err(Failure::too_large(
                        "the request",
                        self.message_left,
                        self.limit,
                        "limits.request_bytes",
                    ));
                }
                if self.message_left > LARGE {
                    *self.charge.lock() = Some(self.tenant.requests.take(self.message_left)?);
                }
            }
        }
    }
}

impl Body for LimitedBody {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        // A stream asks for more only once it has dealt with what it had.
        if self.message_left == 0 && Arc::strong_count(&self.charge) == 1 {
            *self.charge.lock() = None;
        }
        let frame = ready!(Pin::new(&mut self.inner).poll_frame(cx));
        Poll::Ready(frame.map(|frame| {
            let frame = frame
                .map_err(|error| Status::aborted(format!("the request was cut short: {error}")))?;
            frame.data_ref().map_or(Ok(()), |data| self.inspect(data))?;
            Ok(frame)
        }))
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }
}
