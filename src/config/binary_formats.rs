//! Names the binary forms of certificates and keys, and the commands that convert them.

use std::path::Path;

use x509_parser::{parse_x509_certificate, parse_x509_crl};

use super::ConfigError;

const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
/// An ASN.1 integer 3, the version with which every PKCS#12 store starts.
const PKCS12_VERSION: [u8; 3] = [0x02, 0x01, 0x03];
/// The start of PKCS#7's object identifiers.
const PKCS7_TYPE: [u8; 10] = [0x06, 0x09, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 0x01, 0x07];

pub(super) fn refuse_jks(path: &Path, bytes: &[u8]) -> Result<(), ConfigError> {
    if !bytes.starts_with(&JKS_MAGIC) {
        return Ok(());
    }
    Err(ConfigError(format!(
        "{path:?} is a JKS store. Convert it to PKCS#12 with: keytool -importkeystore \
         -srckeystore {path:?} -srcstoretype JKS -destkeystore {:?} -deststoretype PKCS12",
        path.with_extension("p12")
    )))
}

pub(super) fn refuse_as_pem(path: &Path, bytes: &[u8]) -> Result<(), ConfigError> {
    refuse_jks(path, bytes)?;
    // Each of these is an ASN.1 sequence: a tag, a length of one or more bytes, and the content.
    let content = match bytes {
        [0x30, length @ 0x80..=0x84, rest @ ..] => rest.get(usize::from(length & 7)..),
        [0x30, _, rest @ ..] if rest.starts_with(&[0x02, 0x01]) => Some(rest),
        _ => None,
    };
    let (format, command) = match content {
        None => return Ok(()),
        Some(content) if content.starts_with(&PKCS12_VERSION) => {
            ("a PKCS#12 store", "pkcs12 -nodes")
        }
        Some(content) if content.starts_with(&PKCS7_TYPE) => {
            ("a PKCS#7 bundle in DER", "pkcs7 -inform der -print_certs")
        }
        _ if parse_x509_certificate(bytes).is_ok() => ("a certificate in DER", "x509 -inform der"),
        _ if parse_x509_crl(bytes).is_ok() => ("a revocation list in DER", "crl -inform der"),
        _ => ("DER, probably a private key", "pkey -inform der"),
    };
    Err(ConfigError(format!(
        "{path:?} is {format}, and PEM is needed. Convert it with: openssl {command} -in {path:?} \
         -out new.pem"
    )))
}
