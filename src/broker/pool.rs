//! The connections that do one kind of work, and the channels lent from them.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::{Link, connection::Connection};
use crate::{
    model::Result,
    telemetry::{Counted, METRICS},
};

const IDLE_LIFETIME: Duration = Duration::from_secs(30);

#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Role {
    /// An alarm freezes a connection that has published.
    Publish,
    /// One lane, whose routing keys may make the broker drop its connection.
    LonePublish,
    Consume,
    /// Many mistakes here close the whole connection, so each call has one to itself.
    Topology,
    Mailbox,
    /// One consumer, which may be what makes the broker drop connections.
    Suspect,
}

#[derive(Default)]
pub(super) struct Pool {
    members: Mutex<Vec<Member>>,
    /// Held while dialling, so that a crowd of callers opens one connection.
    growing: tokio::sync::Mutex<()>,
}

struct Member {
    connection: Arc<Connection>,
    lent: Arc<AtomicUsize>,
    last_used: Instant,
}

/// A share of a connection, which keeps it from being closed as idle.
pub(super) struct Seat {
    pub connection: Arc<Connection>,
    lent: Arc<AtomicUsize>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.lent.fetch_sub(1, Ordering::Relaxed);
    }
}

/// A channel. lapin closes it once its last handle is dropped.
pub(super) struct Lease {
    pub channel: lapin::Channel,
    seat: Seat,
    _counted: Counted,
}

impl Lease {
    pub async fn open(seat: Seat) -> Result<Self> {
        let channel = seat.connection.call(seat.connection.amqp.create_channel()).await?;
        Ok(Self { channel, seat, _counted: Counted::new(&METRICS.broker_channels, 1) })
    }

    pub fn connection(&self) -> &Arc<Connection> {
        &self.seat.connection
    }

    pub fn is_open(&self) -> bool {
        self.channel.status().connected() && self.connection().is_open()
    }

    pub async fn call<T>(&self, call: impl Future<Output = lapin::Result<T>>) -> Result<T> {
        self.connection().call(call).await
    }

    /// Resolves once the broker has dealt with everything sent before it on this channel.
    /// Repeating `basic.qos` is the cheapest call that has an answer.
    pub async fn round_trip(self: Arc<Self>, prefetch: u16) -> Result<()> {
        self.call(self.channel.basic_qos(prefetch, Default::default())).await
    }
}

impl Pool {
    pub async fn seat(&self, link: &Link, role: Role) -> Result<Seat> {
        if let Some(seat) = self.free_seat(role) {
            return Ok(seat);
        }
        let _growing = self.growing.lock().await;
        if let Some(seat) = self.free_seat(role) {
            return Ok(seat);
        }
        let (connection, lent) = (link.dial(role).await?, Arc::new(AtomicUsize::new(1)));
        self.members.lock().push(Member {
            connection: connection.clone(),
            lent: lent.clone(),
            last_used: Instant::now(),
        });
        Ok(Seat { connection, lent })
    }

    fn free_seat(&self, role: Role) -> Option<Seat> {
        let mut members = self.members.lock();
        members.retain(|member| member.connection.is_open());
        let member = members.iter_mut().find(|member| {
            // Channels that are still closing count against the broker's limit too.
            let channels =
                usize::from(member.connection.amqp.configuration().channel_max()) * 3 / 4;
            let seats = if matches!(role, Role::Topology | Role::Suspect | Role::LonePublish) {
                1
            } else {
                channels.max(1)
            };
            member.lent.load(Ordering::Relaxed) < seats
        })?;
        member.lent.fetch_add(1, Ordering::Relaxed);
        member.last_used = Instant::now();
        Some(Seat { connection: member.connection.clone(), lent: member.lent.clone() })
    }

    /// Takes out the connections that have long been idle, or that `wanted` turns down.
    pub fn retire(&self, wanted: impl Fn(&Connection) -> bool) -> Vec<Arc<Connection>> {
        let mut members = self.members.lock();
        let retired = members.extract_if(.., |member| {
            if member.lent.load(Ordering::Relaxed) > 0 {
                member.last_used = Instant::now();
            }
            member.last_used.elapsed() > IDLE_LIFETIME || !wanted(&member.connection)
        });
        retired.map(|member| member.connection).collect()
    }
}
