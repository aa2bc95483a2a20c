//! Takes delayed messages to their targets when they are due, and parks what cannot be delivered.

mod mover;
mod movers;
mod parked;
mod retry_route;
mod turns;

pub use movers::Movers;
pub use parked::ParkedDelayed;
