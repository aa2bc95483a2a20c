//! Which client certificates are good: their chain, their revocation, and the names that each CA
//! may vouch for.

use std::{cell::Cell, fmt, sync::Arc};

use rustls::{
    CertificateError, DigitallySignedStruct, DistinguishedName, Error, OtherError, SignatureScheme,
    client::danger::HandshakeSignatureValid,
    crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature},
    pki_types::{CertificateDer, TrustAnchor, UnixTime},
    server::danger::{ClientCertVerified, ClientCertVerifier},
};
use webpki::{EndEntityCert, KeyUsage, VerifiedPath};
use x509_parser::{certificate::X509Certificate, parse_x509_certificate};

use super::{
    Identity,
    identity::{self, trust_domain},
    revocation::Revocations,
};
use crate::{
    config::{
        ConfigError, crypto,
        pem::{self, PemFile},
        schema,
        tls_errors::PlainRefusal,
    },
    model::{Patterns, Quoted},
};

pub struct ClientTrust {
    /// The certificates in `client_ca`, and in the same order their form for the library.
    pub authorities: Vec<CertificateDer<'static>>,
    anchors: Vec<TrustAnchor<'static>>,
    hints: Vec<DistinguishedName>,
    limits: Vec<Limit>,
    pub revocations: Revocations,
    algorithms: WebPkiSupportedAlgorithms,
}

/// One CA of `server.tls.ca_limits`.
struct Limit {
    public_key: Vec<u8>,
    identities: Patterns,
}

/// What a good certificate shows.
pub struct Vouched {
    pub identity: Identity,
    /// When the first certificate of its chain expires, in seconds since 1970.
    pub not_after: i64,
}

fn parse<'a>(der: &'a [u8]) -> Result<X509Certificate<'a>, CertificateError> {
    parse_x509_certificate(der).map(|(_, parsed)| parsed).map_err(|_| CertificateError::BadEncoding)
}

fn refusal(words: String) -> CertificateError {
    CertificateError::Other(OtherError(Arc::new(PlainRefusal(words))))
}

impl ClientTrust {
    pub fn load(files: &schema::ServerTls) -> Result<Self, ConfigError> {
        // OpenSSL's convention is to keep the lists in the same file as the CAs.
        let PemFile { certificates: authorities, revocation_lists: mut lists, .. } =
            PemFile::with_certificates(&files.client_ca)?;
        lists.extend(
            files.crl.as_deref().map(pem::revocation_lists).transpose()?.into_iter().flatten(),
        );
        let lists_file = files.crl.as_ref().unwrap_or(&files.client_ca).display();
        let revocations =
            Revocations::new(lists).map_err(|cause| ConfigError::at(&lists_file, cause))?;

        let (mut anchors, mut hints) = (Vec::new(), Vec::new());
        for (der, number) in authorities.iter().zip(1..) {
            let (Ok(anchor), Ok(parsed)) = (webpki::anchor_from_trusted_cert(der), parse(der))
            else {
                let cause = format!("certificate {number} is damaged");
                return Err(ConfigError::at(files.client_ca.display(), cause));
            };
            revocations
                .check_signatures(&parsed)
                .map_err(|cause| ConfigError::at(&lists_file, cause))?;
            anchors.push(anchor.to_owned());
            hints.push(parsed.subject().as_raw().to_vec().into());
        }

        let mut limits = Vec::new();
        for (at, limit) in files.ca_limits.iter().enumerate() {
            let wrong = |cause: &dyn fmt::Display| {
                ConfigError::at(format_args!("server.tls.ca_limits[{at}]"), cause)
            };
            let identities =
                Patterns::new(&*limit.identities).map_err(|failure| wrong(&failure))?;
            for der in PemFile::with_certificates(&limit.ca)?.certificates {
                let ca = parse(&der).map_err(|_| wrong(&"a certificate in ca is damaged"))?;
                let public_key = ca.public_key().raw.into();
                limits.push(Limit { public_key, identities: identities.clone() });
            }
        }
        let algorithms = crypto().signature_verification_algorithms;
        Ok(Self { authorities, anchors, hints, limits, revocations, algorithms })
    }

    pub fn vouch(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<Vouched, CertificateError> {
        // The library offers each sound path in turn, until one is accepted.
        let verdict = Cell::new(None);
        let judge = |path: &VerifiedPath<'_>| {
            let vouched = self.judge(path);
            let outcome = vouched.as_ref().map(drop).map_err(|_| webpki::Error::UnknownIssuer);
            verdict.set(Some(vouched));
            outcome
        };
        let leaf = EndEntityCert::try_from(leaf).map_err(from_library)?;
        let searched = leaf.verify_for_usage(
            self.algorithms.all,
            &self.anchors,
            intermediates,
            now,
            KeyUsage::client_auth(),
            None,
            Some(&judge),
        );
        verdict.take().unwrap_or_else(|| {
            Err(searched.err().map_or(CertificateError::UnknownIssuer, from_library))
        })
    }

