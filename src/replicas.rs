//! Calls between replicas, through the default broker's direct reply-to.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use prost::Message as _;
use tokio::{
    sync::broadcast::error::RecvError,
    time::{Instant, sleep, timeout_at},
};

use tokio_util::task::TaskTracker;

use crate::{
    auth::{Caller, Identity, LiveRules},
    broker::{Brokers, Mailbox, Message, Vhost},
    call::Call,
    model::{Failure, Result, fields, names},
    pb::{
        MessageProperties, Reason,
        internal::{CallAnswer, ForwardedCall, forwarded_call},
    },
    quota::Quotas,
    telemetry::METRICS,
};

const ANSWER_HEADER: &str = "x-rabbitgate-answer";
const FORWARD_WAIT: Duration = Duration::from_secs(8);
/// Shorter, so that the owner's own reason gets back in time.
const ANSWER_WAIT: Duration = Duration::from_secs(7);
/// An answer takes a few milliseconds. After this, it is worth asking whether the owner has gone.
const DOUBT_INTERVAL: Duration = Duration::from_millis(200);

pub struct Replicas {
    /// New at every start, so that an id from an earlier run is known to be stale.
    pub own_id: String,
    brokers: Arc<Brokers>,
    rules: LiveRules,
    quotas: Arc<Quotas>,
    has_peers: AtomicBool,
}

fn letter(
    vhost: &Vhost,
    header: &str,
    properties: MessageProperties,
    body: Vec<u8>,
) -> Result<Message> {
    let marked = fields::table([(header, fields::bytes(""))]);
    Ok(Message::new(properties, Default::default(), 0, body.into()).signed(
        &vhost.connector.user()?,
        &[],
        marked,
    ))
}

impl Replicas {
    pub fn new(brokers: Arc<Brokers>, rules: LiveRules, quotas: Arc<Quotas>) -> Self {
        Self {
            own_id: names::random_id()[..12].into(),
            brokers,
            rules,
            quotas,
            has_peers: false.into(),
        }
    }

    /// Whether any call has been forwarded, from here or to here.
    pub fn has_peers(&self) -> bool {
        self.has_peers.load(Ordering::Relaxed)
    }

    /// Where other replicas reach this one.
    pub fn mailbox(&self) -> Arc<Mailbox> {
        self.brokers.default_vhost().mailbox.start().clone()
    }

    /// `gone` is the failure for when the other replica has stopped.
    pub async fn forward(
        &self,
        call: &Call,
        address: Option<String>,
        request: forwarded_call::Call,
        gone: fn() -> Failure,
    ) -> Result<CallAnswer> {
        let unreachable = |cause: &dyn std::fmt::Display| {
            Failure::new(
                Reason::WrongReplica,
                format!(
                    "another replica has this consumer and could not be reached: {cause}; call \
                     again, or use ConsumeStream"
                ),
            )
        };
        let (vhost, deadline) = (self.brokers.default_vhost(), call.deadline(FORWARD_WAIT));
        let address = address.ok_or_else(|| {
            unreachable(&"it has no reply address, which needs write permission on amq.default")
        })?;
        let (mailbox, mut states) = (vhost.mailbox.start(), vhost.connector.states());
        METRICS.forwarded_calls.inc();
        self.has_peers.store(true, Ordering::Relaxed);

        let declarer = vhost.declarer(call.owner());
        let check_address = || vhost.reply_addresses.check(&address, &declarer);
        let is_gone = |failure: &Failure| failure.reason == Reason::Unroutable;
        let exchange = async {
            let own_address = mailbox.opened(Instant::now() + 5 * DOUBT_INTERVAL).await?;
            check_address().await?;
            let mut reply = mailbox.expect_reply();
            let properties = MessageProperties {
                reply_to: Some(own_address.to_string()),
                correlation_id: Some(reply.correlation_id.clone()),
                ..Default::default()
            };
            let body =
                ForwardedCall { names: call.caller.identity.names().to_vec(), call: Some(request) }
                    .encode_to_vec();
            mailbox.send(&address, letter(&vhost, Mailbox::CALL_HEADER, properties, body)?).await?;
            let user = vhost.connector.user()?;
            let answer = reply
                .arrived()
                .await
                .filter(|answer| answer.trusted_header(ANSWER_HEADER, &user).is_some());
            answer
                .and_then(|answer| CallAnswer::decode(answer.body).ok())
                .ok_or_else(|| Failure::unavailable("no answer came from it"))
        };
        let vanished = async {
            sleep(DOUBT_INTERVAL).await;
            while !check_address().await.is_err_and(|failure| is_gone(&failure)) {
                sleep(DOUBT_INTERVAL).await;
            }
        };
        let alarm = "the broker has a memory or disk alarm";
        tokio::select! {
            biased;
            _ = states.wait_for(|state| state.blocked()) => Err(unreachable(&alarm)),
            answer = timeout_at(deadline, exchange) => match answer {
                Ok(Ok(CallAnswer { failure: Some(failure), .. })) => Err(failure.into()),
                Ok(Err(failure)) if is_gone(&failure) => Err(gone()),
                Ok(Err(failure)) if failure.reason == Reason::TooLarge => Err(failure),
                Ok(answer) => answer.map_err(|failure| unreachable(&failure)),
                Err(_) => Err(unreachable(&"it did not answer in time")),
            },
            () = vanished => Err(gone()),
        }
    }

    /// Has `answer` deal with each call that another replica forwards through that virtual host.
    pub async fn serve<F: Future<Output = Result<CallAnswer>> + Send + 'static>(
        self: &Arc<Self>,
        vhost: Arc<Vhost>,
        tasks: &TaskTracker,
        answer: impl Fn(Call, forwarded_call::Call) -> F + Clone + Send + 'static,
    ) {
        let mut calls = vhost.mailbox.start().calls();
        loop {
            match calls.recv().await {
                Ok(message) => {
                    _ = tasks.spawn(self.clone().answer(vhost.clone(), message, answer.clone()))
                }
                // Their senders time out, and say so.
                Err(RecvError::Lagged(_)) => {}
                Err(RecvError::Closed) => return std::future::pending().await,
            }
        }
    }

    async fn answer<F: Future<Output = Result<CallAnswer>>>(
        self: Arc<Self>,
        vhost: Arc<Vhost>,
        message: Arc<Message>,
        answer: impl Fn(Call, forwarded_call::Call) -> F,
    ) -> Option<()> {
        let ForwardedCall { names, call: request } =
            ForwardedCall::decode(message.body.clone()).ok()?;
        self.has_peers.store(true, Ordering::Relaxed);
        let caller = Arc::new(Caller::new(Identity::new(names)?, self.rules.clone()));
        let answer_by = Instant::now() + ANSWER_WAIT;
        let call = Call {
            quota: self.quotas.of(caller.owner()),
            caller,
            answer_by: Some(answer_by),
            trace: None,
        };
        let answer = answer(call, request?).await;
        let answer = answer.unwrap_or_else(|failure| CallAnswer {
            failure: Some(failure.into()),
            ..CallAnswer::default()
        });

        let properties = MessageProperties {
            correlation_id: message.correlation_id().map(String::from),
            ..Default::default()
        };
        let letter = letter(&vhost, ANSWER_HEADER, properties, answer.encode_to_vec()).ok()?;
        timeout_at(answer_by + DOUBT_INTERVAL, vhost.mailbox.send(message.reply_to()?, letter))
            .await
            .ok()?
            .ok()
    }
}
