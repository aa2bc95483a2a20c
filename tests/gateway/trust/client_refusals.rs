//! What the log says of a client that gets no connection.

use std::time::SystemTime;

use rcgen::{BasicConstraints, ExtendedKeyUsagePurpose, IsCa};
use tonic::transport::Endpoint;

use super::{Authority, accepting, assert_refused, authority::DAY, with_lists};
use crate::support::*;

#[tokio::test]
async fn a_refused_certificate_is_logged_with_the_cause_and_the_cure() {
    let (vhost, ca) = (Vhost::new().await, Authority::named("ca"));
    let (names, now, revoked) = (["spiffe://test/client"], SystemTime::now(), ca.client());
    let gateway = with_lists(accepting(&vhost, &[&ca]), &ca.crl(&[revoked.serial])).start().await;
    let stranger = Authority::named("another").client();
    let expired = ca.issue_with(&names, |params| params.not_after = (now - DAY).into());
    let early = ca.issue_with(&names, |params| params.not_before = (now + DAY).into());
    let for_a_server = ca.issue_with(&names, |params| {
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    });
    let of_a_ca = ca.issue_with(&names, |params| {
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    });
    let cases = [
        (stranger, "is from an unknown CA; add the one that issued it to server.tls.client_ca"),
        (revoked, "is revoked; issue a new one"),
        (expired, "has expired; renew it"),
        (early, "is not valid yet; check both clocks"),
        (for_a_server, "is for another purpose; its extended key usage needs clientAuth"),
        (of_a_ca, "issue one with CA:FALSE"),
    ];

    for (leaf, words) in cases {
        assert_refused(&gateway, &leaf, words).await;
    }

    let logs = gateway.logs();
    for debug_text in ["invalid peer certificate", "UnknownIssuer", "OtherError", "CaUsedAs"] {
        assert!(!logs.contains(debug_text), "{debug_text} is in:\n{logs}");
    }
}

#[tokio::test]
async fn a_client_with_wrong_tls_settings_is_logged_with_the_cause_and_the_cure() {
    let t = Fixture::new().await;
    let (port, pki) = (t.gateway.port, &t.gateway.pki);
    let plaintext = Endpoint::from_shared(format!("http://127.0.0.1:{port}")).unwrap();
    let cases = [
        (tls_endpoint(port, pki, None), "sent no certificate; give it one from a CA in"),
        (plaintext, "speaks plaintext, not TLS; turn on TLS there"),
    ];

    for (endpoint, words) in cases {
        Client::new(endpoint).serving("liveness").await.unwrap_err();

        assert_eq!(t.gateway.wait_for_log(words).await["level"], "WARN");
    }
}
