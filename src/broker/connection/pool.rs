//! The publish or consume connections of one virtual host, kept apart by identity.
//!
//! The broker stops reading a whole connection when one queue falls behind, and closes a whole
//! connection over some errors. So each identity gets its own. Each connection also costs a thread,
//! so past a fixed number the other identities share a few.

use std::{
    fmt,
    hash::{BuildHasher, RandomState},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Connection, Connector, Lease, Role, detached};
use crate::{model::Result, pb::Reason};

const OWN_CONNECTIONS: usize = 32;
const SHARED_CONNECTIONS: u64 = 4;
/// An identity gets further connections, up to this many, to keep clear of its own busy channels.
const CONNECTIONS_PER_IDENTITY: usize = 4;
/// Three quarters of RabbitMQ's usual `channel_max`, for a connection that is still opening.
const USUAL_SEATS: usize = 1535;
const IDLE_LIFETIME: Duration = Duration::from_secs(30);

/// Whose channels a connection carries.
#[derive(Debug, Clone, PartialEq)]
pub enum Owner {
    Identity(Arc<str>),
    /// Work that must never share a connection, and of which there is little.
    Alone(Arc<str>),
    /// The same, on the profile's address of that number and no other.
    AtAddress(Arc<str>, usize),
    Shared(u64),
}

pub struct Pool {
    connector: Arc<Connector>,
    role: Role,
    members: Mutex<Vec<Arc<Member>>>,
    hasher: RandomState,
}

struct Member {
    owner: Owner,
    /// Everyone who gets a seat while it opens waits for the same attempt.
    connection: Shared<BoxFuture<'static, Result<Arc<Connection>>>>,
    seats: AtomicUsize,
    /// Channels with so much unconfirmed that the broker may stop reading the connection.
    busy_channels: AtomicUsize,
    last_used: Mutex<Instant>,
}

/// Room for one channel on a connection, which also keeps it from being closed as idle.
pub struct Seat {
    member: Arc<Member>,
    is_busy: bool,
}

impl Pool {
    pub fn new(connector: Arc<Connector>, role: Role) -> Self {
        Self { connector, role, members: Mutex::default(), hasher: RandomState::new() }
    }

    /// One attempt. It runs to its end even if the caller leaves, as lapin's calls must.
    pub(in crate::broker) async fn lease(&self, owner: &Owner) -> Result<(Seat, Lease)> {
        let (seat, connection) = match self.seat(owner).await {
            // The broker allows no more connections, but one that is shared may be open already.
            Err(failure) if failure.reason == Reason::LimitReached => {
                self.seat(&Owner::Shared(0)).await
            }
            seated => seated,
        }?;
        let (connector, name) = (self.connector.clone(), owner.name());
        detached(async move { Ok((seat, Lease::open(&connector, connection, &name).await?)) }).await
    }

    /// Holds a connection open whenever the broker can be reached.
    pub async fn keep_connected(&self) {
        loop {
            match self.seat(&Owner::Shared(0)).await {
                Ok((_seat, connection)) => connection.ended.cancelled().await,
                Err(_) => self.connector.pause().await,
            }
        }
    }

    /// Whether a channel on this seat would be safer on another connection that it could get.
    pub(in crate::broker) fn has_better_seat(&self, seat: &Seat, owner: &Owner) -> bool {
        if !seat.is_shared() && !seat.member.is_busy() {
            return false;
        }
        let members = self.members.lock();
        match self.choose(&members, owner) {
            Ok(better) => better.owner == *owner && !better.is_busy(),
            Err(to_open) => to_open == *owner && self.connector.may_open_more(),
        }
    }

    async fn seat(&self, owner: &Owner) -> Result<(Seat, Arc<Connection>)> {
        loop {
            let (seat, number) = {
                let mut members = self.members.lock();
                members.retain(|member| member.is_usable());
                let chosen = self.choose(&members, owner).cloned();
                let member =
                    chosen.unwrap_or_else(|owner| members.push_mut(self.open(owner)).clone());
                let number = member.seats.fetch_add(1, Relaxed);
                (Seat { member, is_busy: false }, number)
            };
            let connection = seat.member.connection.clone().await?;
            if number < seat.member.capacity() {
                return Ok((seat, connection));
            }
        }
    }

