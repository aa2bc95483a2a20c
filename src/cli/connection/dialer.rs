//! Mutual TLS to one address.

use std::{io, sync::Arc};

use rustls::{ClientConfig, pki_types::ServerName};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::{Address, Gateway};
use crate::{
    cli::error::{Exit, Result},
    config::{ServerTrust, pem, tls_errors},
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
        let trust = match &gateway.ca {
            Some(ca) => ServerTrust::of(ca.display(), pem::certificates(ca)?)?,
            None => ServerTrust::system()?,
        };
        let mut config = ClientConfig::builder_with_provider(crate::config::crypto())
            .with_safe_default_protocol_versions()
            .expect("the provider supports the default versions")
            .dangerous()
            .with_custom_certificate_verifier(trust)
            .with_client_auth_cert(pem::certificates(cert)?, pem::private_key(key)?)
            .map_err(|error| {
                Exit::Config.because(format!(
                    "{} is not a usable key for {}: {}",
                    key.display(),
                    cert.display(),
                    tls_errors::unusable_pair(&error)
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
