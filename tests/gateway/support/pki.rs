//! A certificate authority, made independently of `rabbitgate certs`.

use std::{sync::Arc, time::SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer,
    DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, KeyIdMethod, KeyPair,
    KeyUsagePurpose, PKCS_ECDSA_P256_SHA256, RevokedCertParams, SanType,
};

use super::secs;

const DAY: std::time::Duration = secs(24 * 60 * 60);

/// Clones are the same authority.
#[derive(Clone)]
pub struct Pki(Arc<CertifiedIssuer<'static, KeyPair>>);

/// A certificate and its private key, as PEM.
#[derive(Clone)]
pub struct Cert {
    pub pem: String,
    pub key: String,
    serial: u64,
}

impl Pki {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        let name = format!("test authority {}", rand::random::<u32>());
        params.distinguished_name.push(DnType::CommonName, name);
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        Self(Arc::new(CertifiedIssuer::self_signed(params, new_key()).unwrap()))
    }

    pub fn ca_pem(&self) -> String {
        self.0.pem()
    }

    pub fn server(&self) -> Cert {
        self.issue(&["dns:localhost", "ip:127.0.0.1"])
    }

    /// For the identity `spiffe://test/NAME`.
    pub fn client(&self, name: &str) -> Cert {
        self.issue(&[&format!("spiffe://test/{name}")])
    }

    /// Each name is `dns:NAME`, `ip:ADDRESS`, `cn:NAME` or a URI.
    pub fn issue(&self, names: &[&str]) -> Cert {
        self.issue_until(names, SystemTime::now() + 30 * DAY)
    }

    pub fn issue_until(&self, names: &[&str], expiry: SystemTime) -> Cert {
        let serial = rand::random::<u64>();
        let mut params = CertificateParams::default();
        params.serial_number = Some(serial.into());
        params.not_after = expiry.into();
        params.extended_key_usages =
            vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.distinguished_name = DistinguishedName::new();
        params.distinguished_name.push(DnType::OrganizationName, "tests");
        for &name in names {
            let sans = &mut params.subject_alt_names;
            match name.split_once(':') {
                Some(("cn", common)) => params.distinguished_name.push(DnType::CommonName, common),
                Some(("dns", host)) => sans.push(SanType::DnsName(host.try_into().unwrap())),
                Some(("ip", address)) => sans.push(SanType::IpAddress(address.parse().unwrap())),
                _ => sans.push(SanType::URI(name.try_into().unwrap())),
            }
        }
        let key = new_key();
        let pem = params.signed_by(&key, &self.0).unwrap().pem();
        Cert { pem, key: key.serialize_pem(), serial }
    }

    /// A revocation list, as PEM.
    pub fn crl(&self, revoked: &[&Cert]) -> String {
        let now = SystemTime::now();
        let entry = |cert: &&Cert| RevokedCertParams {
            serial_number: cert.serial.into(),
            revocation_time: (now - DAY).into(),
            reason_code: None,
            invalidity_date: None,
        };
        let params = CertificateRevocationListParams {
            this_update: (now - DAY).into(),
            next_update: (now + DAY).into(),
            crl_number: (revoked.len() as u64 + 1).into(),
            issuing_distribution_point: None,
            revoked_certs: revoked.iter().map(entry).collect(),
            key_identifier_method: KeyIdMethod::Sha256,
        };
        params.signed_by(&self.0).unwrap().pem().unwrap()
    }
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256).unwrap()
}
