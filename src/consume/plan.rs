//! What stays the same about a source through reconnects.

use std::sync::Arc;

use super::{
    SourceContext,
    options::{Options, Origin},
    stream::ConsumerStream,
};
use crate::{
    auth::{Access, Grants, Verb},
    broker::{Declarer, VhostTarget},
    model::{Failure, Quoted, Result, names},
    pb::{Notice, NoticeKind, QueueType, Reason, SourceKey},
    telemetry::LogLimit,
};

/// How a source came to be in its stream, which decides what allows it.
#[derive(Clone, PartialEq)]
pub enum Membership {
    /// The request's own queue or exchange. Its failure ends the stream.
    Sole,
    Pulled {
        by_get: bool,
    },
    Static {
        subscription: String,
    },
    Dynamic,
}

pub struct Plan {
    pub context: Arc<SourceContext>,
    pub stream: Arc<ConsumerStream>,
    pub target: VhostTarget,
    pub options: Options,
    pub queue: String,
    pub key: Option<SourceKey>,
    pub membership: Membership,
    pub copies_logged: LogLimit,
}

impl Plan {
    pub fn declarer(&self) -> Declarer {
        self.target.vhost.declarer(self.stream.call.owner())
    }

    pub fn is_temporary(&self) -> bool {
        matches!(self.options.origin, Origin::Exchange { .. })
    }

    pub fn check(&self, grants: &Grants) -> Result<()> {
        match &self.membership {
            Membership::Static { subscription } => grants.subscription(subscription),
            _ => self.options.origin.check_readable(grants, self.target.scope()),
        }
    }

    /// Refuses the options that a queue of this type would ignore or cannot serve.
    pub fn check_type(&self, kind: QueueType) -> Result<()> {
        let (name, options) = (Quoted(&self.queue), &self.options);
        Err(Failure::unsupported(match kind {
            QueueType::Stream if options.single_response => {
                format!("queue {name} is a stream; use Consume with an offset")
            }
            QueueType::Stream if options.ack_deadline.is_some() => {
                format!(
                    "queue {name} is a stream, which has no ack deadline; it can only be read and acknowledged"
                )
            }
            QueueType::Stream | QueueType::Quorum if options.exclusive => format!(
                "options.exclusive is only for classic queues, and queue {name} is a quorum queue \
                 or a stream, which would ignore it; use a single active consumer"
            ),
            _ => return Ok(()),
        }))
    }

    /// Its own needs no rule of its own. Any other is checked against the rules in force.
    pub fn dead_letter_queue(&self) -> Result<String> {
        let own = match self.options.origin.name() {
            // The broker lets nobody declare a name with its own prefix.
            origin if origin.starts_with("amq.") => format!("dead.{origin}"),
            origin => format!("{origin}.dead"),
        };
        let name = self.options.retry.dead_letter_queue.clone().unwrap_or_else(|| own.clone());
        names::check_name("retry.dead_letter_queue", &name)?;
        if name.starts_with(names::REPLY_PREFIX) {
            return Err(Failure::invalid(
                "retry.dead_letter_queue is a reply address, which keeps nothing",
            ));
        }
        if name == self.queue {
            return Err(Failure::invalid(
                "retry.dead_letter_queue is the queue itself, so a failing message would never leave",
            ));
        }
        if name != own {
            let allowed = self
                .stream
                .call
                .caller
                .grants()?
                .check(self.target.scope(), Access::queue(Verb::Write, &name));
            allowed.map_err(|failure| failure.during("the dead-letter queue"))?;
        }
        Ok(name)
    }

    /// The broker's cancel gives no reason, so the queue is looked at.
    pub async fn why_cancelled(&self) -> Failure {
        let (declarer, queue) = (self.declarer(), Quoted(&self.queue));
        declarer.forget_queue(&self.queue);
        let cause = match declarer.get_queue(&self.queue).await {
            // Its node is down, and it comes back with the node.
            Err(failure) if failure.is_transient() => return Failure::unavailable(failure.message),
            Err(failure) if failure.reason == Reason::NotFound => {
                format!("queue {queue} was deleted")
            }
            _ => format!(
                "the broker cancelled the consumer of queue {queue}, as after its consumer timeout"
            ),
        };
        Failure::new(Reason::ConsumerCancelled, cause)
    }

    pub fn report_missed(&self, cause: Failure) {
        self.stream.send_notice(Notice {
            kind: NoticeKind::Resumed.into(),
            source: self.key.clone(),
            failure: Some(cause.into()),
            messages_missed: true,
            ..Notice::default()
        });
    }
}
