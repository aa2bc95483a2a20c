//! The names in a client's certificate.

use std::sync::Arc;

use x509_parser::{certificate::X509Certificate, extensions::GeneralName};

#[derive(Debug, Clone)]
pub struct Identity {
    owner: Arc<str>,
    names: Vec<String>,
}

impl Identity {
    pub fn new(names: Vec<String>) -> Option<Self> {
        Some(Self { owner: names.first()?.as_str().into(), names })
    }

    /// Its URI SANs, then `dns:NAME` for each DNS SAN; `cn:NAME` only if it has no SAN at all.
    pub fn of(certificate: &X509Certificate<'_>) -> Option<Self> {
        let Some(extension) = certificate.subject_alternative_name().ok()? else {
            let common_names =
                certificate.subject().iter_common_name().filter_map(|name| name.as_str().ok());
            return Self::new(common_names.map(|name| format!("cn:{name}")).collect());
        };
        let (mut uris, mut hosts) = (Vec::new(), Vec::new());
        for name in &extension.value.general_names {
            match name {
                // Such a URI would pass for a name of another kind.
                GeneralName::URI(uri) if uri.starts_with("dns:") || uri.starts_with("cn:") => {}
                GeneralName::URI(uri) => uris.push((*uri).to_owned()),
                GeneralName::DNSName(host) => hosts.push(format!("dns:{host}")),
                _ => {}
            }
        }
        Self::new([uris, hosts].concat())
    }

    /// The first name. It owns deliveries and quotas, so a renewed certificate keeps them.
    pub fn owner(&self) -> &Arc<str> {
        &self.owner
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }
}
