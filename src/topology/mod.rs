//! Declaring, binding and listing, under the rules.

mod asking;
mod declared;
mod listing;
mod service;

pub use asking::ask;
pub use declared::Declared;
pub use listing::{ListingService, page_size};
pub use service::TopologyService;
