//! Which servers a TLS client trusts: the gateway towards a broker, and the command line towards
//! the gateway.

use std::{fmt, sync::Arc};

use rustls::{
    CertificateError, DigitallySignedStruct, Error, RootCertStore, SignatureScheme,
    client::{
        WebPkiServerVerifier,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        verify_server_name,
    },
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};
use x509_parser::parse_x509_certificate;

use super::ConfigError;

pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    Arc::new(rustls::crypto::aws_lc_rs::default_provider())
}

/// Trusts what its certificates issued, and each of those certificates itself. The second is for
/// `openssl req -x509`, which marks a server's own certificate as a CA; the library refuses that.
#[derive(Debug)]
pub struct ServerTrust {
    issued: Arc<WebPkiServerVerifier>,
    pinned: Vec<CertificateDer<'static>>,
}

impl ServerTrust {
    /// `source` names where the certificates came from.
    pub fn of(
        source: impl fmt::Display,
        certificates: Vec<CertificateDer<'static>>,
    ) -> Result<Arc<Self>, ConfigError> {
        let mut roots = RootCertStore::empty();
        for (at, certificate) in certificates.iter().enumerate() {
            roots.add(certificate.clone()).map_err(|_| {
                ConfigError::at(&source, format_args!("certificate {} is damaged", at + 1))
            })?;
        }
        Self::new(source, roots, certificates)
    }

    pub fn system() -> Result<Arc<Self>, ConfigError> {
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        Self::new("the system's roots", roots, Vec::new())
    }

    fn new(
        source: impl fmt::Display,
        roots: RootCertStore,
        pinned: Vec<CertificateDer<'static>>,
    ) -> Result<Arc<Self>, ConfigError> {
        let issued = WebPkiServerVerifier::builder_with_provider(roots.into(), crypto()).build();
        let issued = issued.map_err(|_| {
            ConfigError::at(source, "found no CA certificate to trust; name a file that has one")
        })?;
        Ok(Arc::new(Self { issued, pinned }))
    }
}

fn check_pinned(der: &CertificateDer<'_>, name: &ServerName<'_>, now: i64) -> Result<(), Error> {
    let (_, certificate) =
        parse_x509_certificate(der).map_err(|_| CertificateError::BadEncoding)?;
    if now < certificate.validity().not_before.timestamp() {
        return Err(CertificateError::NotValidYet.into());
    }
    if now > certificate.validity().not_after.timestamp() {
        return Err(CertificateError::Expired.into());
    }
    // Without a SAN it claims no name, and the pin alone says that this is the right server.
    match certificate.subject_alternative_name() {
        Ok(None) => Ok(()),
        _ => verify_server_name(&ParsedCertificate::try_from(der)?, name),
    }
}

impl ServerCertVerifier for ServerTrust {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if !self.pinned.contains(leaf) {
            return self.issued.verify_server_cert(leaf, intermediates, name, ocsp, now);
        }
        check_pinned(leaf, name, now.as_secs() as i64).map(|()| ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.issued.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.issued.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.issued.supported_verify_schemes()
    }
}
