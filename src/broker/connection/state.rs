//! What health, metrics and publishers need to know about a virtual host's connections.

/// What a connection is for. The kinds are kept apart because the broker treats them differently.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Role {
    /// An alarm freezes a connection that has published.
    Publish,
    Consume,
    /// Many mistakes here close the whole connection, so each call has one to itself.
    Topology,
    Mailbox,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct VhostState {
    pub(super) connections: usize,
    pub(super) blocked: usize,
    /// Connections that have ended.
    pub ended: u64,
    /// Grows when a publish connection ends, after which the broker may have forgotten what was
    /// declared. The other kinds end for reasons of their own.
    pub epoch: u64,
    pub first_contact: FirstContact,
}

/// How logging in has gone since the start.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum FirstContact {
    #[default]
    Untried,
    Unreachable,
    /// The broker has answered, and has refused every login. Waiting will not help.
    Refused,
    LoggedIn,
}

impl VhostState {
    pub fn connected(&self) -> bool {
        self.connections > 0
    }

    pub fn blocked(&self) -> bool {
        self.blocked > 0
    }
}
