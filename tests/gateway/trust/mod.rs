//! Trust files are used whole or refused with the cause, and every refusal is in plain words.

mod authorities;
mod authority;
mod broker_certificates;
mod client_refusals;
mod files;
mod lifetimes;
mod revocation;

use std::process::Command;

use tonic::transport::{Certificate, ClientTlsConfig, Endpoint, Identity};

use self::authority::{Authority, Leaf};
use crate::support::*;

/// A gateway whose `client_ca` holds these authorities and no other.
fn accepting(vhost: &Vhost, authorities: &[&Authority]) -> Launch {
    let bundle: String = authorities.iter().map(|authority| authority.pem()).collect();
    Gateway::on(&vhost.url()).file("ca.pem", bundle)
}

fn with_lists(launch: Launch, lists: &str) -> Launch {
    launch.file("crl.pem", lists).settings("server.tls.crl = 'crl.pem'")
}

fn client_of(gateway: &Gateway, leaf: &Leaf) -> Client {
    install_crypto();
    let tls = ClientTlsConfig::new()
        .domain_name("localhost")
        .ca_certificate(Certificate::from_pem(gateway.pki.ca_pem()))
        .identity(Identity::from_pem(&leaf.pem, &leaf.key));
    let endpoint = Endpoint::from_shared(format!("https://127.0.0.1:{}", gateway.port)).unwrap();
    Client::new(endpoint.tls_config(tls).unwrap())
}

/// Health needs no rule, so only the handshake decides.
async fn admits(gateway: &Gateway, leaf: &Leaf) -> bool {
    client_of(gateway, leaf).serving("liveness").await.is_ok()
}

/// Asserts that it gets no connection, and that the log gives that cause.
async fn assert_refused(gateway: &Gateway, leaf: &Leaf, cause: &str) {
    assert!(!admits(gateway, leaf).await, "expected a refusal: {cause}");
    gateway.wait_for_log(cause).await;
}

/// Runs `openssl` in the gateway's folder.
async fn openssl(launch: &Launch, arguments: &str) {
    let mut command = Command::new("openssl");
    command.args(arguments.split_whitespace()).current_dir(launch.path(""));
    let output = output_of(command).await;
    assert!(output.status.success(), "{arguments}: {}", String::from_utf8_lossy(&output.stderr));
}

/// Makes NAME.pem and NAME.key, good for a day. Like the usual openssl.cnf, it marks them as a CA's.
async fn self_signed(launch: &Launch, name: &str) {
    let arguments = format!(
        "req -x509 -config /dev/null -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 \
         -subj /CN=localhost -addext basicConstraints=critical,CA:TRUE \
         -keyout {name}.key -out {name}.pem"
    );
    openssl(launch, &arguments).await;
}
