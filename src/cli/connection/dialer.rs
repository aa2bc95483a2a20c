//! Mutual TLS to one address.

use std::{io, path::Path, sync::Arc};

use rustls::{ClientConfig, RootCertStore, pki_types::ServerName};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{Address, Gateway};
use crate::{
    cli::error::{Exit, Result},
    config::pem,
};

/// HTTP/2's opening line and an empty SETTINGS frame, which every server answers.
const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";

#[derive(Clone)]
pub struct Dialer {
    address: Address,
    server_name: ServerName<'static>,
    connector: TlsConnector,
}

impl Dialer {
    pub fn new(gateway: &Gateway) -> Result<Self> {
        let (Some(cert), Some(key)) = (&gateway.cert, &gateway.key) else {
            return Err(Exit::Usage.because(
                "a client certificate is needed: give --cert and --key, or set RABBITGATE_CERT \
                 and RABBITGATE_KEY",
            ));
        };
        let name = gateway.server_name.as_deref().unwrap_or(gateway.address.host());
        let server_name = ServerName::try_from(name.to_owned()).map_err(|_| {
            Exit::Usage.because(format!("{name} is neither a host name nor an IP address"))
        })?;
        let mut config = ClientConfig::builder_with_provider(crate::config::crypto())
            .with_safe_default_protocol_versions()
            .expect("ring supports the default versions")
            .with_root_certificates(roots(gateway.ca.as_deref())?)
            .with_client_auth_cert(pem::certificates(cert)?, pem::private_key(key)?)
            .map_err(|error| {
                Exit::Config.because(format!(
                    "{} is not a usable key for {} ({error})",
                    key.display(),
                    cert.display()
                ))
            })?;
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(Self {
            address: gateway.address.clone(),
            server_name,
            connector: Arc::new(config).into(),
        })
    }

    pub async fn dial(self) -> io::Result<TlsStream<TcpStream>> {
        let socket = self.address.connect().await?;
        self.connector.connect(self.server_name, socket).await
    }

    /// Connects without the HTTP/2 library, which hides why a connection failed. Under TLS 1.3 a
    /// refusal of the client's certificate arrives only after the handshake, with the first read.
    pub async fn probe(self) -> io::Result<()> {
        let mut stream = self.dial().await?;
        let written = stream.write_all(PREFACE).await;
        stream.read_u8().await?;
        written
    }
}

fn roots(ca: Option<&Path>) -> Result<RootCertStore> {
    let mut roots = RootCertStore::empty();
    let Some(ca) = ca else {
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        return Ok(roots);
    };
    for certificate in pem::certificates(ca)? {
        roots
            .add(certificate)
            .map_err(|error| Exit::Config.because(format!("{}: {error}", ca.display())))?;
    }
    Ok(roots)
}
