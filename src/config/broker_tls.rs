//! TLS towards a broker, from PEM files or PKCS#12 stores.

use std::{path::Path, sync::Arc};

use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer},
    version::{TLS12, TLS13},
};

use super::{
    ConfigError, Secret, crypto, pem,
    profile::{BrokerTls, TlsVersion},
    read_bytes,
};

type Identity = (Vec<CertificateDer<'static>>, PrivateKeyDer<'static>);

/// Where nothing is `used`, it trusts no one, and the system's roots are not read.
pub(super) fn client_config(tls: &BrokerTls, used: bool) -> Result<Arc<ClientConfig>, ConfigError> {
    let versions: &[_] = match tls.min_version {
        TlsVersion::V1_2 => &[&TLS13, &TLS12],
        TlsVersion::V1_3 => &[&TLS13],
    };
    let unusable = |error| ConfigError::at("tls", error);
    let builder = ClientConfig::builder_with_provider(crypto())
        .with_protocol_versions(versions)
        .map_err(unusable)?;
    let builder =
        builder.with_root_certificates(if used { roots(tls)? } else { RootCertStore::empty() });
    Ok(Arc::new(match identity(tls)? {
        Some((chain, key)) => builder.with_client_auth_cert(chain, key).map_err(unusable)?,
        None => builder.with_no_client_auth(),
    }))
}

fn roots(tls: &BrokerTls) -> Result<RootCertStore, ConfigError> {
    let mut certificates =
        tls.ca.as_deref().map(pem::certificates).transpose()?.unwrap_or_default();
    if let Some(path) = &tls.trust_store {
        // Only Java marks certificates as trusted, so the stricter policies would find none.
        let store = open_store(path, &tls.trust_store_password, Pkcs12ImportPolicy::Raw)?;
        certificates.extend(store.entries().filter_map(|(_, entry)| match entry {
            KeyStoreEntry::Certificate(certificate) => Some(certificate.as_der().to_vec().into()),
            _ => None,
        }));
    } else if tls.ca.is_none() {
        certificates = rustls_native_certs::load_native_certs().certs;
    }
    let mut roots = RootCertStore::empty();
    match roots.add_parsable_certificates(certificates) {
        (0, _) => Err(ConfigError(
            "found no CA certificate to trust; set tls.ca or tls.trust_store to a file with one"
                .into(),
        )),
        _ => Ok(roots),
    }
}

fn identity(tls: &BrokerTls) -> Result<Option<Identity>, ConfigError> {
    match (&tls.cert, &tls.key, &tls.key_store) {
        (None, None, None) => Ok(None),
        (Some(cert), Some(key), None) => {
            Ok(Some((pem::certificates(cert)?, pem::private_key(key)?)))
        }
        (None, None, Some(path)) => {
            let store = open_store(path, &tls.key_store_password, Pkcs12ImportPolicy::Strict)?;
            let (_, entry) = store.private_key_chain().ok_or_else(|| {
                ConfigError::at(path.display(), "holds no private key with its certificate")
            })?;
            let chain = entry
                .certs()
                .iter()
                .map(|certificate| certificate.as_der().to_vec().into())
                .collect();
            Ok(Some((chain, PrivatePkcs8KeyDer::from(entry.key().as_der().to_vec()).into())))
        }
        _ => Err(ConfigError(
            "a client identity is either tls.cert with tls.key, or tls.key_store".into(),
        )),
    }
}

fn open_store(
    path: &Path,
    password: &Option<Secret>,
    policy: Pkcs12ImportPolicy,
) -> Result<KeyStore, ConfigError> {
    pem::refuse_jks(path)?;
    KeyStore::from_pkcs12(&read_bytes(path)?, password.as_ref().map_or("", Secret::expose), policy)
        .map_err(|error| {
            ConfigError::at(
                path.display(),
                format_args!("is not PKCS#12, or its password is wrong ({error})"),
            )
        })
}
