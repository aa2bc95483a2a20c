//! Brokers that a test has to itself, to kill, block or configure.

use std::{fs, ops::Deref, path::PathBuf, process::Command, sync::Arc};

use futures_util::future::join_all;
use tempfile::TempDir;
use tokio::{
    net::TcpStream,
    sync::{Mutex, MutexGuard},
};

use super::{Process, Rabbit, eventually, free_port, output_of, unique};

/// What the nodes of one test share. Only one test has nodes at a time, since a booting broker
/// starves everything else on a small machine.
struct Site {
    _port_mapper: Process,
    epmd_port: u16,
    cookie: String,
    _turn: MutexGuard<'static, ()>,
}

impl Site {
    async fn claim() -> Arc<Self> {
        static TURN: Mutex<()> = Mutex::const_new(());
        let turn = TURN.lock().await;
        let epmd_port = free_port();
        let port_mapper = Process::spawn(script().args(["epmd", &epmd_port.to_string()]));
        let address = ("127.0.0.1", epmd_port);
        eventually("epmd to listen", async || TcpStream::connect(address).await.is_ok()).await;
        let cookie = unique("cookie");
        Arc::new(Self { _port_mapper: port_mapper, epmd_port, cookie, _turn: turn })
    }
}

/// A private broker, killed when dropped. It derefs to [`Rabbit`]: `node.vhost()`, `node.port`.
pub struct Node {
    pub name: String,
    rabbit: Rabbit,
    running: Option<Process>,
    dir: TempDir,
    site: Arc<Site>,
}

impl Node {
    /// Boots a node with these extra rabbitmq.conf lines. Waits while any other test has one, so
    /// a second node in the same test must come from [`Node::sibling`].
    pub async fn start(conf: &str) -> Self {
        let mut node = Self::stopped().await;
        node.configure(conf);
        node.boot().await;
        node
    }

    /// A node whose ports are known, and which has yet to [`Node::boot`].
    pub async fn stopped() -> Self {
        Self::at(Site::claim().await)
    }

    /// Another stopped node for the same test.
    pub fn sibling(&self) -> Self {
        Self::at(self.site.clone())
    }

    pub async fn cluster() -> [Self; 3] {
        let first = Self::stopped().await;
        let (second, third) = (first.sibling(), first.sibling());
        let mut nodes = [first, second, third];
        let mut conf = "cluster_formation.peer_discovery_backend = classic_config\n".to_owned();
        for (number, node) in (1..).zip(&nodes) {
            conf += &format!("cluster_formation.classic_config.nodes.{number} = {}\n", node.name);
        }
        nodes.iter().for_each(|node| node.configure(&conf));
        join_all(nodes.iter_mut().map(Self::boot)).await;
        nodes[0].ctl(&["await_online_nodes", "3"]).await;
        nodes
    }

    fn at(site: Arc<Site>) -> Self {
        let rabbit = Rabbit { port: free_port(), management_port: free_port() };
        let name = format!("test-{}@localhost", rabbit.port);
        Self { name, rabbit, running: None, dir: TempDir::new().unwrap(), site }
    }

    /// Sets the extra rabbitmq.conf lines for the next boot.
    pub fn configure(&self, conf: &str) {
        self.write("extra.conf", &format!("collect_statistics_interval = 500\n{conf}"));
    }

    /// Writes a file, such as a certificate, into the node's folder. `extra.plugins` names plugins.
    pub fn write(&self, name: &str, contents: &str) -> PathBuf {
        let path = self.dir.path().join(name);
        fs::write(&path, contents).unwrap();
        path
    }

    /// Starts it, or starts it again with its ports and data, and waits until it takes connections.
    pub async fn boot(&mut self) {
        assert!(self.running.is_none(), "the node is already running");
        let mut run = self.command("run");
        run.env("NODE_NAME", &self.name).env("COOKIE", &self.site.cookie).envs(
            [
                ("AMQP_PORT", self.port),
                ("MANAGEMENT_PORT", self.management_port),
                ("DIST_PORT", free_port()),
                ("EPMD_PORT", self.site.epmd_port),
            ]
            .map(|(name, port)| (name, port.to_string())),
        );
        let process = self.running.insert(Process::spawn(&mut run)).id();
        let pid_file = self.dir.path().join("pid");
        eventually("the node's process", async || pid_file.exists()).await;
        self.script("wait", &[&process.to_string()]).await;
    }

    /// `kill -9`.
    pub fn kill(&mut self) {
        if let Some(mut run) = self.running.take()
            && run.is_running()
        {
            if !self.command("kill").output().unwrap().status.success() {
                run.signal("TERM");
            }
            run.reap();
        }
    }

    /// Runs rabbitmqctl, which takes about a second, and returns what it printed.
    pub async fn ctl(&self, arguments: &[&str]) -> String {
        self.script("ctl", arguments).await
    }

    /// Raises or clears a memory alarm.
    pub async fn alarm(&self, raised: bool) {
        self.ctl(&["set_vm_memory_high_watermark", if raised { "0" } else { "0.6" }]).await;
    }

    /// Leaves a classic queue taking messages and calls, and answering none.
    pub async fn freeze_queue(&self, vhost: &str, queue: &str) {
        let name = format!(r#"rabbit_misc:r(<<"{vhost}">>, queue, <<"{queue}">>)"#);
        let code = format!(
            "{{ok, Q}} = rabbit_amqqueue:lookup({name}), sys:suspend(amqqueue:get_pid(Q))."
        );
        self.ctl(&["eval", &code]).await;
    }

    async fn script(&self, verb: &str, arguments: &[&str]) -> String {
        let mut command = self.command(verb);
        command.args(arguments);
        let output = output_of(command).await;
        let printed = String::from_utf8_lossy(&output.stdout).into_owned();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "{verb} {arguments:?}: {printed}{errors}");
        printed
    }

    fn command(&self, verb: &str) -> Command {
        let mut command = script();
        command.arg(verb).arg(self.dir.path());
        command
    }
}

impl Deref for Node {
    type Target = Rabbit;

    fn deref(&self) -> &Rabbit {
        &self.rabbit
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        self.kill();
    }
}

fn script() -> Command {
    Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/rabbitmq"))
}
