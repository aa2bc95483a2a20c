//! Certificates, keys and revocation lists in PEM files. A file is used whole, or refused.

use std::path::Path;

use rustls::pki_types::{
    CertificateDer, CertificateRevocationListDer, PrivateKeyDer,
    pem::{PemObject, SectionKind},
};

use super::{ConfigError, binary_formats, decode_text, read_bytes};

const BEGIN: &str = "-----BEGIN ";
const END: &str = "-----END ";

/// Everything that one file holds.
#[derive(Default)]
pub struct PemFile {
    pub certificates: Vec<CertificateDer<'static>>,
    pub revocation_lists: Vec<CertificateRevocationListDer<'static>>,
    keys: Vec<PrivateKeyDer<'static>>,
    has_encrypted_key: bool,
}

/// At least one certificate, from a file that has no revocation list to go unheeded.
pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
    let file = PemFile::with_certificates(path)?;
    if !file.revocation_lists.is_empty() {
        return Err(ConfigError::at(
            path.display(),
            "holds a revocation list (BEGIN X509 CRL), which would not be checked here; remove it",
        ));
    }
    Ok(file.certificates)
}

pub fn revocation_lists(
    path: &Path,
) -> Result<Vec<CertificateRevocationListDer<'static>>, ConfigError> {
    let lists = PemFile::read(path)?.revocation_lists;
    if lists.is_empty() {
        return Err(holds_no(path, "revocation list (BEGIN X509 CRL)"));
    }
    Ok(lists)
}

pub fn private_key(path: &Path) -> Result<PrivateKeyDer<'static>, ConfigError> {
    let mut file = PemFile::read(path)?;
    match file.keys.pop() {
        Some(key) if file.keys.is_empty() => Ok(key),
        Some(_) => Err(ConfigError::at(path.display(), "holds several private keys; keep one")),
        None if file.has_encrypted_key => Err(ConfigError(format!(
            "{path:?} holds an encrypted private key, and an unencrypted one is needed. Make it \
             with: openssl pkey -in {path:?} -out plain.key"
        ))),
        None => Err(holds_no(path, "unencrypted private key (PKCS#1, PKCS#8 or SEC1)")),
    }
}

fn holds_no(path: &Path, wanted: &str) -> ConfigError {
    ConfigError::at(path.display(), format_args!("holds no PEM {wanted}"))
}

impl PemFile {
    pub fn with_certificates(path: &Path) -> Result<Self, ConfigError> {
        let file = Self::read(path)?;
        if file.certificates.is_empty() {
            return Err(holds_no(path, "certificate (BEGIN CERTIFICATE)"));
        }
        Ok(file)
    }

    /// The library finds a section only at the start of a line, and skips the rest in silence.
    /// Files joined with `cat` often have one elsewhere, so the sections are found here.
    fn read(path: &Path) -> Result<Self, ConfigError> {
        let bytes = read_bytes(path)?;
        binary_formats::refuse_as_pem(path, &bytes)?;
        let text = decode_text(path, &bytes)?;
        let plain_sections = memchr::memmem::find_iter(&bytes, BEGIN).count();
        if text.contains('\0') || text.matches(BEGIN).count() < plain_sections {
            return Err(ConfigError::at(path.display(), "mixes text encodings; save it as UTF-8"));
        }

        let mut file = Self::default();
        for (at, section) in text.split(BEGIN).skip(1).enumerate() {
            file.add(path, section).map_err(|cause| {
                ConfigError::at(format_args!("{} section {}", path.display(), at + 1), cause)
            })?;
        }
        if text.matches(END).count() != text.matches(BEGIN).count() {
            return Err(ConfigError::at(
                path.display(),
                "is not valid PEM: a section has lost its BEGIN line",
            ));
        }
        Ok(file)
    }

    /// `section` starts at its label. No message quotes its lines, which may be part of a key.
    fn add(&mut self, path: &Path, section: &str) -> Result<(), String> {
        let damaged = || "is not valid PEM: it is cut short, or not base64".to_owned();
        let (label, rest) = section.split_once("-----").ok_or_else(damaged)?;
        let (base64, _) = rest.split_once(&format!("{END}{label}-----")).ok_or_else(damaged)?;
        let convert = |command: &str| {
            format!(
                "is {label}. Convert the file with: openssl {command} -in {path:?} -out new.pem"
            )
        };
        match label {
            "EC PARAMETERS" | "DH PARAMETERS" => return Ok(()),
            "TRUSTED CERTIFICATE" | "X509 CERTIFICATE" => return Err(convert("x509")),
            "PKCS7" => return Err(convert("pkcs7 -print_certs")),
            _ if label == "ENCRYPTED PRIVATE KEY" || base64.contains("Proc-Type:") => {
                self.has_encrypted_key = true;
                return Ok(());
            }
            _ => {}
        }

        let base64: String = base64.split_whitespace().collect();
        let clean = format!("{BEGIN}{label}-----\n{base64}\n{END}{label}-----\n");
        match PemObject::from_pem_slice(clean.as_bytes()) {
            Ok((SectionKind::Certificate, der)) => self.certificates.push(Vec::into(der)),
            Ok((SectionKind::Crl, der)) => self.revocation_lists.push(der.into()),
            Ok((kind, der)) => self.keys.extend(PrivateKeyDer::from_pem(kind, der)),
            Err(rustls::pki_types::pem::Error::NoItemsFound) => {
                return Err(format!("is of an unknown kind, {label:.40?}"));
            }
            Err(_) => return Err(damaged()),
        }
        Ok(())
    }
}
