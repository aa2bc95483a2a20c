//! Declaring, inspecting and deleting queues, exchanges and bindings.

mod exchanges;
mod queues;
mod unbinding;
