//! `certs`: a CA for development, kept in one folder.

use std::{
    fs::{self, OpenOptions},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use clap::{Args, Subcommand};
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose, SanType,
};
use rustls::pki_types::ServerName;
use time::{Duration, OffsetDateTime};

use super::{
    error::{Error, Exit, Result},
    terminal,
};
use crate::config::pem;

const CA: &str = "ca";
const SERVER: &str = "server";
const CA_DAYS: u16 = 3650;
const LOOPBACK_NAMES: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

#[derive(Args)]
#[command(after_help = "\
Example:
  rabbitgate certs init --dir certs
  rabbitgate certs issue orders --dir certs")]
pub struct Certs {
    #[command(subcommand)]
    action: Action,
    /// The CA's folder
    #[arg(long, global = true, default_value = ".")]
    dir: PathBuf,
    /// How long a server's or a client's certificate lasts
    #[arg(long, global = true, default_value_t = 365, value_parser = clap::value_parser!(u16).range(1..=3650))]
    days: u16,
}

#[derive(Subcommand)]
enum Action {
    /// Write ca.pem, ca.key, server.pem and server.key. Never overwrites any of them
    #[command(after_help = "Example:\n  rabbitgate certs init --dir certs --host gateway.internal")]
    Init {
        /// A name or IP address for the server, besides localhost, 127.0.0.1 and ::1. Repeatable
        #[arg(long = "host", value_name = "NAME", value_parser = host_name)]
        hosts: Vec<String>,
    },
    /// Write NAME.pem and NAME.key for a client, replacing any earlier pair
    #[command(after_help = "\
Examples:
  rabbitgate certs issue orders --dir certs --identity spiffe://example.org/orders/api
  rabbitgate certs issue server --dir certs --host gateway.internal")]
    Issue {
        /// The client's name. "server" renews the server's certificate instead
        #[arg(value_parser = file_stem)]
        name: String,
        /// The identity that rules match [default: spiffe://rabbitgate.dev/NAME]
        #[arg(long, value_name = "URI", value_parser = uri)]
        identity: Option<String>,
        /// For "server": as in init
        #[arg(long = "host", value_name = "NAME", value_parser = host_name)]
        hosts: Vec<String>,
    },
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let valid = ServerName::try_from(text.strip_prefix("*.").unwrap_or(text)).is_ok();
    valid.then(|| text.to_owned()).ok_or("expected a host name or an IP address, without a port")
}

fn uri(text: &str) -> Result<String, &'static str> {
    let valid = text.bytes().all(|byte| byte.is_ascii_graphic()) && url::Url::parse(text).is_ok();
    valid
        .then(|| text.to_owned())
        .ok_or("expected an ASCII URI, such as spiffe://example.org/orders")
}

fn file_stem(text: &str) -> Result<String, &'static str> {
    if text.eq_ignore_ascii_case(CA) {
        return Err("that name is the CA's own");
    }
    let plain = text
        .chars()
        .all(|character| character.is_ascii_alphanumeric() || "._-".contains(character));
    (plain && (1..=64).contains(&text.len()))
        .then(|| text.to_owned())
        .ok_or("expected 1 to 64 of A-Z a-z 0-9 . _ -")
}

impl From<rcgen::Error> for Error {
    fn from(error: rcgen::Error) -> Self {
        Exit::Config.because(format!("cannot make a certificate: {error}"))
    }
}

impl Certs {
    pub fn run(self) -> Result<()> {
        match &self.action {
            Action::Init { hosts } => {
                self.create_ca()?;
                self.issue_server(hosts)
            }
            Action::Issue { name, identity: None, hosts } if name == SERVER => {
                self.issue_server(hosts)
            }
            Action::Issue { name, identity, hosts } if name != SERVER && hosts.is_empty() => {
                let identity =
                    identity.clone().unwrap_or_else(|| format!("spiffe://rabbitgate.dev/{name}"));
                let names = vec![SanType::URI(identity.as_str().try_into()?)];
                self.issue(name, names, ExtendedKeyUsagePurpose::ClientAuth)?;
                terminal::say(format!("a [[clients]] rule matches it with identity = {identity:?}"))
            }
            Action::Issue { .. } => {
                Err(Exit::Usage
                    .because("--host is for the name \"server\", --identity for any other"))
            }
        }
    }

