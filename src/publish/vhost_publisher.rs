//! One identity's way to one virtual host.

use std::sync::Arc;

use crate::broker::{Declarer, Message, Outgoing, Publisher, Sending, Verdict, Vhost};

pub struct VhostPublisher {
    pub vhost: Arc<Vhost>,
    pub owner: Arc<str>,
    publisher: Publisher,
}

impl VhostPublisher {
    pub fn new(vhost: Arc<Vhost>, owner: &Arc<str>) -> Self {
        Self { publisher: vhost.publishers.of(owner), vhost, owner: owner.clone() }
    }

    pub fn declarer(&self) -> Declarer {
        self.vhost.declarer(&self.owner)
    }

    pub fn publish(&self, outgoing: Arc<Outgoing>, sending: &Sending) -> Verdict {
        self.publisher.publish(outgoing, sending.clone())
    }

    /// For a message whose memory is counted elsewhere, and that has no deadline.
    pub fn send(&self, message: Message) -> Verdict {
        self.publish(Arc::new(message.into()), &Sending::default())
    }
}
