//! TLS towards a broker, from PEM files or PKCS#12 stores.

use std::{path::Path, sync::Arc};

use p12_keystore::{KeyStore, KeyStoreEntry, Pkcs12ImportPolicy};
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, PrivatePkcs8KeyDer},
    version::{TLS12, TLS13},
};

use super::{
    ConfigError, Secret, ServerTrust, binary_formats, crypto, pem,
    profile::{BrokerTls, TlsVersion},
    read_bytes, tls_errors,
};

struct ClientIdentity {
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
}

/// Where nothing is `used`, it trusts no one, and the system's roots are not read.
pub(super) fn client_config(tls: &BrokerTls, used: bool) -> Result<Arc<ClientConfig>, ConfigError> {
    for (name, store, password) in [
        ("trust_store", &tls.trust_store, &tls.trust_store_password),
        ("key_store", &tls.key_store, &tls.key_store_password),
    ] {
        if password.is_some() && store.is_none() {
            return Err(ConfigError(format!("tls.{name}_password is set without tls.{name}")));
        }
    }
    let versions: &[_] = match tls.min_version {
        TlsVersion::V1_2 => &[&TLS13, &TLS12],
        TlsVersion::V1_3 => &[&TLS13],
    };
    let builder = ClientConfig::builder_with_provider(crypto())
        .with_protocol_versions(versions)
        .map_err(|error| ConfigError::at("tls", error))?;
    let builder = match used {
        true => builder.dangerous().with_custom_certificate_verifier(trust(tls)?),
        false => builder.with_root_certificates(RootCertStore::empty()),
    };
    Ok(Arc::new(match identity(tls)? {
        Some(ClientIdentity { chain, key }) => builder
            .with_client_auth_cert(chain, key)
            .map_err(|error| ConfigError::at("tls", tls_errors::unusable_pair(&error)))?,
        None => builder.with_no_client_auth(),
    }))
}

fn trust(tls: &BrokerTls) -> Result<Arc<ServerTrust>, ConfigError> {
    let mut certificates =
        tls.ca.as_deref().map(pem::certificates).transpose()?.unwrap_or_default();
    if let Some(path) = &tls.trust_store {
        // Only Java marks certificates as trusted, so the stricter policies would find none.
        let store = open_store(path, &tls.trust_store_password, Pkcs12ImportPolicy::Raw)?;
        certificates.extend(store.entries().filter_map(|(_, entry)| match entry {
            KeyStoreEntry::Certificate(certificate) => Some(certificate.as_der().to_vec().into()),
            _ => None,
        }));
    }
    match tls.ca.as_ref().or(tls.trust_store.as_ref()) {
        Some(path) => ServerTrust::of(path.display(), certificates),
        None => ServerTrust::system().map_err(|error| ConfigError::at("tls.ca is not set", error)),
    }
}

fn identity(tls: &BrokerTls) -> Result<Option<ClientIdentity>, ConfigError> {
    match (&tls.cert, &tls.key, &tls.key_store) {
        (None, None, None) => Ok(None),
        (Some(cert), Some(key), None) => Ok(Some(ClientIdentity {
            chain: pem::certificates(cert)?,
            key: pem::private_key(key)?,
        })),
        (None, None, Some(path)) => {
            let store = open_store(path, &tls.key_store_password, Pkcs12ImportPolicy::Strict)?;
            let (_, entry) = store.private_key_chain().ok_or_else(|| {
                ConfigError::at(path.display(), "holds no private key with its certificate")
            })?;
            Ok(Some(ClientIdentity {
                chain: entry.certs().iter().map(|cert| cert.as_der().to_vec().into()).collect(),
                key: PrivatePkcs8KeyDer::from(entry.key().as_der().to_vec()).into(),
            }))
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
    let bytes = read_bytes(path)?;
    binary_formats::refuse_jks(path, &bytes)?;
    KeyStore::from_pkcs12(&bytes, password.as_ref().map_or("", Secret::expose), policy).map_err(
        |_| {
            ConfigError::at(
                path.display(),
                "is not PKCS#12, or its password is wrong. PEM belongs in tls.ca, tls.cert and \
                 tls.key",
            )
        },
    )
}
