//! TLS towards the broker: trust, identity and versions.

use p12_keystore::{Certificate, KeyStore, KeyStoreEntry, PrivateKey, PrivateKeyChain};
use rabbitgate::pb::*;
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, pem::PemObject};

use super::{assert_reaches, broker, connection_of, on_broker};
use crate::{replicas::Haproxy, support::*};

fn certificate(pem: &str) -> Certificate {
    Certificate::from_der(&CertificateDer::from_pem_slice(pem.as_bytes()).unwrap()).unwrap()
}

fn pkcs12(entry: KeyStoreEntry, password: &str) -> Vec<u8> {
    let mut store = KeyStore::new();
    store.add_entry("entry", entry);
    store.writer(password).write().unwrap()
}

fn trust_store(pki: &Pki, password: &str) -> Vec<u8> {
    pkcs12(KeyStoreEntry::Certificate(certificate(&pki.ca_pem())), password)
}

fn key_store(cert: &Cert, password: &str) -> Vec<u8> {
    let key = PrivatePkcs8KeyDer::from_pem_slice(cert.key.as_bytes()).unwrap();
    let key = PrivateKey::from_der(key.secret_pkcs8_der()).unwrap();
    let chain = PrivateKeyChain::new("key", key, [certificate(&cert.pem)]);
    pkcs12(KeyStoreEntry::PrivateKeyChain(chain), password)
}

/// A gateway that has the authority as `broker-ca.pem`, and a profile on that TLS port for each
/// name, with these further settings.
fn with_tls_profiles(vhost: &Vhost, pki: &Pki, port: u16, profiles: &[(&str, &str)]) -> Launch {
    let url = format!("amqps://guest:guest@127.0.0.1:{port}/{}", vhost.name);
    let launch = Gateway::on(&vhost.url()).file("broker-ca.pem", pki.ca_pem());
    profiles.iter().fold(launch, |launch, (name, settings)| {
        launch.settings(&format!("[brokers.{name}]\nurls = ['{url}']\n{settings}"))
    })
}

async fn assert_no_handshake(client: &Client, profile: &str, cause: &str) {
    let request = with_deadline(on_broker(profile, to_queue("jobs", "one")), secs(2));
    assert_fails(client.publish(request).await, Reason::BrokerUnavailable, cause);
}

async fn node_with_tls(pki: &Pki, port: u16) -> Node {
    let mut node = Node::stopped().await;
    let server = pki.server();
    node.write("extra.plugins", "rabbitmq_auth_mechanism_ssl");
    node.configure(&format!(
        "listeners.ssl.default = 127.0.0.1:{port}\n\
         ssl_options.cacertfile = {}\n\
         ssl_options.certfile = {}\n\
         ssl_options.keyfile = {}\n\
         ssl_options.verify = verify_peer\n\
         ssl_options.fail_if_no_peer_cert = false\n\
         auth_mechanisms.1 = PLAIN\n\
         auth_mechanisms.2 = EXTERNAL\n\
         ssl_cert_login_from = common_name\n",
        node.write("ca.pem", &pki.ca_pem()).display(),
        node.write("server.pem", &server.pem).display(),
        node.write("server.key", &server.key).display(),
    ));
    node.boot().await;
    node
}

#[tokio::test]
async fn a_tls_listener_is_reached_with_each_kind_of_trust_and_identity() {
    let (pki, port) = (Pki::new(), free_port());
    let node = node_with_tls(&pki, port).await;
    let vhost = node.vhost().await;

    only_the_configured_authorities_and_name_are_trusted(&vhost, &pki, port).await;
    a_certificate_logs_in_from_pem_or_pkcs12(&vhost, &pki, port).await;
}

