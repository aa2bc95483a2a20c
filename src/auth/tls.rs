//! The server's side of mutual TLS.

use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, SystemTime},
};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, UnixTime},
    server::NoServerSessionStorage,
};
use tokio::{net::TcpStream, sync::watch};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use x509_parser::{certificate::X509Certificate, parse_x509_certificate};

use super::{
    Identity,
    identity::trust_domains_of,
    trust::{ClientTrust, Vouched},
};
use crate::{
    config::{
        ConfigError, crypto, pem, schema,
        tls_errors::{self, TlsPeer},
    },
    telemetry::METRICS,
};

pub const CLIENT: TlsPeer = TlsPeer {
    name: "the client",
    ca_setting: "server.tls.client_ca",
    name_setting: "the client's own settings",
    own_certificate: "the gateway's certificate",
    its_cas: "a CA that the client trusts",
    plaintext_cure: "turn on TLS there, or use server.admin_listen for health and metrics",
};

const STALE_LIST_REMINDER: Duration = Duration::from_hours(1);

/// One set of certificate, key, CAs and revocation lists. A reload replaces it whole.
pub struct ServerTls {
    acceptor: TlsAcceptor,
    chain: Vec<CertificateDer<'static>>,
    trust: Arc<ClientTrust>,
}

/// The other end of a connection.
pub struct Peer {
    pub identity: Identity,
    /// The first moment at which its certificate is no longer valid.
    pub expires_at: SystemTime,
    chain: Vec<CertificateDer<'static>>,
    accepted_at: UnixTime,
}

impl ServerTls {
    pub fn load(files: &schema::ServerTls) -> Result<Self, ConfigError> {
        let (chain, key) = (pem::certificates(&files.cert)?, pem::private_key(&files.key)?);
        let trust = Arc::new(ClientTrust::load(files)?);
        let mut config = ServerConfig::builder_with_provider(crypto())
            .with_safe_default_protocol_versions()
            .map_err(|error| ConfigError::at("server.tls", error))?
            .with_client_cert_verifier(trust.clone())
            .with_single_cert(chain.clone(), key)
            .map_err(|error| {
                let (cert, key) = (files.cert.display(), files.key.display());
                ConfigError::at(
                    format_args!(
                        "the certificate {cert} and the key {key} cannot be used together"
                    ),
                    tls_errors::unusable_pair(&error),
                )
            })?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        // A resumed session skips the certificate checks, and would let an expired one back in.
        config.session_storage = Arc::new(NoServerSessionStorage {});
        config.send_tls13_tickets = 0;
        Ok(Self { acceptor: Arc::new(config).into(), chain, trust })
    }

    pub async fn accept(&self, socket: TcpStream) -> io::Result<(TlsStream<TcpStream>, Peer)> {
        let stream = self.acceptor.accept(socket).await?;
        let chain = stream.get_ref().1.peer_certificates().unwrap_or_default().to_vec();
        let accepted_at = UnixTime::now();
        let Vouched { identity, not_after } =
            self.vouch(&chain, accepted_at).map_err(io::Error::other)?;
        Ok((stream, Peer { identity, expires_at: moment(not_after + 1), chain, accepted_at }))
    }

    /// Why a peer that earlier files accepted must not stay connected under these, if so.
    pub fn distrusts(&self, peer: &Peer) -> Option<String> {
        match self.vouch(&peer.chain, peer.accepted_at) {
            Ok(vouched) if vouched.identity == peer.identity => None,
            Ok(_) => Some("its CA now vouches for other names; it can connect again".into()),
            Err(error) => Some(CLIENT.explain(&error)),
        }
    }

    fn vouch(&self, chain: &[CertificateDer<'_>], now: UnixTime) -> Result<Vouched, rustls::Error> {
        let (leaf, intermediates) =
            chain.split_first().ok_or(rustls::Error::NoCertificatesPresented)?;
        Ok(self.trust.vouch(leaf, intermediates, now)?)
    }

    /// Keeps the metrics about the files in force, and warns while a revocation list is overdue.
    pub async fn report(mut files: watch::Receiver<Arc<Self>>) {
        loop {
            let next_look = files.borrow_and_update().report_now();
            if let Ok(Err(_)) = tokio::time::timeout(next_look, files.changed()).await {
                return;
            }
        }
    }

    /// Returns how soon there may be more to say.
    fn report_now(&self) -> Duration {
        let not_after =
            |certificate: &X509Certificate<'_>| certificate.validity().not_after.timestamp();
        // An old CA stays in the file while its successor takes over, and its end is no news.
        let mut authorities: Vec<_> = parsed(&self.trust.authorities).collect();
        authorities.sort_by_key(not_after);
        let successors: BTreeMap<_, _> = authorities
            .into_iter()
            .map(|ca| (trust_domains_of(&ca).pop().unwrap_or_else(|| ca.subject().to_string()), ca))
            .collect();
        for (label, first_to_expire) in [
            ("server", parsed(&self.chain).min_by_key(not_after)),
            ("client_ca", successors.into_values().min_by_key(not_after)),
        ] {
            if let Some(certificate) = first_to_expire {
                let not_before = certificate.validity().not_before.timestamp();
                METRICS.set_certificate_validity(label, not_before, not_after(&certificate));
            }
        }

        for issuer in self.trust.revocations.unmatched() {
            tracing::warn!(
                issuer,
                "no CA of that name in client_ca signed this revocation list, so it revokes \
                 nothing of theirs; remove it, or fetch it again"
            );
        }
        let next_update = self.trust.revocations.next_update();
        METRICS.set_crl_next_update(next_update.as_ref().map(|update| update.at));
        let Some(update) = next_update else { return Duration::MAX };
        moment(update.at).duration_since(SystemTime::now()).unwrap_or_else(|_| {
            tracing::warn!(
                issuer = update.issuer,
                next_update = %humantime::format_rfc3339_seconds(moment(update.at)),
                "a revocation list (CRL) is past its nextUpdate. It still revokes, but later \
                 revocations are unknown; fetch a new one"
            );
            STALE_LIST_REMINDER
        })
    }
}

fn parsed<'a>(certificates: &'a [CertificateDer<'_>]) -> impl Iterator<Item = X509Certificate<'a>> {
    certificates.iter().filter_map(|der| Some(parse_x509_certificate(der).ok()?.1))
}

fn moment(seconds_since_1970: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds_since_1970.try_into().unwrap_or(0))
}
