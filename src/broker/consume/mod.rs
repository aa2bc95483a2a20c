//! Consuming. Each consumer has a channel of its own, on its identity's connection.

mod subscription;

pub use subscription::{
    Arrival, Incoming, PRIORITY, Settlement, Subscriber, Subscription, SubscriptionSpec,
};