async fn only_the_configured_authorities_and_name_are_trusted(vhost: &Vhost, pki: &Pki, port: u16) {
    let trusting = [
        ("system", ""),
        ("pem", "tls.ca = 'broker-ca.pem'"),
        ("store", "tls = { trust_store = 'trust.p12', trust_store_password = 'trusty' }"),
        ("named", "tls = { ca = 'broker-ca.pem', server_name = 'localhost' }"),
    ];
    let doubting = [
        ("other_ca", "tls.ca = 'ca.pem'"),
        ("other_name", "tls = { ca = 'broker-ca.pem', server_name = 'rabbit.test' }"),
    ];
    let launch = with_tls_profiles(vhost, pki, port, &[&trusting[..], &doubting[..]].concat());
    let system_roots = launch.path("broker-ca.pem");
    let launch = launch.env("SSL_CERT_FILE", system_roots.to_str().unwrap());
    let gateway = launch.file("trust.p12", trust_store(pki, "trusty")).start().await;
    let (client, amqp) = (gateway.client(), vhost.amqp().await);

    for (name, _) in trusting {
        assert_reaches(&client, broker(name, None), &amqp).await;
    }
    tokio::join!(
        assert_no_handshake(&client, "other_ca", "certificate"),
        assert_no_handshake(&client, "other_name", "certificate"),
    );
}

async fn a_certificate_logs_in_from_pem_or_pkcs12(vhost: &Vhost, pki: &Pki, port: u16) {
    let users = [vhost.user("unused", [".*"; 3]).await, vhost.user("unused", [".*"; 3]).await];
    let [in_pem, in_store] = users.each_ref().map(|user| pki.issue(&[&format!("cn:{user}")]));
    let external = "auth = 'external'\ntls.ca = 'broker-ca.pem'\ntls.min_version = '1.3'";
    let pem = format!("{external}\ntls.cert = 'user.pem'\ntls.key = 'user.key'");
    let store = format!("{external}\ntls.key_store = 'user.p12'\ntls.key_store_password = 'keyed'");
    let profiles = [("pem", pem.as_str()), ("store", store.as_str())];
    let launch = with_tls_profiles(vhost, pki, port, &profiles)
        .file("user.pem", in_pem.pem)
        .file("user.key", in_pem.key)
        .file("user.p12", key_store(&in_store, "keyed"));
    let gateway = launch.start().await;
    let (client, amqp) = (gateway.client(), vhost.amqp().await);

    for ((name, _), user) in profiles.into_iter().zip(&users) {
        assert_reaches(&client, broker(name, None), &amqp).await;
        let connection = connection_of(vhost, user).await;
        assert_eq!(connection["auth_mechanism"], "EXTERNAL");
        assert_eq!(connection["ssl_protocol"], "tlsv1.3");
    }
}

#[tokio::test]
async fn a_listener_below_the_minimum_version_is_refused() {
    let (vhost, pki, port) = (Vhost::new().await, Pki::new(), free_port());
    let terminator = format!(
        "listen old\n bind 127.0.0.1:{port} ssl crt server.pem ssl-max-ver TLSv1.2\n \
         server rabbit 127.0.0.1:{}\n",
        vhost.rabbit.port
    );
    let _haproxy = Haproxy::start(&pki, port, &terminator).await;
    let profiles = [
        ("lenient", "tls.ca = 'broker-ca.pem'"),
        ("strict", "tls = { ca = 'broker-ca.pem', min_version = '1.3' }"),
    ];
    let gateway = with_tls_profiles(&vhost, &pki, port, &profiles).start().await;

    assert_reaches(&gateway.client(), broker("lenient", None), &vhost.amqp().await).await;
    assert_no_handshake(&gateway.client(), "strict", "turn on TLS 1.3").await;
}

#[tokio::test]
async fn a_store_that_cannot_be_read_is_refused_with_what_to_do() {
    let pki = Pki::new();
    let empty_jks = b"\xfe\xed\xfe\xed\0\0\0\x02\0\0\0\0".to_vec();
    let keytool = "keytool -importkeystore";
    let settings = "[brokers.default.tls]
        trust_store = 'trust'
        trust_store_password = 'marker'
        key_store = 'keys'
        key_store_password = 'marker'";
    for (trust, keys, advice) in [
        (empty_jks.clone(), vec![], keytool),
        (trust_store(&pki, "marker"), empty_jks, keytool),
        (trust_store(&pki, "another"), vec![], "password is wrong"),
    ] {
        let launch = Gateway::on(&format!("amqps://127.0.0.1:{}", Rabbit::shared().port));
        let said =
            launch.settings(settings).file("trust", trust).file("keys", keys).refusal().await;

        assert!(said.contains(advice) && !said.contains("marker"), "{said}");
    }
}