    fn judge(&self, path: &VerifiedPath<'_>) -> Result<Vouched, CertificateError> {
        let intermediates = path.intermediate_certificates().map(|certificate| certificate.der());
        let sent: Vec<_> = [path.end_entity().der()].into_iter().chain(intermediates).collect();
        let mut chain = sent.iter().map(|der| parse(der)).collect::<Result<Vec<_>, _>>()?;
        let ends = chain.iter().map(|certificate| certificate.validity().not_after.timestamp());
        let not_after = ends.min().unwrap_or_default();

        // An intermediate in client_ca ends the library's path, but its own issuer still counts.
        let mut next = self.anchors.iter().position(|anchor| anchor == path.anchor());
        let mut visited = Vec::new();
        while let Some(at) = next.filter(|at| !visited.contains(at)) {
            visited.push(at);
            let authority = parse(&self.authorities[at])?;
            next = self.issuer_of(&authority);
            chain.push(authority);
        }

        for [certificate, issuer] in chain.array_windows() {
            let revoked = self.revocations.has_revoked(issuer, certificate);
            if revoked.map_err(|cause| refusal(format!("cannot be checked: {cause}")))? {
                return Err(CertificateError::Revoked);
            }
        }
        let mut names = identity::names_of(&chain[0]).map_err(|cause| refusal(cause.into()))?;
        for authority in &chain[1..] {
            self.keep_vouched_names(authority, &mut names)?;
        }
        let identity = Identity::new(names).ok_or_else(|| {
            refusal("has no URI SAN, DNS SAN or common name; issue it again with a SAN".into())
        })?;
        Ok(Vouched { identity, not_after })
    }

    fn issuer_of(&self, authority: &X509Certificate<'_>) -> Option<usize> {
        let is_root = authority.subject() == authority.issuer();
        let signed_it = |der: &CertificateDer<'_>| {
            parse(der).is_ok_and(|issuer| {
                issuer.subject() == authority.issuer()
                    && authority.verify_signature(Some(issuer.public_key())).is_ok()
            })
        };
        if is_root { None } else { self.authorities.iter().position(signed_it) }
    }

    /// Fails if the CA may not vouch for the first name, which is the client's owner.
    fn keep_vouched_names(
        &self,
        authority: &X509Certificate<'_>,
        names: &mut Vec<String>,
    ) -> Result<(), CertificateError> {
        let key = authority.public_key().raw;
        let limits: Vec<_> = self.limits.iter().filter(|limit| limit.public_key == key).collect();
        let domains = identity::trust_domains_of(authority);
        let vouches = |name: &String| match limits.is_empty() {
            false => limits.iter().any(|limit| limit.identities.matches(name)),
            true => {
                domains.is_empty() || trust_domain(name).is_some_and(|own| domains.contains(&own))
            }
        };
        if let Some(owner) = names.first().filter(|owner| !vouches(owner)) {
            return Err(refusal(format!(
                "names {}, which the CA {:?} may not vouch for; have the CA of its own trust \
                 domain issue it, or list it in server.tls.ca_limits",
                Quoted(owner),
                authority.subject().to_string(),
            )));
        }
        names.retain(vouches);
        Ok(())
    }
}

/// rustls keeps its own such mapping private. The variant decides which alert the client gets.
fn from_library(error: webpki::Error) -> CertificateError {
    use webpki::Error::*;
    match error {
        CertExpired { .. } | InvalidCertValidity => CertificateError::Expired,
        CertNotValidYet { .. } => CertificateError::NotValidYet,
        UnknownIssuer | InvalidSignatureForPublicKey => CertificateError::UnknownIssuer,
        RequiredEkuNotFoundContext(_) => CertificateError::InvalidPurpose,
        UnsupportedSignatureAlgorithmContext(context) => {
            CertificateError::UnsupportedSignatureAlgorithmContext {
                signature_algorithm_id: context.signature_algorithm_id,
                supported_algorithms: context.supported_algorithms,
            }
        }
        UnsupportedSignatureAlgorithmForPublicKeyContext(_) => CertificateError::UnknownIssuer,
        other => CertificateError::Other(OtherError(Arc::new(other))),
    }
}

impl fmt::Debug for ClientTrust {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientTrust").finish_non_exhaustive()
    }
}

impl ClientCertVerifier for ClientTrust {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &self.hints
    }

    fn verify_client_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        now: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.vouch(leaf, intermediates, now)?;
        Ok(ClientCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