    /// A connection with a free seat, or else whose connection to open.
    fn choose<'a>(
        &self,
        members: &'a [Arc<Member>],
        owner: &Owner,
    ) -> Result<&'a Arc<Member>, Owner> {
        let usable = || members.iter().filter(|member| member.is_usable());
        let owned = usable().filter(|member| matches!(member.owner, Owner::Identity(_))).count();
        let own: Vec<_> = usable()
            .filter(|member| {
                member.owner == *owner && member.seats.load(Relaxed) < member.capacity()
            })
            .collect();

        match (own.iter().find(|member| !member.is_busy()), own.first(), owner) {
            (Some(calm), _, _) => Ok(calm),
            (_, Some(_), _)
                if own.len() < CONNECTIONS_PER_IDENTITY && owned < OWN_CONNECTIONS / 2 =>
            {
                Err(owner.clone())
            }
            (_, Some(busy), _) => Ok(busy),
            (_, None, Owner::Identity(name)) if owned >= OWN_CONNECTIONS => self
                .choose(members, &Owner::Shared(self.hasher.hash_one(name) % SHARED_CONNECTIONS)),
            (_, None, _) => Err(owner.clone()),
        }
    }

    fn open(&self, owner: Owner) -> Arc<Member> {
        let (connector, role, name) = (self.connector.clone(), self.role, owner.to_string());
        let address = if let Owner::AtAddress(_, number) = owner { Some(number) } else { None };
        let connection = detached(async move { connector.dial_at(address, role, &name).await });
        Arc::new(Member {
            owner,
            connection: connection.boxed().shared(),
            seats: AtomicUsize::new(0),
            busy_channels: AtomicUsize::new(0),
            last_used: Instant::now().into(),
        })
    }

    pub fn close_idle(&self) {
        let is_idle = |member: &mut Arc<Member>| {
            member.seats.load(Relaxed) == 0 && member.last_used.lock().elapsed() > IDLE_LIFETIME
        };
        for member in self.members.lock().extract_if(.., is_idle) {
            tokio::spawn(async move {
                if let Ok(connection) = member.connection.clone().await {
                    connection.close().await;
                }
            });
        }
    }
}

impl Member {
    fn is_usable(&self) -> bool {
        self.connection.peek().is_none_or(|opened| opened.as_ref().is_ok_and(|open| open.is_open()))
    }

    fn is_busy(&self) -> bool {
        self.busy_channels.load(Relaxed) > 0
    }

    fn capacity(&self) -> usize {
        let Some(Ok(connection)) = self.connection.peek() else { return USUAL_SEATS };
        // Channels that are still closing count against the broker's limit too.
        (usize::from(connection.amqp.configuration().channel_max()) * 3 / 4).max(1)
    }
}

impl Seat {
    pub fn is_shared(&self) -> bool {
        matches!(self.member.owner, Owner::Shared(_))
    }

    pub fn is_busy(&self) -> bool {
        self.is_busy
    }

    pub fn set_busy(&mut self, is_busy: bool) {
        match (std::mem::replace(&mut self.is_busy, is_busy), is_busy) {
            (false, true) => _ = self.member.busy_channels.fetch_add(1, Relaxed),
            (true, false) => _ = self.member.busy_channels.fetch_sub(1, Relaxed),
            _ => {}
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.set_busy(false);
        *self.member.last_used.lock() = Instant::now();
        self.member.seats.fetch_sub(1, Relaxed);
    }
}

impl Owner {
    pub fn name(&self) -> Arc<str> {
        match self {
            Self::Identity(name) | Self::Alone(name) | Self::AtAddress(name, _) => name.clone(),
            Self::Shared(_) => "shared".into(),
        }
    }
}

impl fmt::Display for Owner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name())
    }
}
