//! What each identity may do. Whatever no rule allows is denied.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use super::Identity;
use crate::{
    config::{ConfigError, Profile, schema::ClientRule},
    model::{Failure, Patterns, Quoted, Result, names},
    telemetry::{LogLimit, LogLine, METRICS},
};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Verb {
    Configure,
    Write,
    Read,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Kind {
    Queue,
    Exchange,
}

/// The broker and virtual host that a call is about.
#[derive(Debug, Clone, Copy)]
pub struct Scope<'a> {
    pub broker: &'a str,
    pub vhost: &'a str,
    /// Whether that is the profile's own virtual host.
    pub own_vhost: bool,
}

impl<'a> Scope<'a> {
    pub fn new(profile: &'a Profile, vhost: &'a str) -> Self {
        Self { broker: &profile.name, vhost, own_vhost: vhost == profile.vhost }
    }
}

/// One use of a queue or exchange.
#[derive(Debug, Clone, Copy)]
pub struct Access<'a> {
    pub verb: Verb,
    pub kind: Kind,
    pub name: &'a str,
    /// Set for a publish or a binding.
    pub routing_key: Option<&'a str>,
}

impl<'a> Access<'a> {
    pub fn queue(verb: Verb, name: &'a str) -> Self {
        Self { verb, kind: Kind::Queue, name, routing_key: None }
    }

    pub fn exchange(verb: Verb, name: &'a str) -> Self {
        Self { verb, kind: Kind::Exchange, name, routing_key: None }
    }

    pub fn with_key(self, routing_key: &'a str) -> Self {
        Self { routing_key: Some(routing_key), ..self }
    }

    /// On the default exchange the key is a queue's name.
    pub fn publish(exchange: &'a str, routing_key: &'a str) -> Self {
        match exchange {
            "" => Self::queue(Verb::Write, routing_key),
            _ => Self::exchange(Verb::Write, exchange),
        }
        .with_key(routing_key)
    }

    fn is_reply(&self) -> bool {
        (self.verb, self.kind) == (Verb::Write, Kind::Queue)
            && self.name.starts_with(names::REPLY_PREFIX)
    }
}

impl fmt::Display for Access<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let verb = ["configure", "write to", "read"][self.verb as usize];
        let kind = ["queue", "exchange"][self.kind as usize];
        write!(f, "{verb} {kind} {}", Quoted(self.name))?;
        match self.routing_key {
            Some(key) if key != self.name => write!(f, " with routing key {}", Quoted(key)),
            _ => Ok(()),
        }
    }
}

struct Rule {
    identity: Patterns,
    /// By verb, then by kind.
    names: [[Patterns; 2]; 3],
    routing_keys: Option<Patterns>,
    brokers: Patterns,
    vhosts: Option<Patterns>,
    publishers: Patterns,
    subscriptions: Patterns,
    outbox: bool,
}

impl Rule {
    fn new(rule: &ClientRule) -> Result<Self> {
        if rule.identity.trim().is_empty() {
            return Err(Failure::invalid(
                "identity is missing or empty; \"*\" matches every client",
            ));
        }
        let by_kind = |globs: &[String]| -> Result<_> {
            let of_kind = |own: &str, other: &str| {
                let kept = globs.iter().filter(|glob| !glob.starts_with(other));
                Patterns::new(kept.map(|glob| glob.strip_prefix(own).unwrap_or(glob)))
            };
            Ok([of_kind("queue:", "exchange:")?, of_kind("exchange:", "queue:")?])
        };
        Ok(Self {
            identity: Patterns::new([&rule.identity])?,
            names: [by_kind(&rule.configure)?, by_kind(&rule.write)?, by_kind(&rule.read)?],
            routing_keys: rule.routing_keys.as_deref().map(Patterns::new).transpose()?,
            brokers: Patterns::new(&*rule.brokers)?,
            vhosts: rule.vhosts.as_deref().map(Patterns::new).transpose()?,
            publishers: Patterns::new(&*rule.publishers)?,
            subscriptions: Patterns::new(&*rule.subscriptions)?,
            outbox: rule.outbox,
        })
    }

    fn covers(&self, scope: Scope<'_>) -> bool {
        self.brokers.matches(scope.broker)
            && self.vhosts.as_ref().map_or(scope.own_vhost, |vhosts| vhosts.matches(scope.vhost))
    }

    fn allows_key(&self, key: &str) -> bool {
        self.routing_keys.as_ref().is_none_or(|keys| keys.matches(key))
    }

    fn allows(&self, access: Access<'_>) -> bool {
        access.is_reply()
            || (self.names[access.verb as usize][access.kind as usize].matches(access.name)
                && access.routing_key.is_none_or(|key| self.allows_key(key)))
    }
}

pub struct Rules(Vec<Arc<Rule>>);

impl Rules {
    pub fn new(rules: &[ClientRule]) -> Result<Self, ConfigError> {
        let compiled = rules.iter().enumerate().map(|(at, rule)| {
            Rule::new(rule)
                .map(Arc::new)
                .map_err(|failure| ConfigError::at(format_args!("clients[{at}]"), failure))
        });
        compiled.collect::<Result<_, _>>().map(Self)
    }

