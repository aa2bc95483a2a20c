//! The harness: real brokers, real certificates and the real binary, all on loopback.
//!
//! ```ignore
//! use rabbitgate::pb::*;
//!
//! use crate::support::*;
//!
//! #[tokio::test]
//! async fn a_published_message_is_delivered() {
//!     let t = Fixture::new().await;
//!     t.client.declare("jobs", QueueType::Quorum).await;
//!     t.client.publish(to_queue("jobs", "one")).await.unwrap();
//!     let delivery = t.client.consume(from_queue("jobs")).await.next().await;
//!     assert_eq!(body(&delivery), "one");
//! }
//! ```
//!
//! Everything stops when it is dropped, so keep it in a variable for as long as it is needed.

mod amqp;
mod client;
mod consumer;
mod expect;
mod fixture;
mod gateway;
mod launch;
mod net;
mod node;
mod pki;
mod process;
mod rabbit;
mod relay;
mod requests;

pub use self::{
    amqp::*, client::*, consumer::*, expect::*, fixture::*, gateway::*, launch::*, net::*, node::*,
    pki::*, process::*, rabbit::*, relay::*, requests::*,
};
