//! The server's side of mutual TLS.

use std::{
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustls::{
    CertificateError, RootCertStore, ServerConfig,
    pki_types::{CertificateDer, UnixTime},
    server::{NoServerSessionStorage, WebPkiClientVerifier, danger::ClientCertVerifier},
};
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use x509_parser::parse_x509_certificate;

use super::Identity;
use crate::{
    config::{ConfigError, crypto, pem, schema},
    telemetry::METRICS,
};

/// One set of certificate, key, CA and CRL. A reload replaces it whole.
pub struct ServerTls {
    acceptor: TlsAcceptor,
    /// Every CA trusted since the start: open connections outlive a change of CA.
    past_and_present_cas: Vec<CertificateDer<'static>>,
    revocations: Arc<dyn ClientCertVerifier>,
}

/// The other end of a connection.
pub struct Peer {
    pub identity: Identity,
    chain: Vec<CertificateDer<'static>>,
}

impl ServerTls {
    pub fn load(files: &schema::ServerTls, previous: Option<&Self>) -> Result<Self, ConfigError> {
        let (chain, key) = (pem::certificates(&files.cert)?, pem::private_key(&files.key)?);
        let cas = pem::certificates(&files.client_ca)?;
        let crls = files.crl.as_deref().map(pem::revocation_lists).transpose()?.unwrap_or_default();
        let verifier = |cas: &[CertificateDer<'static>]| {
            let mut roots = RootCertStore::empty();
            for ca in cas {
                roots
                    .add(ca.clone())
                    .map_err(|error| ConfigError::at(files.client_ca.display(), error))?;
            }
            // A CA that has published no list has revoked nothing.
            let builder = WebPkiClientVerifier::builder_with_provider(roots.into(), crypto())
                .with_crls(crls.clone())
                .allow_unknown_revocation_status();
            builder.build().map_err(|error| ConfigError::at("server.tls.crl", error))
        };

        let expiries = [("server", expiry(&chain)), ("client_ca", expiry(&cas))];
        let builder =
            ServerConfig::builder_with_provider(crypto()).with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| ConfigError::at("server.tls", error))?;
        let (cert, key_file) = (files.cert.display(), files.key.display());
        let mismatch =
            format!("the certificate {cert} and the key {key_file} cannot be used together");
        let config =
            builder.with_client_cert_verifier(verifier(&cas)?).with_single_cert(chain, key);
        let mut config = config.map_err(|error| ConfigError::at(mismatch, error))?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        // A resumed session skips the certificate checks, and would let an expired one back in.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;

        let earlier = previous.iter().flat_map(|previous| &previous.past_and_present_cas);
        let past_and_present_cas: Vec<_> =
            cas.iter().chain(earlier.filter(|ca| !cas.contains(ca))).cloned().collect();
        let revocations = verifier(&past_and_present_cas)?;
        for (certificate, seconds) in expiries {
            METRICS.certificate_expiry(certificate).set(seconds);
        }
        Ok(Self { acceptor: Arc::new(config).into(), past_and_present_cas, revocations })
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<(TlsStream<TcpStream>, Peer)> {
        let stream = self.acceptor.accept(socket).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let identity =
            chain.first().and_then(|leaf| Identity::of(&parse_x509_certificate(leaf).ok()?.1));
        let identity = identity.ok_or_else(|| {
            io::Error::other("the certificate has no URI SAN, DNS SAN or common name")
        })?;
        Ok((stream, Peer { identity, chain }))
    }

    pub fn has_revoked(&self, peer: &Peer) -> bool {
        let verdict =
            self.revocations.verify_client_cert(&peer.chain[0], &peer.chain[1..], UnixTime::now());
        matches!(verdict, Err(rustls::Error::InvalidCertificate(CertificateError::Revoked)))
    }
}

impl Peer {
    /// How long its certificate is still valid.
    pub fn valid_for(&self) -> Duration {
        let last_second = u64::try_from(expiry(&self.chain[..1])).unwrap_or(0);
        let end = SystemTime::UNIX_EPOCH + Duration::from_secs(last_second + 1);
        end.duration_since(SystemTime::now()).unwrap_or_default()
    }
}

/// When the first of the certificates expires, in seconds since 1970.
fn expiry(certificates: &[CertificateDer<'_>]) -> i64 {
    let parsed = certificates.iter().filter_map(|der| parse_x509_certificate(der).ok());
    parsed.map(|(_, certificate)| certificate.validity().not_after.timestamp()).min().unwrap_or(0)
}