    /// The certificate's file and the key's.
    fn files(&self, name: &str) -> [PathBuf; 2] {
        ["pem", "key"].map(|extension| self.dir.join(format!("{name}.{extension}")))
    }

    fn create_ca(&self) -> Result<()> {
        if let Some(existing) =
            [CA, SERVER].into_iter().flat_map(|name| self.files(name)).find(|path| path.exists())
        {
            let existing = existing.display();
            return Err(Exit::Conflict
                .because(format!("{existing} exists; use `certs issue`, or another --dir")));
        }
        fs::create_dir_all(&self.dir).map_err(|error| write_failure(&self.dir, &error))?;
        // Verifiers find an issuer by its name, so two of these must not share one.
        let mut params = parameters(
            &format!("rabbitgate development CA {:08x}", rand::random::<u32>()),
            CA_DAYS,
        );
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        let key = KeyPair::generate()?;
        self.save(CA, &params.self_signed(&key)?, &key, create)
    }

    fn issue_server(&self, hosts: &[String]) -> Result<()> {
        let mut names = Vec::from(LOOPBACK_NAMES.map(str::to_owned));
        names.extend(hosts.iter().filter(|host| !LOOPBACK_NAMES.contains(&host.as_str())).cloned());
        self.issue(
            SERVER,
            CertificateParams::new(names)?.subject_alt_names,
            ExtendedKeyUsagePurpose::ServerAuth,
        )
    }

    fn issue(
        &self,
        name: &str,
        names: Vec<SanType>,
        purpose: ExtendedKeyUsagePurpose,
    ) -> Result<()> {
        let mut params = parameters(name, self.days);
        params.subject_alt_names = names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![purpose];
        let key = KeyPair::generate()?;
        self.save(name, &params.signed_by(&key, &self.issuer()?)?, &key, replace)
    }

    fn issuer(&self) -> Result<Issuer<'static, KeyPair>> {
        let [certificate, key] = self.files(CA);
        let missing = || {
            Exit::NotFound
                .because(format!("{} has no CA; run `certs init` first", self.dir.display()))
        };
        if !certificate.exists() {
            return Err(missing());
        }
        let certificate =
            pem::certificates(&certificate)?.into_iter().next().ok_or_else(missing)?;
        Ok(Issuer::from_ca_cert_der(&certificate, KeyPair::try_from(&pem::private_key(&key)?)?)?)
    }

    fn save(
        &self,
        name: &str,
        certificate: &rcgen::Certificate,
        key: &KeyPair,
        write: Writer,
    ) -> Result<()> {
        let [certificate_file, key_file] = self.files(name);
        write(&key_file, &key.serialize_pem(), 0o600)
            .map_err(|error| write_failure(&key_file, &error))?;
        write(&certificate_file, &certificate.pem(), 0o644)
            .map_err(|error| write_failure(&certificate_file, &error))?;
        terminal::say(format!("wrote {} and {}", certificate_file.display(), key_file.display()))
    }
}

fn parameters(common_name: &str, days: u16) -> CertificateParams {
    let now = OffsetDateTime::now_utc();
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, common_name);
    // Allows for a verifier whose clock is behind.
    params.not_before = now - Duration::hours(1);
    params.not_after = now + Duration::days(days.into());
    params.use_authority_key_identifier_extension = true;
    params
}

type Writer = fn(&Path, &str, u32) -> io::Result<()>;

fn create(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    OpenOptions::new()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(path)?
        .write_all(text.as_bytes())
}

/// By renaming, so that the old file's mode is not inherited and a running gateway never reads
/// half.
fn replace(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let draft = path.with_extension(format!("{:08x}.tmp", rand::random::<u32>()));
    create(&draft, text, mode).and_then(|()| fs::rename(&draft, path)).inspect_err(|_| {
        let _ = fs::remove_file(&draft);
    })
}

fn write_failure(path: &Path, error: &io::Error) -> Error {
    Exit::Io.because(format!("cannot write {}: {error}", path.display()))
}
