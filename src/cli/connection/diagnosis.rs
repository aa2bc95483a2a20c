//! Names the likely cause of a failed connection, and what to do about it.

use std::{
    io::{self, ErrorKind},
    time::Duration,
};

use rustls::{AlertDescription as Alert, Error as TlsError};

use super::Address;
use crate::{
    cli::error::{Error, Exit},
    config::tls_errors::{TlsPeer, tls_cause},
};

const GATEWAY: TlsPeer = TlsPeer {
    name: "the server",
    ca_setting: "--ca or RABBITGATE_CA",
    name_setting: "--server-name",
    own_certificate: "the client certificate",
    its_cas: "the gateway's client_ca",
    plaintext_cure: "use the gateway's server.listen, not its admin port or the broker",
};

pub fn explain(address: &Address, error: &io::Error) -> Error {
    let (exit, cause) = match tls_cause(error) {
        Some(tls) if is_about_a_certificate(tls) => (Exit::Denied, GATEWAY.explain(tls)),
        Some(tls) => (Exit::Unavailable, GATEWAY.explain(tls)),
        None => (Exit::Unavailable, format!("{} ({error})", socket_fault(error.kind()))),
    };
    exit.because(format!("cannot connect to {address}: {cause}"))
}

pub fn silence(address: &Address, waited: Duration) -> Error {
    let waited = humantime::format_duration(waited);
    Exit::Unavailable.because(format!(
        "no answer from {address} in {waited}; check the address and any firewall"
    ))
}

fn is_about_a_certificate(error: &TlsError) -> bool {
    match error {
        TlsError::AlertReceived(alert) => !matches!(
            alert,
            Alert::NoApplicationProtocol | Alert::ProtocolVersion | Alert::HandshakeFailure
        ),
        _ => matches!(error, TlsError::InvalidCertificate(_)),
    }
}

fn socket_fault(kind: ErrorKind) -> &'static str {
    match kind {
        // The second is `localhost` trying ::1 last, on a host without IPv6.
        ErrorKind::ConnectionRefused | ErrorKind::AddrNotAvailable => {
            "nothing is listening there; is the gateway running?"
        }
        ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset | ErrorKind::BrokenPipe => {
            "the server hung up; the port may be plaintext, or the gateway at its connection limit"
        }
        _ => "check the host name and the network",
    }
}
