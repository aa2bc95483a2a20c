//! A gateway's folder and settings, from before it starts.

use std::{
    fs::{self, File},
    io,
    path::PathBuf,
    thread,
};

use tempfile::TempDir;
use toml::{Table, Value};

use super::{Gateway, Pki, Process, free_port, rabbitgate_command};

/// Made by [`Gateway::on`]. The folder has rabbitgate.toml, ca.pem, server.pem and server.key.
pub struct Launch {
    pub pki: Pki,
    pub port: u16,
    pub admin_port: u16,
    settings: Table,
    environment: Vec<(String, String)>,
    has_fillable_disk: bool,
    dir: TempDir,
}

impl Launch {
    pub(super) fn new(broker_url: &str) -> Self {
        let (port, admin_port, pki) = (free_port(), free_port(), Pki::new());
        let usual = format!(
            r#"
            log.format = "json"
            brokers.default.urls = ["{broker_url}"]

            [server]
            listen = "127.0.0.1:{port}"
            admin_listen = "127.0.0.1:{admin_port}"
            tls = {{ cert = "server.pem", key = "server.key", client_ca = "ca.pem" }}

            [[clients]]
            identity = "spiffe://test/*"
            configure = ["*"]
            write = ["*"]
            read = ["*"]
            brokers = ["*"]
            vhosts = ["*"]
            publishers = ["*"]
            subscriptions = ["*"]
            "#
        );
        let (settings, dir) = (Table::new(), TempDir::new().unwrap());
        let launch = Self {
            pki: pki.clone(),
            port,
            admin_port,
            settings,
            environment: vec![],
            has_fillable_disk: false,
            dir,
        };
        launch.trusting(&pki).settings(&usual)
    }

    /// Merges TOML into the settings, table by table. An array, `[[clients]]` too, replaces the old.
    pub fn settings(mut self, toml: &str) -> Self {
        self.merge_settings(toml);
        self
    }

    /// Removes a key such as `server.tls` or `brokers.default.urls`.
    pub fn without(mut self, key: &str) -> Self {
        let mut path: Vec<_> = key.split('.').collect();
        let last = path.pop().unwrap();
        let mut table = &mut self.settings;
        for name in path {
            table = table.get_mut(name).and_then(Value::as_table_mut).unwrap();
        }
        table.remove(last).unwrap();
        self.settings("")
    }

    pub fn env(mut self, name: &str, value: &str) -> Self {
        self.environment.push((name.into(), value.into()));
        self
    }

    /// Makes [`Process::limit_file_size`] fail its writes as a full disk does, and spare its log.
    pub fn with_fillable_disk(mut self) -> Self {
        self.has_fillable_disk = true;
        self
    }

    /// Adds a file, to which settings can refer by that name.
    pub fn file(self, name: &str, contents: impl AsRef<[u8]>) -> Self {
        self.write(name, contents);
        self
    }

    /// Uses another authority, as replicas must share one.
    pub fn trusting(mut self, pki: &Pki) -> Self {
        self.pki = pki.clone();
        let server = pki.server();
        self.file("ca.pem", pki.ca_pem())
            .file("server.pem", server.pem)
            .file("server.key", server.key)
    }

    /// Starts it, and waits until it is connected to the default broker.
    pub async fn start(self) -> Gateway {
        let gateway = self.start_unready().await;
        gateway.wait_for_health("broker", true).await;
        gateway
    }

    /// Starts it, and waits only until it listens.
    pub async fn start_unready(self) -> Gateway {
        let mut gateway = Gateway::spawn(self);
        gateway.wait_until_started().await;
        gateway
    }

    /// Asserts that it refuses these settings, and returns what it said.
    pub async fn refusal(self) -> String {
        let mut gateway = Gateway::spawn(self);
        assert_eq!(gateway.process.exit_status().await.code(), Some(78));
        gateway.logs()
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Replaces a file in one step, so that a running gateway never reads half of it.
    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        let draft = self.path("draft");
        fs::write(&draft, contents).unwrap();
        fs::rename(draft, self.path(name)).unwrap();
    }

    pub(super) fn merge_settings(&mut self, toml: &str) {
        merge(&mut self.settings, toml.parse().unwrap_or_else(|error| panic!("{error}")));
        self.write("rabbitgate.toml", self.settings.to_string());
    }

    pub(super) fn run(&self) -> Process {
        let mut log = File::options().create(true).append(true).open(self.path("log")).unwrap();
        let mut command = rabbitgate_command();
        command.args(["serve", "--config"]).arg(self.path("rabbitgate.toml"));
        if self.has_fillable_disk {
            // The limit does not apply to a pipe.
            let (mut reader, writer) = io::pipe().unwrap();
            thread::spawn(move || io::copy(&mut reader, &mut log));
            command.stderr(writer);
        } else {
            command.stderr(log);
        }
        Process::spawn(command.envs(self.environment.iter().cloned()))
    }
}

fn merge(base: &mut Table, changes: Table) {
    for (key, change) in changes {
        match (base.get_mut(&key), change) {
            (Some(Value::Table(old)), Value::Table(new)) => merge(old, new),
            (_, new) => {
                base.insert(key, new);
            }
        }
    }
}