    pub fn grants(&self, identity: &Identity) -> Grants {
        let applies =
            |rule: &&Arc<Rule>| identity.names().iter().any(|name| rule.identity.matches(name));
        Grants {
            owner: identity.owner().clone(),
            rules: self.0.iter().filter(applies).cloned().collect(),
            last_used: AtomicUsize::new(0),
        }
    }
}

/// The rules that match one identity. A single rule must allow the whole of an access.
pub struct Grants {
    owner: Arc<str>,
    rules: Vec<Arc<Rule>>,
    /// Tried first, since a caller mostly does again what it did last.
    last_used: AtomicUsize,
}

impl Grants {
    fn demand(&self, what: impl fmt::Display, allowed: impl Fn(&Rule) -> bool) -> Result<()> {
        let start = self.last_used.load(Ordering::Relaxed);
        if let Some(at) =
            (start..self.rules.len()).chain(0..start).find(|at| allowed(&self.rules[*at]))
        {
            if at != start {
                self.last_used.store(at, Ordering::Relaxed);
            }
            return Ok(());
        }
        METRICS.denials.inc();
        if let Some(LogLine { skipped }) = LogLimit::of(("denied", &self.owner)).next_line() {
            tracing::warn!(identity = &*self.owner, action = %what, skipped, "denied");
        }
        Err(Failure::denied(format!("no rule lets {} {what}", Quoted(&self.owner))))
    }

    pub fn any(&self) -> Result<()> {
        let identity = Quoted(&self.owner);
        self.demand(
            format_args!("call this gateway; add a [[clients]] rule with identity = {identity}"),
            |_| true,
        )
    }

    pub fn scope(&self, scope: Scope<'_>) -> Result<()> {
        let (broker, vhost) = (Quoted(scope.broker), Quoted(scope.vhost));
        self.demand(format_args!("use the virtual host {vhost} of broker {broker}"), |rule| {
            rule.covers(scope)
        })
    }

    pub fn check(&self, scope: Scope<'_>, access: Access<'_>) -> Result<()> {
        let what = fmt::from_fn(|f| write!(f, "{access}: {}", self.obstacle(scope, access)));
        self.demand(what, |rule| rule.covers(scope) && rule.allows(access))
    }

    /// The part of the rules that refuses an access, judged by the rule that comes closest.
    fn obstacle(&self, scope: Scope<'_>, access: Access<'_>) -> String {
        let verb = ["configure", "write", "read"][access.verb as usize];
        let named = Access { routing_key: None, ..access };
        let naming = || self.rules.iter().filter(|rule| rule.allows(named));
        if naming().any(|rule| rule.covers(scope)) {
            "the name is allowed, but `routing_keys` does not match the key".into()
        } else if naming().next().is_some() {
            let (broker, vhost) = (Quoted(scope.broker), Quoted(scope.vhost));
            format!("the name is allowed, but `brokers` or `vhosts` leaves out {broker}, {vhost}")
        } else {
            format!("`{verb}` does not match the name")
        }
    }

    /// Whether any verb reaches the name. Not a denial if none does: listings ask about every name.
    pub fn can_see(&self, scope: Scope<'_>, kind: Kind, name: &str) -> bool {
        let reaches =
            |rule: &Rule| rule.names.iter().any(|by_kind| by_kind[kind as usize].matches(name));
        !name.starts_with(names::INTERNAL_PREFIX)
            && self.rules.iter().any(|rule| rule.covers(scope) && reaches(rule))
    }

    /// Allows a look at a name that any verb reaches.
    pub fn inspect(&self, scope: Scope<'_>, kind: Kind, name: &str) -> Result<()> {
        match self.can_see(scope, kind, name) {
            true => Ok(()),
            false => self.check(scope, Access { verb: Verb::Read, kind, name, routing_key: None }),
        }
    }

    pub fn publisher(&self, name: &str) -> Result<()> {
        self.demand(format_args!("use the publisher {}", Quoted(name)), |rule| {
            rule.publishers.matches(name)
        })
    }

    /// A key that the caller or its message chose. The grant stands in for `write` on a named
    /// exchange, but not on the default one, where the key could name any queue.
    pub fn publisher_key(
        &self,
        name: &str,
        scope: Scope<'_>,
        exchange: &str,
        key: &str,
    ) -> Result<()> {
        if exchange.is_empty() {
            return self.check(scope, Access::publish(exchange, key));
        }
        let (publisher, quoted_key) = (Quoted(name), Quoted(key));
        let what = format_args!(
            "use the publisher {publisher} with routing key {quoted_key}: `routing_keys` does not \
     match it"
        );
        self.demand(what, |rule| rule.publishers.matches(name) && rule.allows_key(key))
    }

    pub fn subscription(&self, name: &str) -> Result<()> {
        self.demand(format_args!("use the subscription {}", Quoted(name)), |rule| {
            rule.subscriptions.matches(name)
        })
    }

    pub fn manages_outbox(&self) -> bool {
        self.rules.iter().any(|rule| rule.outbox)
    }
}

#[cfg(test)]
mod tests;
