//! Certificates, keys and revocation lists in PEM files.

use std::path::Path;

use rustls::pki_types::{CertificateDer, CertificateRevocationListDer, PrivateKeyDer};
use rustls_pemfile::Item;

use super::{ConfigError, read_bytes, read_text};

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    sections(path, "certificate (BEGIN CERTIFICATE)", |item| match item {
        Item::X509Certificate(certificate) => Some(certificate),
        _ => None,
    })
}

pub fn revocation_lists(
    path: &Path,
) -> Result<Vec<CertificateRevocationListDer<'static>>, ConfigError> {
    sections(path, "revocation list (BEGIN X509 CRL)", |item| match item {
        Item::Crl(list) => Some(list),
        _ => None,
    })
}

pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, ConfigError> {
    let mut keys =
        sections(path, "unencrypted private key (PKCS#1, PKCS#8 or SEC1)", |item| match item {
            Item::Pkcs1Key(key) => Some(key.into()),
            Item::Pkcs8Key(key) => Some(key.into()),
            Item::Sec1Key(key) => Some(key.into()),
            _ => None,
        })?;
    Ok(keys.swap_remove(0))
}

/// The sections that `pick` takes: at least one.
fn sections<T>(
    path: &Path,
    wanted: &str,
    pick: impl Fn(Item) -> Option<T>,
) -> Result<Vec<T>, ConfigError> {
    refuse_jks(path)?;
    let text = read_text(path)
        .map_err(|error| ConfigError(format!("{error}; expected a PEM {wanted}")))?;
    // The library's messages quote lines, which may be part of a key.
    let items = rustls_pemfile::read_all(&mut text.as_bytes())
        .collect::<Result<Vec<_>, _>>()
        .map_err(|_| {
            ConfigError::at(
                path.display(),
                "is not valid PEM: a section is cut short, encrypted, or not base64",
            )
        })?;
    let picked: Vec<_> = items.into_iter().filter_map(pick).collect();
    if picked.is_empty() {
        return Err(ConfigError::at(path.display(), format_args!("holds no PEM {wanted}")));
    }
    Ok(picked)
}

pub(super) fn refuse_jks(path: &Path) -> Result<(), ConfigError> {
    const JKS_MAGIC: [u8; 4] = [0xfe, 0xed, 0xfe, 0xed];
    if !read_bytes(path)?.starts_with(&JKS_MAGIC) {
        return Ok(());
    }
    Err(ConfigError(format!(
        "{path:?} is a JKS store. Convert it to PKCS#12 with: keytool -importkeystore \
         -srckeystore {path:?} \
         -srcstoretype JKS -destkeystore {:?} -deststoretype PKCS12",
        path.with_extension("p12")
    )))
}
