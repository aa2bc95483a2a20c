//! Revocation lists. Each applies to the certificates of the key that signed it.

use std::collections::{BTreeMap, HashMap, HashSet};

use parking_lot::Mutex;
use rustls::pki_types::CertificateRevocationListDer;
use x509_parser::{
    certificate::X509Certificate,
    error::X509Error,
    extensions::{ParsedExtension, X509Extension},
    num_bigint::BigUint,
    parse_x509_crl,
    x509::ReasonCode,
};

/// Every list in force.
#[derive(Default)]
pub struct Revocations(Vec<List>);

struct List {
    der: CertificateRevocationListDer<'static>,
    issuer: Vec<u8>,
    issuer_text: String,
    /// The signing key's identifier, where the list gives one.
    key_id: Option<Vec<u8>>,
    edition: Edition,
    next_update: Option<i64>,
    revoked: HashSet<BigUint>,
    /// Suspended, which a newer list undoes by leaving them out.
    held: HashSet<BigUint>,
    /// By public key. Checking the signature of a long list is too slow for every handshake.
    signed_by: Mutex<HashMap<Vec<u8>, Result<bool, String>>>,
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Edition {
    this_update: i64,
    number: Option<BigUint>,
}

/// When one issuer's newest list should have been replaced.
pub struct NextUpdate {
    pub issuer: String,
    /// In seconds since 1970.
    pub at: i64,
}

impl Revocations {
    pub fn new(lists: Vec<CertificateRevocationListDer<'static>>) -> Result<Self, String> {
        let parsed = lists.into_iter().zip(1..).map(|(der, number)| {
            List::parse(der).ok_or_else(|| format!("revocation list {number} is damaged"))
        });
        parsed.collect::<Result<_, _>>().map(Self)
    }

    /// Fails if a list that claims to be from `issuer` cannot be shown to be.
    pub fn has_revoked(
        &self,
        issuer: &X509Certificate<'_>,
        certificate: &X509Certificate<'_>,
    ) -> Result<bool, String> {
        let (lists, serial) = (self.signed_by(issuer)?, &certificate.serial);
        let newest = lists.iter().max_by_key(|list| &list.edition);
        // All of them count, because an issuer may spread its revocations over several.
        Ok(lists.iter().any(|list| list.revoked.contains(serial))
            || newest.is_some_and(|list| list.held.contains(serial)))
    }

    pub fn check_signatures(&self, issuer: &X509Certificate<'_>) -> Result<(), String> {
        self.signed_by(issuer).map(drop)
    }

    /// The issuers of lists that bear a CA's name, and that no CA of that name has signed.
    pub fn unmatched(&self) -> impl Iterator<Item = &str> {
        let is_unmatched = |list: &&List| {
            let checked = list.signed_by.lock();
            !checked.is_empty() && !checked.values().any(|signed| *signed == Ok(true))
        };
        self.0.iter().filter(is_unmatched).map(|list| list.issuer_text.as_str())
    }

    /// The earliest among the issuers, by the newest list of each.
    pub fn next_update(&self) -> Option<NextUpdate> {
        let mut by_edition: Vec<_> = self.0.iter().collect();
        by_edition.sort_by_key(|list| &list.edition);
        let newest: BTreeMap<_, _> =
            by_edition.into_iter().map(|list| ((&list.issuer, &list.key_id), list)).collect();
        let updates = newest.into_values().filter_map(|list| {
            Some(NextUpdate { issuer: list.issuer_text.clone(), at: list.next_update? })
        });
        updates.min_by_key(|update| update.at)
    }

    fn signed_by(&self, issuer: &X509Certificate<'_>) -> Result<Vec<&List>, String> {
        let mut signed = Vec::new();
        for list in self.0.iter().filter(|list| list.issuer == issuer.subject().as_raw()) {
            let (mut known, key) = (list.signed_by.lock(), issuer.public_key().raw.to_vec());
            if known.entry(key).or_insert_with(|| list.check_signature(issuer)).clone()? {
                signed.push(list);
            }
        }
        Ok(signed)
    }
}

impl List {
    fn parse(der: CertificateRevocationListDer<'static>) -> Option<Self> {
        let (_, list) = parse_x509_crl(&der).ok()?;
        let (mut revoked, mut held) = (HashSet::new(), HashSet::new());
        for entry in list.iter_revoked_certificates() {
            match entry.reason_code().map(|(_, reason)| reason) {
                Some(ReasonCode::RemoveFromCRL) => false,
                Some(ReasonCode::CertificateHold) => held.insert(entry.serial().clone()),
                _ => revoked.insert(entry.serial().clone()),
            };
        }
        let key_id =
            list.extensions().iter().map(X509Extension::parsed_extension).find_map(|extension| {
                match extension {
                    ParsedExtension::AuthorityKeyIdentifier(authority) => {
                        Some(authority.key_identifier.as_ref()?.0.to_vec())
                    }
                    _ => None,
                }
            });
        Some(Self {
            issuer: list.issuer().as_raw().into(),
            issuer_text: list.issuer().to_string(),
            key_id,
            edition: Edition {
                this_update: list.last_update().timestamp(),
                number: list.crl_number().cloned(),
            },
            next_update: list.next_update().map(|time| time.timestamp()),
            revoked,
            held,
            signed_by: Mutex::default(),
            der: der.clone(),
        })
    }

    /// `Ok(false)` where it comes from another key of the same name.
    fn check_signature(&self, issuer: &X509Certificate<'_>) -> Result<bool, String> {
        let names_this_key = issuer.extensions().iter().any(|extension| {
            matches!(extension.parsed_extension(),
                ParsedExtension::SubjectKeyIdentifier(id) if self.key_id.as_deref() == Some(id.0))
        });
        let verified =
            parse_x509_crl(&self.der).map(|(_, list)| list.verify_signature(issuer.public_key()));
        let cause = match verified {
            Ok(Ok(())) => return Ok(true),
            Ok(Err(X509Error::SignatureUnsupportedAlgorithm))
                if self.key_id.is_none() || names_this_key =>
            {
                "has an unknown kind of signature; sign it with SHA-256"
            }
            _ if names_this_key => "is damaged, as its signature is wrong; fetch it again",
            _ => return Ok(false),
        };
        Err(format!("the revocation list of {:?} {cause}", self.issuer_text))
    }
}
