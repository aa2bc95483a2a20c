//! Two gateways behind a balancer that spreads each call, restarted in turn under load.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::Duration,
};

use futures_util::future::join_all;
use rabbitgate::pb::*;
use tokio::time::{interval, sleep};

use super::{Haproxy, replica_of};
use crate::support::*;

const WORKERS: usize = 40;
const JOB_TIME: Duration = secs(2);
/// Keeps four workers in five busy.
const PUBLISH_INTERVAL: Duration = millis(62);
const BACKOFF: Duration = millis(50);

#[derive(Debug, Clone, Copy, PartialEq)]
enum Run {
    Working,
    Acknowledged,
    Unacknowledged,
}

#[derive(Default)]
struct Ledger {
    confirmed: RefCell<Vec<String>>,
    /// Each job's runs, in the order that they began.
    runs: RefCell<BTreeMap<String, Vec<Run>>>,
}

impl Ledger {
    /// Returns the run's place among those of its job.
    fn begin(&self, job: &str) -> usize {
        let mut jobs = self.runs.borrow_mut();
        let runs = jobs.entry(job.into()).or_default();
        runs.push(Run::Working);
        runs.len() - 1
    }

    fn finish(&self, job: &str, place: usize, outcome: Run) {
        self.runs.borrow_mut().get_mut(job).unwrap()[place] = outcome;
    }

    fn count(&self, state: Run) -> usize {
        self.runs.borrow().values().flatten().filter(|run| **run == state).count()
    }

    fn every_confirmed_job_has_run(&self) -> bool {
        let began = self.confirmed.borrow().iter().all(|job| self.runs.borrow().contains_key(job));
        began && self.count(Run::Working) == 0
    }
}

/// The monitor port answers 200 only while the balancer uses both gateways.
fn balancer(port: u16, monitor_port: u16, gateways: &[Gateway; 2]) -> String {
    let servers = gateways.each_ref().map(|gateway| {
        format!("server on-{0} 127.0.0.1:{0} check port {1}", gateway.port, gateway.admin_port)
    });
    format!(
        "listen gateways
            mode http
            bind 127.0.0.1:{port} ssl crt server.pem alpn h2
            balance roundrobin
            option redispatch 1
            option httpchk GET /readyz
            default-server ssl crt client.pem ca-file ca.pem verifyhost localhost alpn h2
            default-server inter 100ms fall 1 rise 1
            {}
        frontend monitor
            mode http
            bind 127.0.0.1:{monitor_port}
            monitor-uri /
            monitor fail if {{ nbsrv(gateways) lt 2 }}",
        servers.join("\n")
    )
}

async fn produce(client: &Client, ledger: &Ledger, producing: &Cell<bool>) {
    let mut ticks = interval(PUBLISH_INTERVAL);
    while producing.get() {
        ticks.tick().await;
        let job = unique("job");
        if client.publish(to_queue("jobs", &job)).await.is_ok() {
            ledger.confirmed.borrow_mut().push(job);
        }
    }
}

/// Tries again while the outcome is open, as a repeated ack is harmless.
async fn acknowledge(client: &Client, delivery: &Delivery) -> Run {
    for _ in 0..20 {
        match client.ack([delivery]).await {
            Ok(()) => return Run::Acknowledged,
            Err(status) if reason(&status) == Reason::StaleAck => break,
            Err(_) => sleep(BACKOFF).await,
        }
    }
    Run::Unacknowledged
}

async fn work(client: &Client, ledger: &Ledger) {
    loop {
        if let Ok(mut consumer) = client.try_consume(from_queue_with("jobs", prefetch(1))).await {
            while let Ok(Some(delivery)) = consumer.try_next().await {
                let place = ledger.begin(body(&delivery));
                sleep(JOB_TIME).await;
                ledger.finish(body(&delivery), place, acknowledge(client, &delivery).await);
            }
        }
        sleep(BACKOFF).await;
    }
}

async fn restart_in_turn(gateways: &mut [Gateway; 2], monitor_port: u16, ledger: &Ledger) {
    let monitor = format!("http://127.0.0.1:{monitor_port}/");
    let progress = async || {
        let target = ledger.count(Run::Acknowledged) + 10;
        eventually("ten more jobs", async || ledger.count(Run::Acknowledged) >= target).await;
    };

    for gateway in gateways {
        progress().await;
        let busy = async || gateway.metric("unsettled_deliveries").await > 0.0;
        eventually("jobs on the gateway that is to stop", busy).await;
        assert!(gateway.stop().await.success());
        gateway.restart().await;
        gateway.wait_for_health("", true).await;
        let both_in_use =
            async || http_client().get(&monitor).send().await.unwrap().status() == 200;
        eventually("the balancer to use both gateways", both_in_use).await;
    }
    progress().await;
}

#[tokio::test]
async fn a_rolling_restart_behind_haproxy_loses_no_job_and_repeats_no_acknowledged_one() {
    let vhost = Vhost::new().await;
    let amqp = vhost.amqp().await;
    amqp.declare("jobs", QueueType::Quorum).await;
    let first = Gateway::on(&vhost.url()).start().await;
    let (pki, second) = (first.pki.clone(), replica_of(&first, &vhost.url()).await);
    let mut gateways = [first, second];
    let (port, monitor_port) = (free_port(), free_port());
    let _haproxy = Haproxy::start(&pki, port, &balancer(port, monitor_port, &gateways)).await;
    let client = Client::new(tls_endpoint(port, &pki, None));
    let (ledger, producing) = (Ledger::default(), Cell::new(true));

    let scenario = async {
        tokio::join!(produce(&client, &ledger, &producing), async {
            restart_in_turn(&mut gateways, monitor_port, &ledger).await;
            producing.set(false);
        });
        let done = async || amqp.ready("jobs").await == 0 && ledger.every_confirmed_job_has_run();
        eventually("every confirmed job to have run", done).await;
    };
    tokio::select! {
        () = scenario => {}
        _ = join_all((0..WORKERS).map(|_| work(&client, &ledger))) => unreachable!(),
    }

    let forwarded = gateways[1].metric("forwarded_calls_total").await;
    assert!(forwarded > 0.0, "the balancer did not spread the acks");
    for (job, runs) in ledger.runs.borrow().iter() {
        assert!(!runs[..runs.len() - 1].contains(&Run::Acknowledged), "{job} ran again: {runs:?}");
    }
    let (failed, acknowledged) =
        (ledger.count(Run::Unacknowledged), ledger.count(Run::Acknowledged));
    assert!(failed * 20 <= acknowledged, "{failed} acks failed, and {acknowledged} did not");
}
