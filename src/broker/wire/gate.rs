//! Stops reading a connection while too much of what it delivered has not been taken.
//!
//! lapin queues deliveries without a bound, and a prefetch bounds them only in number.

use std::{
    collections::{HashMap, VecDeque},
    task::{Context, Poll, Waker},
};

use parking_lot::Mutex;

const QUEUED_BYTES: usize = 2 << 20;
/// What lapin holds for a delivery besides its header frame and its body.
const DELIVERY_OVERHEAD: usize = 512;

#[derive(Default)]
pub struct InboundGate(Mutex<Queued>);

#[derive(Default)]
struct Queued {
    bytes: usize,
    /// The sizes of the deliveries that wait, for each channel that has a consumer.
    by_channel: HashMap<u16, VecDeque<usize>>,
    reader: Option<Waker>,
}

impl InboundGate {
    pub fn add_channel(&self, channel: u16) {
        self.remove_channel(channel);
        self.0.lock().by_channel.insert(channel, VecDeque::new());
    }

    pub fn remove_channel(&self, channel: u16) {
        let mut queued = self.0.lock();
        let bytes = queued.by_channel.remove(&channel).into_iter().flatten().sum();
        queued.release(bytes);
    }

    /// Only a whole message counts, or one that is larger than the limit could never be finished.
    pub(super) fn arrived(&self, channel: u16, bytes: usize) {
        let queued = &mut *self.0.lock();
        if let Some(sizes) = queued.by_channel.get_mut(&channel) {
            sizes.push_back(bytes + DELIVERY_OVERHEAD);
            queued.bytes += bytes + DELIVERY_OVERHEAD;
        }
    }

    pub fn taken(&self, channel: u16) {
        let mut queued = self.0.lock();
        let bytes = queued.by_channel.get_mut(&channel).and_then(VecDeque::pop_front);
        queued.release(bytes.unwrap_or(0));
    }

    pub fn is_closed(&self) -> bool {
        self.0.lock().bytes >= QUEUED_BYTES
    }

    /// So that lapin's thread can see that its socket has closed.
    pub fn open_for_good(&self) {
        let mut queued = self.0.lock();
        queued.by_channel.clear();
        let bytes = queued.bytes;
        queued.release(bytes);
    }

    pub(super) fn poll_open(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut queued = self.0.lock();
        if queued.bytes < QUEUED_BYTES {
            return Poll::Ready(());
        }
        queued.reader = Some(cx.waker().clone());
        Poll::Pending
    }
}

impl Queued {
    fn release(&mut self, bytes: usize) {
        self.bytes -= bytes;
        self.reader.take_if(|_| self.bytes < QUEUED_BYTES).into_iter().for_each(Waker::wake);
    }
}
