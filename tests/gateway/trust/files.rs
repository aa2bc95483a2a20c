//! What a PEM file may look like, and what is said of a file that is not one.

use super::{Authority, accepting, admits, assert_refused, openssl, with_lists};
use crate::support::*;

/// What `cat a b` gives, for files from various editors.
fn joinings(a: &str, b: &str) -> [(&'static str, String); 4] {
    [
        ("a byte order mark", format!("{a}\u{feff}{b}")),
        ("no last newline", format!("{}{b}", a.trim_end())),
        ("both, from Windows", format!("{}\u{feff}{b}", a.trim_end()).replace('\n', "\r\n")),
        ("text between", format!("{a}Issuer: CN=b\n{b}")),
    ]
}

#[tokio::test]
async fn every_list_counts_in_files_that_were_joined() {
    let (vhost, a, b) = (Vhost::new().await, Authority::named("a"), Authority::named("b"));
    let (of_a, of_b, good) = (a.client(), b.client(), b.client());

    for (how, lists) in joinings(&a.crl(&[of_a.serial]), &b.crl(&[of_b.serial])) {
        let gateway = with_lists(accepting(&vhost, &[&a, &b]), &lists).start().await;

        assert!(!admits(&gateway, &of_a).await, "the first list is lost with {how}");
        assert!(!admits(&gateway, &of_b).await, "the second list is lost with {how}");
        assert!(admits(&gateway, &good).await, "{how}");
    }
}

#[tokio::test]
async fn every_authority_counts_in_files_that_were_joined() {
    let (vhost, a, b) = (Vhost::new().await, Authority::named("a"), Authority::named("b"));

    for (how, bundle) in joinings(&a.pem(), &b.pem()) {
        let gateway = Gateway::on(&vhost.url()).file("ca.pem", bundle).start().await;

        assert!(admits(&gateway, &a.client()).await, "the first CA is lost with {how}");
        assert!(admits(&gateway, &b.client()).await, "the second CA is lost with {how}");
    }
}

#[tokio::test]
async fn a_list_in_the_file_of_the_authorities_counts() {
    let (vhost, ca) = (Vhost::new().await, Authority::named("ca"));
    let revoked = ca.client();
    let bundle = [ca.pem(), ca.crl(&[revoked.serial])].concat();

    let gateway = Gateway::on(&vhost.url()).file("ca.pem", bundle).start().await;

    assert_refused(&gateway, &revoked, "is revoked").await;
    assert!(admits(&gateway, &ca.client()).await);
}

#[tokio::test]
async fn a_file_with_one_damaged_section_is_refused_whole() {
    let (vhost, ca) = (Vhost::new().await, Authority::named("ca"));
    let list = ca.crl(&[]);
    let (_, headless) = list.split_once('\n').unwrap();

    for (second, cause) in [(&list[..list.len() / 2], "section 2"), (headless, "BEGIN line")] {
        let said =
            with_lists(accepting(&vhost, &[&ca]), &format!("{list}{second}")).refusal().await;

        assert!(said.contains("crl.pem") && said.contains(cause), "{said}");
    }
}

#[tokio::test]
async fn a_binary_file_is_refused_with_its_format_and_the_command_that_converts_it() {
    let vhost = Vhost::new().await;
    let store = "pkcs12 -export -in server.pem -inkey server.key -passout pass:secret";
    let bundle = "crl2pkcs7 -nocrl -certfile ca.pem -outform der";
    let cases = [
        ("client_ca", "x509 -in ca.pem -outform der", "DER", "openssl x509 -inform der"),
        ("cert", "x509 -in server.pem -outform der", "DER", "openssl x509 -inform der"),
        ("key", "pkey -in server.key -outform der", "DER", "openssl pkey -inform der"),
        ("crl", "crl -in crl.pem -outform der", "DER", "openssl crl -inform der"),
        ("cert", store, "PKCS#12", "openssl pkcs12"),
        ("key", store, "PKCS#12", "openssl pkcs12"),
        ("client_ca", bundle, "PKCS#7", "openssl pkcs7 -inform der"),
    ];

    for (setting, making, format, cure) in cases {
        let launch = Gateway::on(&vhost.url());
        launch.write("crl.pem", launch.pki.crl(&[]));
        openssl(&launch, &format!("{making} -out binary")).await;

        let said = launch.settings(&format!("server.tls.{setting} = 'binary'")).refusal().await;

        assert!(
            ["binary", format, cure].iter().all(|word| said.contains(word)),
            "{making}: {said}"
        );
    }
}
