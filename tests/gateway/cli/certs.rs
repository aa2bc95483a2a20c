//! Certificates from `rabbitgate certs`, and from other tools.

use std::{fs, os::unix::fs::PermissionsExt};

use super::Shell;
use crate::support::*;

/// Starts a gateway on the shell's ca.pem, server.pem and server.key, for one identity only.
async fn serve_with_files_of(shell: &Shell, launch: Launch, identity: &str) -> Gateway {
    for name in ["ca.pem", "server.pem", "server.key"] {
        launch.write(name, shell.read(name));
    }
    launch
        .settings(&format!("clients = [{{ identity = {identity:?}, configure = ['*'] }}]"))
        .start()
        .await
}

#[tokio::test]
async fn issued_certificates_serve_and_carry_their_identity() {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url());
    let shell = Shell::for_port(launch.port);
    shell.ok("rabbitgate certs init --host gateway.test; rabbitgate certs issue client").await;
    let _gateway = serve_with_files_of(&shell, launch, "spiffe://rabbitgate.dev/client").await;

    shell.ok("rabbitgate queue declare jobs").await;
    shell.ok("rabbitgate queue get jobs --server-name gateway.test").await;
    shell.ok("rabbitgate certs issue client --identity spiffe://example.org/other").await;
    shell.run("rabbitgate queue get jobs").await.exits(77, "spiffe://example.org/other");
}

#[tokio::test]
async fn issued_certificates_pass_strict_verification_for_their_own_purpose_only() {
    let shell = Shell::for_port(free_port());
    shell.ok("rabbitgate certs init; rabbitgate certs issue client").await;
    shell.ok("rabbitgate certs issue server --host 192.0.2.7").await;
    let verify = "openssl verify -x509_strict -check_ss_sig -CAfile ca.pem";
    shell.ok(&format!("{verify} -purpose sslserver -verify_ip 192.0.2.7 server.pem")).await;
    shell.ok(&format!("{verify} -purpose sslclient client.pem")).await;
    shell.run(&format!("{verify} -purpose sslserver client.pem")).await.exits(2, "purpose");
}

#[tokio::test]
async fn keys_are_private_and_the_ca_is_never_overwritten() {
    let shell = Shell::for_port(free_port());
    shell.run("rabbitgate certs issue app --dir pki").await.exits(66, "certs init");
    shell.ok("umask 0; rabbitgate certs init --dir pki; touch pki/app.key; rabbitgate certs issue app --dir pki").await;
    for key in ["pki/ca.key", "pki/server.key", "pki/app.key"] {
        assert_eq!(
            fs::metadata(shell.path(key)).unwrap().permissions().mode() & 0o777,
            0o600,
            "{key}"
        );
    }

    let authority = || [shell.read("pki/ca.pem"), shell.read("pki/ca.key")];
    let before = authority();
    shell.run("rabbitgate certs init --dir pki").await.exits(73, "exists");
    shell.run("rabbitgate certs issue ca --dir pki").await.exits(64, "the CA's own");
    shell.run("rabbitgate certs issue ../pki/ca --dir pki").await.exits(64, "expected");
    assert_eq!(authority(), before);
}

/// A root, an intermediate, and two leaves, with a key in each of the three encodings.
const OPENSSL_CHAINS: &str = r#"
    ec_key() { openssl ecparam -name prime256v1 -genkey -out $1.key; }
    certify() { name=$1; shift; openssl req -x509 -config /dev/null -subj /CN=$name -key $name.key -out $name.pem "$@"; }
    ec_key ca; ec_key middle; ec_key client
    openssl genrsa -traditional -out server.key 2048
    openssl pkcs8 -topk8 -nocrypt -in client.key -out pkcs8.key
    certify ca -addext basicConstraints=critical,CA:true
    certify middle -CA ca.pem -CAkey ca.key -addext basicConstraints=critical,CA:true
    certify server -CA middle.pem -CAkey middle.key -addext subjectAltName=DNS:localhost
    certify client -CA middle.pem -CAkey middle.key -addext subjectAltName=URI:spiffe://test/chained
    for leaf in server client; do { echo; cat middle.pem; } >> $leaf.pem; done
    grep -q 'BEGIN RSA PRIVATE' server.key; grep -q 'BEGIN EC PRIVATE' client.key; grep -q 'BEGIN PRIVATE' pkcs8.key
"#;

#[tokio::test]
async fn chains_and_every_key_encoding_work_with_a_bom_and_crlf() {
    let vhost = Vhost::new().await;
    let launch = Gateway::on(&vhost.url());
    let shell = Shell::for_port(launch.port);
    shell.ok(OPENSSL_CHAINS).await;
    for name in ["ca.pem", "server.pem", "server.key", "client.pem", "client.key", "pkcs8.key"] {
        let text = String::from_utf8(shell.read(name)).unwrap();
        shell.write(name, format!("\u{feff}{}\r\n", text.replace('\n', "\r\n")));
    }
    let _gateway = serve_with_files_of(&shell, launch, "spiffe://test/chained").await;

    shell.ok("rabbitgate queue declare jobs").await;
    shell.ok("rabbitgate queue get jobs --key pkcs8.key").await;
}
