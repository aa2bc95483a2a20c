//! Each way of failing to connect names its own cause.

use std::{sync::Arc, time::SystemTime};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::net::TcpListener;
use tokio_rustls::TlsAcceptor;

use super::{Shell, with_jobs};
use crate::support::*;

const CALL: &str = "rabbitgate queue get jobs";

fn an_hour_ago() -> SystemTime {
    SystemTime::now() - secs(3600)
}

#[tokio::test]
async fn a_wrong_address_is_explained() {
    let (t, shell) = with_jobs().await;
    let silent = TcpListener::bind("127.0.0.1:0").await.unwrap();
    for (port, options, mentions) in [
        (free_port(), "", "nothing is listening"),
        (t.gateway.admin_port, "", "plaintext"),
        (silent.local_addr().unwrap().port(), "--timeout 200ms", "no answer"),
    ] {
        shell
            .run(&format!("{CALL} --address 127.0.0.1:{port} {options}"))
            .await
            .exits(69, mentions);
    }
    shell.run(&format!("{CALL} --address https://localhost:1")).await.exits(64, "HOST:PORT");
}

#[tokio::test]
async fn a_server_that_cannot_be_trusted_is_explained() {
    let (_t, shell) = with_jobs().await;
    shell.write("other.pem", Pki::new().ca_pem());
    shell.run(&format!("{CALL} --ca other.pem")).await.exits(77, "unknown CA");
    shell.run(&format!("{CALL} --server-name other.test")).await.exits(77, "another name");
}

#[tokio::test]
async fn an_expired_server_certificate_is_explained() {
    install_crypto();
    let pki = Pki::new();
    let expired = pki.issue_until(&["dns:localhost"], an_hour_ago());
    let chain = vec![CertificateDer::from_pem_slice(expired.pem.as_bytes()).unwrap()];
    let key = PrivateKeyDer::from_pem_slice(expired.key.as_bytes()).unwrap();
    let config = ServerConfig::builder_with_provider(rabbitgate::config::crypto())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key)
        .unwrap();
    let acceptor = TlsAcceptor::from(Arc::new(config));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let shell = Shell::for_port(listener.local_addr().unwrap().port());
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(acceptor.accept(socket));
        }
    });

    shell.trust(&pki);
    shell.run(CALL).await.exits(77, "the server's certificate has expired");
}

#[tokio::test]
async fn a_client_certificate_that_will_not_do_is_explained() {
    let (t, shell) = with_jobs().await;
    shell.run(&format!("unset RABBITGATE_CERT; {CALL}")).await.exits(64, "--cert");
    shell.run(&format!("{CALL} --key missing.key")).await.exits(78, "missing.key");
    shell.write("other.key", t.gateway.pki.client("other").key);
    shell.run(&format!("{CALL} --key other.key")).await.exits(78, "not a usable key");

    shell.present(&Pki::new().client("stranger"));
    shell.run(CALL).await.exits(77, "refused: it is not from the gateway's client_ca");
    shell.present(&t.gateway.pki.issue_until(&["spiffe://test/old"], an_hour_ago()));
    shell.run(CALL).await.exits(77, "refused: it has expired");
}
