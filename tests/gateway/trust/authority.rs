//! A certificate authority whose name, trust domain and revocation lists a test chooses.

use std::{
    cell::Cell,
    time::{Duration, SystemTime},
};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, DnType,
    ExtendedKeyUsagePurpose, IsCa, KeyIdMethod, KeyPair, KeyUsagePurpose, PKCS_ECDSA_P256_SHA256,
    RevokedCertParams, SanType,
};

use crate::support::secs;

pub const DAY: Duration = secs(24 * 60 * 60);
pub const WEEK: Duration = secs(7 * 24 * 60 * 60);

/// Each numbers its certificates from 1, so two authorities' serials collide as real ones can.
pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    issued: Cell<u64>,
}

/// A client's certificate and its private key, as PEM.
pub struct Leaf {
    pub pem: String,
    pub key: String,
    pub serial: u64,
}

impl Authority {
    /// Every call makes a new key, also for a name that was used before.
    pub fn named(name: &str) -> Self {
        Self::root(authority_params(name))
    }

    /// Its certificate names the trust domain, as SPIRE's does.
    pub fn of_domain(domain: &str) -> Self {
        let mut params = authority_params(domain);
        params.subject_alt_names.push(san(&format!("spiffe://{domain}")));
        Self::root(params)
    }

    fn root(params: CertificateParams) -> Self {
        let issuer = CertifiedIssuer::self_signed(params, new_key()).unwrap();
        Self { issuer, issued: Cell::new(0) }
    }

    /// An authority under this one, and the serial of its certificate.
    pub fn intermediate(&self, name: &str) -> (Self, u64) {
        let (mut params, serial) = (authority_params(name), self.next_serial());
        params.serial_number = Some(serial.into());
        let issuer = CertifiedIssuer::signed_by(params, new_key(), &self.issuer).unwrap();
        (Self { issuer, issued: Cell::new(0) }, serial)
    }

    pub fn pem(&self) -> String {
        self.issuer.pem()
    }

    pub fn client(&self) -> Leaf {
        self.issue(&["spiffe://test/client"])
    }

    /// Each name is `dns:NAME` or a URI.
    pub fn issue(&self, names: &[&str]) -> Leaf {
        self.issue_with(names, |_| {})
    }

    pub fn issue_with(&self, names: &[&str], change: impl FnOnce(&mut CertificateParams)) -> Leaf {
        let (serial, key) = (self.next_serial(), new_key());
        let mut params = CertificateParams::default();
        params.serial_number = Some(serial.into());
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ClientAuth];
        params.subject_alt_names = names.iter().copied().map(san).collect();
        change(&mut params);
        let pem = params.signed_by(&key, &self.issuer).unwrap().pem();
        Leaf { pem, key: key.serialize_pem(), serial }
    }

    /// A current revocation list, as PEM.
    pub fn crl(&self, serials: &[u64]) -> String {
        self.crl_from(SystemTime::now() - DAY, serials)
    }

    /// Its nextUpdate is a week after `issued`.
    pub fn crl_from(&self, issued: SystemTime, serials: &[u64]) -> String {
        let entry = |serial: &u64| RevokedCertParams {
            serial_number: (*serial).into(),
            revocation_time: issued.into(),
            reason_code: None,
            invalidity_date: None,
        };
        let params = CertificateRevocationListParams {
            this_update: issued.into(),
            next_update: (issued + WEEK).into(),
            crl_number: timestamp(issued).into(),
            issuing_distribution_point: None,
            revoked_certs: serials.iter().map(entry).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        params.signed_by(&self.issuer).unwrap().pem().unwrap()
    }

    fn next_serial(&self) -> u64 {
        self.issued.set(self.issued.get() + 1);
        self.issued.get()
    }
}

pub fn timestamp(moment: SystemTime) -> u64 {
    moment.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs()
}

fn authority_params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    params
}

fn san(name: &str) -> SanType {
    match name.strip_prefix("dns:") {
        Some(host) => SanType::DnsName(host.try_into().unwrap()),
        None => SanType::URI(name.try_into().unwrap()),
    }
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap()
}
