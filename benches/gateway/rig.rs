//! What the runs of one row share: a fresh gateway, and the connections of both sides.

use lapin::{Channel, types::AMQPValue};

use crate::{
    messages::{DELAY, Messages},
    meter::{Meter, peak_mebibytes},
    support::{Amqp, Client, Gateway, Vhost, amqp_string, amqp_table, tls_endpoint},
    workload::{Feature, Intake, Job, Workload},
};

/// lapin runs a thread for each connection, so further direct clients get only a channel.
const MOST_DIRECT_CONNECTIONS: usize = 64;

/// Every exchange of a row passes its messages on to this one, so a fresh queue needs one binding.
pub const HUB: &str = "amq.direct";

pub struct Rig {
    pub workload: Workload,
    pub gateway: Gateway,
    pub idle_mebibytes: f64,
    pub meter: Meter,
    /// A connection for each client.
    pub grpc: Vec<Client>,
    /// A second gateway, and a connection to it.
    pub replica: Option<(Gateway, Client)>,
    /// A channel in confirm mode for each client.
    pub direct: Vec<Channel>,
    pub direct_connections: Vec<Amqp>,
    /// Declares, fills and counts, and plays the other party where a workload has two.
    pub admin: Amqp,
    pub http_publish_url: String,
    exchanges: Vec<String>,
}

impl Rig {
    pub async fn new(workload: &Workload, vhost: &Vhost, broker_pid: u32) -> Self {
        let launch = || Gateway::on(&vhost.url()).settings(&settings(workload));
        let gateway = launch().start().await;
        let pid = gateway.process.id();
        eprintln!("{}: gateway pid {pid}", workload.label());
        let idle_mebibytes = peak_mebibytes(pid);
        let mut meter = Meter { gateways: vec![pid], broker: broker_pid };

        let mut replica = None;
        if workload.job == Job::Consume(Intake::Forwarded) {
            let second = launch().trusting(&gateway.pki).start().await;
            meter.gateways.push(second.process.id());
            let client = connect(&second).await;
            replica = Some((second, client));
        }

        let (mut grpc, mut direct, mut direct_connections) = (Vec::new(), Vec::new(), Vec::new());
        for _ in 0..workload.clients.min(MOST_DIRECT_CONNECTIONS) {
            direct_connections.push(vhost.amqp().await);
        }
        for amqp in direct_connections.iter().cycle().take(workload.clients) {
            let channel = amqp.connection.create_channel().await.unwrap();
            channel.confirm_select(Default::default()).await.unwrap();
            direct.push(channel);
            grpc.push(connect(&gateway).await);
        }

        let admin = vhost.amqp().await;
        let exchanges = declare_exchanges(&admin, workload.exchanges).await;
        let management = vhost.rabbit.management_url();
        Self {
            workload: workload.clone(),
            gateway,
            idle_mebibytes,
            meter,
            grpc,
            replica,
            direct,
            direct_connections,
            admin,
            http_publish_url: format!(
                "{management}/api/exchanges/{}/amq.default/publish",
                vhost.name
            ),
            exchanges,
        }
    }

    /// Declares fresh queues for a run of that many messages.
    pub async fn prepare(&self, count: usize) -> Messages {
        let messages = Messages::new(&self.workload, &self.exchanges, count);
        for queue in &messages.queues {
            self.admin.declare(queue, self.workload.queue_type).await;
            if !self.exchanges.is_empty() {
                self.admin.bind(HUB, queue, queue).await;
            }
        }
        if self.workload.delays() {
            // As safe as the gateway's own: a message leaves only once the next queue has it.
            let arguments = amqp_table([
                ("x-queue-type", amqp_string("quorum")),
                ("x-message-ttl", AMQPValue::LongLongInt(DELAY.as_millis() as i64)),
                ("x-dead-letter-exchange", amqp_string("")),
                ("x-dead-letter-routing-key", amqp_string(messages.queue())),
                ("x-dead-letter-strategy", amqp_string("at-least-once")),
                ("x-overflow", amqp_string("reject-publish")),
            ]);
            self.admin.declare_with(&messages.waiting_queue, arguments).await;
        }
        messages
    }

    pub async fn clean_up(&self, messages: &Messages) {
        let waiting = self.workload.delays().then_some(&messages.waiting_queue);
        for queue in waiting.into_iter().chain(&messages.queues) {
            self.admin.delete(queue).await;
        }
    }

    /// The messages that wait in a run's queues.
    pub async fn ready(&self, messages: &Messages) -> usize {
        let mut ready = 0;
        for queue in &messages.queues {
            ready += self.admin.ready(queue).await;
        }
        ready
    }
}

async fn connect(gateway: &Gateway) -> Client {
    let endpoint = tls_endpoint(gateway.port, &gateway.pki, Some(&gateway.pki.client("bench")))
        .tcp_nodelay(true)
        .initial_stream_window_size(32_u32 << 20)
        .initial_connection_window_size(64_u32 << 20)
        .max_frame_size(1_u32 << 20);
    Client { channel: endpoint.connect().await.unwrap() }
}

async fn declare_exchanges(admin: &Amqp, count: usize) -> Vec<String> {
    let names: Vec<_> = (0..count).map(|n| format!("bench.exchange.{n}")).collect();
    for name in &names {
        admin.declare_exchange(name, "fanout").await;
        let (source, options, arguments) =
            (name.as_str().into(), Default::default(), amqp_table([]));
        admin
            .channel
            .exchange_bind(HUB.into(), source, "".into(), options, arguments)
            .await
            .unwrap();
    }
    names
}

/// The defaults, with only what the workload cannot run without.
fn settings(workload: &Workload) -> String {
    let feature = match workload.feature() {
        Feature::Stored => r#"server.data_dir = "data""#,
        Feature::FieldKey => r#"publishers.field.routing_key_field = "queue""#,
        Feature::CelKey => {
            r#"publishers.cel.routing_key_expression = "body.urgent ? 'urgent' : body.queue""#
        }
        _ => "",
    };
    let rule = |names: &str| {
        format!(
            r#"
            [[clients]]
            identity = "spiffe://test/*"
            configure = {names}
            write = {names}
            read = {names}
            publishers = ["*"]
            "#
        )
    };
    // The worst case: every rule is this client's, and only the last allows what it does.
    let others: String = (1..workload.rules).map(|n| rule(&format!(r#"["team-{n}.*"]"#))).collect();
    format!("{feature}{others}{}", rule(&format!(r#"["bench*", "{HUB}"]"#)))
}
