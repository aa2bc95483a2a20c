//! Names the likely cause of a failed connection, and what to do about it.

use std::{
    io::{self, ErrorKind},
    time::Duration,
};

use rustls::{AlertDescription as Alert, CertificateError as Certificate};

use super::Address;
use crate::cli::error::{Error, Exit};

pub fn explain(address: &Address, error: &io::Error) -> Error {
    let (exit, cause) = match error
        .get_ref()
        .and_then(|inner| inner.downcast_ref::<rustls::Error>())
    {
        Some(rustls::Error::InvalidCertificate(fault)) => (Exit::Denied, distrusted_server(fault)),
        Some(rustls::Error::AlertReceived(alert)) => received(*alert),
        Some(rustls::Error::InvalidMessage(_)) => (
            Exit::Unavailable,
            "that port is plaintext; use the gateway's server.listen, not its admin port or the \
             broker",
        ),
        Some(_) => (Exit::Unavailable, "the TLS handshake failed"),
        None => (Exit::Unavailable, socket_fault(error.kind())),
    };
    exit.because(format!("cannot connect to {address}: {cause} ({error})"))
}

pub fn silence(address: &Address, waited: Duration) -> Error {
    let waited = humantime::format_duration(waited);
    Exit::Unavailable.because(format!(
        "no answer from {address} in {waited}; check the address and any firewall"
    ))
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

fn distrusted_server(fault: &Certificate) -> &'static str {
    match fault {
        // A CA made again under the same name fails on the signature.
        Certificate::UnknownIssuer | Certificate::BadSignature => {
            "the server's certificate is from an unknown CA; give the one that issued it with \
             --ca or RABBITGATE_CA"
        }
        Certificate::NotValidForName | Certificate::NotValidForNameContext { .. } => {
            "the server's certificate is for another name; connect by that name, or give it with \
             --server-name"
        }
        Certificate::Expired | Certificate::ExpiredContext { .. } => {
            "the server's certificate has expired"
        }
        Certificate::NotValidYet | Certificate::NotValidYetContext { .. } => {
            "the server's certificate is not valid yet; check both clocks"
        }
        _ => "the server's certificate cannot be trusted",
    }
}

fn received(alert: Alert) -> (Exit, &'static str) {
    let refusal = match alert {
        Alert::UnknownCA | Alert::DecryptError => {
            "the client certificate was refused: it is not from the gateway's client_ca, or lacks \
             an intermediate"
        }
        Alert::CertificateExpired => {
            "the client certificate was refused: it has expired, or is not valid yet"
        }
        Alert::CertificateRevoked => "the client certificate was refused: it is revoked",
        Alert::UnsupportedCertificate => {
            "the client certificate was refused: it is not for client authentication"
        }
        Alert::BadCertificate
        | Alert::CertificateUnknown
        | Alert::CertificateRequired
        | Alert::AccessDenied => "the client certificate was refused; see the gateway's log",
        Alert::NoApplicationProtocol => {
            return (Exit::Unavailable, "the server speaks TLS but not gRPC");
        }
        _ => return (Exit::Unavailable, "the server ended the TLS handshake"),
    };
    (Exit::Denied, refusal)
}
