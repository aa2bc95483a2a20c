//! Ports and plain HTTP on loopback.

use std::{
    net::TcpListener,
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
};

use super::PATIENCE;

/// A port that this process has not handed out before. It is below the ephemeral range, so no
/// outgoing connection takes it while its server is down.
pub fn free_port() -> u16 {
    static NEXT: LazyLock<AtomicU32> = LazyLock::new(|| u32::from(rand::random::<u16>()).into());
    loop {
        let port = 20_000 + (NEXT.fetch_add(1, Ordering::Relaxed) % 12_000) as u16;
        if TcpListener::bind(("127.0.0.1", port)).is_ok() {
            return port;
        }
    }
}

/// Keeps no connections, because each test has a runtime of its own.
pub fn http_client() -> &'static reqwest::Client {
    static CLIENT: LazyLock<reqwest::Client> = LazyLock::new(|| {
        install_crypto();
        let builder = reqwest::Client::builder().tls_certs_only([]).no_proxy();
        builder.pool_max_idle_per_host(0).timeout(PATIENCE).build().unwrap()
    });
    &CLIENT
}

pub fn install_crypto() {
    // It fails only if another test got there first.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
}
