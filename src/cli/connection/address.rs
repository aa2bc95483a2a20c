//! `HOST:PORT`.

use std::{fmt, io, str::FromStr};

use http::{Uri, uri::Authority};
use tokio::net::TcpStream;

#[derive(Clone)]
pub struct Address(Authority);

impl FromStr for Address {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse::<Authority>() {
            Ok(authority) if authority.port_u16().is_some() && !authority.host().is_empty() => {
                Ok(Self(authority))
            }
            _ => Err("expected HOST:PORT with no scheme, such as localhost:50051 or [::1]:50051"),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.0.as_str())
    }
}

impl Address {
    /// Without the brackets of an IPv6 address.
    pub fn host(&self) -> &str {
        self.0.host().trim_matches(['[', ']'])
    }

    pub fn uri(&self, scheme: &str) -> Uri {
        let uri = Uri::builder().scheme(scheme).authority(self.0.clone()).path_and_query("/");
        uri.build().expect("a scheme and an authority make a URI")
    }

    pub async fn connect(&self) -> io::Result<TcpStream> {
        let socket = TcpStream::connect(self.0.as_str()).await?;
        socket.set_nodelay(true)?;
        Ok(socket)
    }
}
