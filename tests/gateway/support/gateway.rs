//! The gateway, as a process of its own.

use std::{fs, ops::Deref, process::ExitStatus, thread};

use serde_json::Value;
use tonic::transport::Endpoint;

use super::{Cert, Client, Launch, Process, eventually, http_client, tls_endpoint};

/// Killed when dropped; a failing test prints its log. It derefs to [`Launch`], for `port`,
/// `admin_port`, `pki`, `path` and `write`.
pub struct Gateway {
    /// For signals, `kill -9`, the exit status, memory, descriptors and CPU time.
    pub process: Process,
    launch: Launch,
}

impl Gateway {
    /// `Gateway::on(&vhost.url()).settings("limits.batch_messages = 2").start().await`.
    /// Unless the settings have `[[clients]]`, every `spiffe://test/*` may do everything.
    pub fn on(broker_url: &str) -> Launch {
        Launch::new(broker_url)
    }

    pub(super) fn spawn(launch: Launch) -> Self {
        Self { process: launch.run(), launch }
    }

    /// A new connection as `spiffe://test/client`.
    pub fn client(&self) -> Client {
        self.client_as("client")
    }

    /// A new connection as `spiffe://test/NAME`.
    pub fn client_as(&self, name: &str) -> Client {
        self.client_with(&self.pki.client(name))
    }

    pub fn client_with(&self, cert: &Cert) -> Client {
        Client::new(tls_endpoint(self.port, &self.pki, Some(cert)))
    }

    /// Plaintext gRPC to the admin port.
    pub fn admin(&self) -> Client {
        Client::new(Endpoint::from_shared(self.admin_url("")).unwrap())
    }

    /// Merges TOML into the settings file and sends SIGHUP. It takes effect a moment later.
    pub fn reconfigure(&mut self, toml: &str) {
        self.launch.merge_settings(toml);
        self.process.signal("HUP");
    }

    /// SIGTERM, then waits for the exit.
    pub async fn stop(&mut self) -> ExitStatus {
        self.process.signal("TERM");
        self.process.exit_status().await
    }

    /// Kills it if it still runs, starts it on the same folder and ports, and waits until it listens.
    pub async fn restart(&mut self) {
        self.restart_without_waiting();
        self.wait_until_started().await;
    }

    pub fn restart_without_waiting(&mut self) {
        self.process.kill();
        self.process = self.launch.run();
    }

    pub(super) async fn wait_until_started(&mut self) {
        // Liveness answers sooner, while the outbox is still being opened.
        let url = self.admin_url("/metrics");
        eventually("the gateway to listen", async || {
            assert!(self.process.is_running(), "the gateway exited");
            http_client().get(&url).send().await.is_ok_and(|page| page.status().is_success())
        })
        .await;
    }

    /// Waits until a health name, such as `broker` or the empty one, is or is not SERVING.
    pub async fn wait_for_health(&self, name: &str, serving: bool) {
        let (admin, what) = (self.admin(), format!("health of {name:?} to be serving={serving}"));
        eventually(&what, async || admin.serving(name).await.unwrap() == serving).await;
    }

    /// The status and body of a page on the admin port.
    pub async fn http(&self, path: &str) -> (u16, String) {
        let response = http_client().get(self.admin_url(path)).send().await.unwrap();
        (response.status().as_u16(), response.text().await.unwrap())
    }

    /// `metric("consumers")` or `metric(r#"publishes_total{outcome="ok"}"#)`, without the
    /// `rabbitgate_` prefix. A name alone sums its series; labels that were never used give 0.
    pub async fn metric(&self, series: &str) -> f64 {
        let (page, wanted) = (self.http("/metrics").await.1, format!("rabbitgate_{series}"));
        let values: Vec<f64> = page
            .lines()
            .filter_map(|line| line.strip_prefix(&wanted))
            .filter(|rest| rest.starts_with([' ', '{']))
            .map(|rest| rest.rsplit(' ').next().unwrap().parse().unwrap())
            .collect();
        assert!(!values.is_empty() || series.contains('{'), "no {wanted} in:\n{page}");
        values.iter().sum()
    }

    pub async fn wait_for_metric(&self, series: &str, value: f64) {
        let what = format!("{series} to be {value}");
        eventually(&what, async || self.metric(series).await == value).await;
    }

    /// Everything on its standard error so far, earlier runs included.
    pub fn logs(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.path("log")).unwrap()).into_owned()
    }

    /// Waits for a JSON log line that contains the text, and returns the first.
    pub async fn wait_for_log(&self, text: &str) -> Value {
        let find = || {
            let logs = self.logs();
            let mut lines = logs.lines().filter(|line| line.contains(text));
            lines.find_map(|line| serde_json::from_str::<Value>(line).ok())
        };
        eventually(&format!("a log line with {text:?}"), async || find().is_some()).await;
        find().unwrap()
    }

    fn admin_url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.admin_port)
    }
}

impl Deref for Gateway {
    type Target = Launch;

    fn deref(&self) -> &Launch {
        &self.launch
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        if thread::panicking() {
            let logs = self.logs();
            let lines: Vec<_> = logs.lines().collect();
            let tail = lines[lines.len().saturating_sub(60)..].join("\n");
            eprintln!("--- end of the log of the gateway on port {} ---\n{tail}", self.port);
        }
    }
}
