//! The real HAProxy, on loopback.

use std::{env, fs, process::Command};

use tempfile::TempDir;
use tokio::net::TcpStream;

use crate::support::*;

const DEFAULTS: &str = "
global
    maxconn 200
    nbthread 1
defaults
    timeout connect 5s
    timeout check 5s
    timeout client 60s
    timeout server 60s
";

/// Killed when dropped.
pub struct Haproxy {
    _process: Process,
    _dir: TempDir,
}

impl Haproxy {
    /// Runs these proxy sections, and waits until the port is open. They can name `ca.pem`, and
    /// `server.pem` and `client.pem`, each with its key.
    pub async fn start(pki: &Pki, port: u16, sections: &str) -> Self {
        let dir = TempDir::new().unwrap();
        let with_key = |cert: Cert| cert.pem + &cert.key;
        for (name, contents) in [
            ("haproxy.cfg", format!("{DEFAULTS}{sections}\n")),
            ("ca.pem", pki.ca_pem()),
            ("server.pem", with_key(pki.server())),
            ("client.pem", with_key(pki.client("balancer"))),
        ] {
            fs::write(dir.path().join(name), contents).unwrap();
        }

        let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin";
        let mut places = env::split_paths(&path).map(|folder| folder.join("haproxy"));
        let program = places.find(|place| place.exists()).expect("install the haproxy package");
        let mut command = Command::new(program);
        command.args(["-q", "-db", "-f", "haproxy.cfg"]).current_dir(dir.path());
        let mut process = Process::spawn(&mut command);
        eventually("HAProxy to listen", async || {
            assert!(process.is_running(), "HAProxy did not accept:\n{sections}");
            TcpStream::connect(("127.0.0.1", port)).await.is_ok()
        })
        .await;
        Self { _process: process, _dir: dir }
    }
}
