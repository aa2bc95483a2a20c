//! Why a TLS handshake failed, in plain words and with the cure.

use std::{error::Error as StdError, io};

use rustls::{AlertDescription as Alert, CertificateError as Certificate, Error};

/// The other end of a handshake, and the settings that bear on it.
pub struct TlsPeer {
    /// Such as "the broker".
    pub name: &'static str,
    /// The setting that holds the CAs of its certificate.
    pub ca_setting: &'static str,
    /// The setting that holds the name its certificate must have.
    pub name_setting: &'static str,
    /// What to call our own certificate, and the CAs that the peer checks it against.
    pub own_certificate: &'static str,
    pub its_cas: &'static str,
    /// What to do if it does not speak TLS.
    pub plaintext_cure: &'static str,
}

/// A refusal of the gateway's own, which is in plain words already.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct PlainRefusal(pub String);

/// The TLS error among an error's causes. An `io::Error` does not list what it wraps as a cause.
pub fn tls_cause<'a>(error: &'a (dyn StdError + 'static)) -> Option<&'a Error> {
    let wrapped = error.downcast_ref::<io::Error>().and_then(io::Error::get_ref);
    let inner = wrapped.map(|inner| inner as &dyn StdError).or_else(|| error.source());
    error.downcast_ref().or_else(|| tls_cause(inner?))
}

/// Why a certificate and a key cannot be loaded as a pair.
pub fn unusable_pair(error: &Error) -> &'static str {
    match error {
        Error::InconsistentKeys(_) => {
            "the key is not that of the first certificate; put its own certificate first"
        }
        Error::InvalidCertificate(_) => {
            "the certificate is damaged, or is not X.509 version 3; issue it again with a SAN"
        }
        _ => "the key is damaged, or is not RSA of at least 2048 bits, ECDSA or Ed25519",
    }
}

impl TlsPeer {
    pub fn explain(&self, error: &Error) -> String {
        let name = self.name;
        match error {
            Error::InvalidCertificate(fault) => {
                format!("{name}'s certificate {}", self.certificate_fault(fault))
            }
            Error::AlertReceived(alert) => self.alert(*alert),
            Error::NoCertificatesPresented => {
                format!("{name} sent no certificate; give it one from a CA in {}", self.ca_setting)
            }
            Error::InvalidMessage(_) => {
                format!("{name} speaks plaintext, not TLS; {}", self.plaintext_cure)
            }
            Error::NoApplicationProtocol => {
                format!("{name} does not offer HTTP/2, which gRPC needs; turn on ALPN with h2")
            }
            Error::PeerIncompatible(_) => format!("{name} {NOTHING_IN_COMMON}"),
            _ => format!("{name} broke the TLS protocol; look for a proxy that alters its traffic"),
        }
    }

    fn certificate_fault(&self, fault: &Certificate) -> String {
        let Self { ca_setting, name_setting, .. } = self;
        let cause = match fault {
            // A CA made again under the same name fails on the signature.
            Certificate::UnknownIssuer | Certificate::BadSignature => {
                return format!(
                    "is from an unknown CA; add the one that issued it to {ca_setting}, and have \
                     any intermediates sent with it"
                );
            }
            Certificate::NotValidForName | Certificate::NotValidForNameContext { .. } => {
                return format!(
                    "is for another name; connect by a name in its SANs, or give that name with \
                     {name_setting}"
                );
            }
            Certificate::Expired | Certificate::ExpiredContext { .. } => "has expired; renew it",
            Certificate::NotValidYet | Certificate::NotValidYetContext { .. } => {
                "is not valid yet; check both clocks"
            }
            Certificate::Revoked => "is revoked; issue a new one",
            Certificate::InvalidPurpose | Certificate::InvalidPurposeContext { .. } => {
                "is for another purpose; its extended key usage needs clientAuth on a client, and \
                 serverAuth on a server"
            }
            Certificate::UnsupportedSignatureAlgorithmContext { .. }
            | Certificate::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
                "has an old or unknown kind of signature; issue it again with SHA-256"
            }
            Certificate::Other(other) => {
                if let Some(refusal) = other.0.downcast_ref::<PlainRefusal>() {
                    return refusal.to_string();
                }
                match other.0.downcast_ref() {
                    Some(webpki::Error::CaUsedAsEndEntity) => {
                        return format!(
                            "is a CA's own, as `openssl req -x509` makes; issue one with CA:FALSE \
                             from a CA in {ca_setting}. A server's can also be put there itself"
                        );
                    }
                    Some(webpki::Error::UnsupportedCertVersion) => {
                        "is X.509 version 1, which has no names; issue it again with a SAN"
                    }
                    Some(webpki::Error::NameConstraintViolation) => {
                        "has a name that its CA's name constraints forbid; issue it another"
                    }
                    _ => MALFORMED,
                }
            }
            _ => MALFORMED,
        };
        cause.into()
    }

    fn alert(&self, alert: Alert) -> String {
        let Self { name, own_certificate, its_cas, .. } = self;
        let cause = match alert {
            Alert::UnknownCA | Alert::DecryptError => {
                &format!("it is not from {its_cas}, or lacks an intermediate")
            }
            Alert::CertificateExpired => "it has expired, or is not valid yet; renew it",
            Alert::CertificateRevoked => "it is revoked; issue a new one",
            Alert::UnsupportedCertificate => {
                "it is for another purpose; check its extended key usage"
            }
            Alert::CertificateRequired => "none was sent; set one",
            Alert::BadCertificate | Alert::CertificateUnknown | Alert::AccessDenied => {
                &format!("{name}'s log says why; check its CA and its names")
            }
            Alert::NoApplicationProtocol => {
                return format!("{name} speaks TLS but not gRPC; check the port");
            }
            Alert::ProtocolVersion | Alert::InsufficientSecurity => {
                return format!("{name} {NOTHING_IN_COMMON}");
            }
            _ => {
                return format!(
                    "{name} ended the TLS handshake, and its log says why; check \
     {own_certificate} and the TLS version"
                );
            }
        };
        format!("{own_certificate} was refused: {cause}")
    }
}

const MALFORMED: &str = "is malformed, or its chain is; check it with `openssl verify`";
const NOTHING_IN_COMMON: &str =
    "has no TLS version or cipher in common with us; turn on TLS 1.3 there";
