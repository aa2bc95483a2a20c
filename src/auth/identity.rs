//! The names in a client's certificate.

use std::sync::Arc;

use x509_parser::{certificate::X509Certificate, extensions::GeneralName};

#[derive(Debug, Clone, PartialEq)]
pub struct Identity {
    owner: Arc<str>,
    names: Vec<String>,
}

impl Identity {
    pub fn new(names: Vec<String>) -> Option<Self> {
        Some(Self { owner: names.first()?.as_str().into(), names })
    }

    /// The first name. It owns deliveries and quotas, so a renewed certificate keeps them.
    pub fn owner(&self) -> &Arc<str> {
        &self.owner
    }

    pub fn names(&self) -> &[String] {
        &self.names
    }
}

/// Its URI SANs, then `dns:NAME` for each DNS SAN; `cn:NAME` only if it has no SAN at all.
pub(super) fn names_of(certificate: &X509Certificate<'_>) -> Result<Vec<String>, &'static str> {
    let extension = certificate.subject_alternative_name();
    let Some(extension) = extension.map_err(|_| "has malformed SANs; issue it again")? else {
        let common_names =
            certificate.subject().iter_common_name().filter_map(|name| name.as_str().ok());
        return Ok(common_names.map(|name| format!("cn:{name}")).collect());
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
    if uris.len() > 1 && uris.iter().any(|uri| trust_domain(uri).is_some()) {
        return Err("has a spiffe:// SAN and another URI SAN, which SPIFFE forbids; issue it \
                    again with one");
    }
    Ok([uris, hosts].concat())
}

/// The trust domains that a CA's certificate names.
pub(super) fn trust_domains_of(authority: &X509Certificate<'_>) -> Vec<String> {
    let extension = authority.subject_alternative_name().ok().flatten();
    let names = extension.into_iter().flat_map(|extension| &extension.value.general_names);
    names
        .filter_map(|name| match name {
            GeneralName::URI(uri) => trust_domain(uri),
            _ => None,
        })
        .collect()
}

/// `example.org`, for `spiffe://example.org/orders`.
pub(super) fn trust_domain(name: &str) -> Option<String> {
    let name = name.to_ascii_lowercase();
    name.strip_prefix("spiffe://")?.split('/').next().map(String::from)
}
