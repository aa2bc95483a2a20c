//! Declaring, inspecting, deleting and listing.

mod channels;
mod declare;
mod known_queues;
mod management;

pub(super) use channels::TopologyChannels;
pub use declare::Declarer;
pub use management::Management;
