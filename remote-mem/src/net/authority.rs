//! Makes a rack's certificates.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa,
    Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::pki_types::ServerName;

use super::Tls;

const DAY: Duration = Duration::from_secs(86_400);
const KEY: &str = "ca-key.pem";

/// Whoever has this can admit hosts to a rack.
pub struct Authority {
    folder: PathBuf,
    issuer: Issuer<'static, KeyPair>,
}

/// It is valid from yesterday, for hosts whose clocks are behind.
fn subject(names: &[String], unit: &str, days: u16) -> Result<CertificateParams, rcgen::Error> {
    let (mut subject, now) = (CertificateParams::new(names)?, SystemTime::now());
    // It has no common name, which etcd's gateway would refuse.
    subject.distinguished_name = DistinguishedName::new();
    subject.distinguished_name.push(DnType::OrganizationName, "brickvm");
    subject.distinguished_name.push(DnType::OrganizationalUnitName, unit);
    (subject.not_before, subject.not_after) =
        ((now - DAY).into(), (now + DAY * days.into()).into());
    Ok(subject)
}

fn write_new(path: &Path, text: &str, mode: u32) -> io::Result<()> {
    let mut file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    file.write_all(text.as_bytes()).and_then(|()| file.sync_all())
}

impl Authority {
    /// The one in `folder`. If that has none, one is made.
    pub fn open(folder: &Path) -> io::Result<Self> {
        let mut authority = subject(&[], "authority", 30 * 365).map_err(io::Error::other)?;
        authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        authority.key_usages = vec![KeyUsagePurpose::KeyCertSign];
        let [certificate, path] = [Tls::AUTHORITY, KEY].map(|name| folder.join(name));
        if !certificate.exists() {
            let key = KeyPair::generate().map_err(io::Error::other)?;
            DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
            write_new(&path, &key.serialize_pem(), 0o600)?;
            write_new(
                &certificate,
                &authority.self_signed(&key).map_err(io::Error::other)?.pem(),
                0o644,
            )?;
        }
        let key = fs::read_to_string(&path)
            .map_err(|cause| io::Error::other(format!("{KEY}: {cause}")))?;
        let issuer = Issuer::new(authority, KeyPair::from_pem(&key).map_err(io::Error::other)?);
        Ok(Self { folder: folder.to_owned(), issuer })
    }

    /// Makes a folder for [`Tls::load`], for a host that has these names and addresses. It is called after the first.
    pub fn admit(&self, names: &[String], days: u16) -> io::Result<PathBuf> {
        if let Some(name) = names.iter().find(|name| ServerName::try_from(name.as_str()).is_err()) {
            return Err(io::Error::other(format!(
                "{name:?} is neither a host's name nor an IP address"
            )));
        }
        let folder =
            self.folder.join(names.first().ok_or(io::Error::other("a host needs a name"))?);
        let sign = || {
            let (mut host, key) = (subject(names, "host", days)?, KeyPair::generate()?);
            host.extended_key_usages =
                vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
            host.use_authority_key_identifier_extension = true;
            Ok::<_, rcgen::Error>((host.signed_by(&key, &self.issuer)?.pem(), key.serialize_pem()))
        };
        let (certificate, key) = sign().map_err(io::Error::other)?;
        DirBuilder::new().mode(0o700).create(&folder).map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => {
                io::Error::other(format!("{folder:?} exists; remove it to renew its certificate"))
            }
            _ => cause,
        })?;
        fs::copy(self.folder.join(Tls::AUTHORITY), folder.join(Tls::AUTHORITY))?;
        write_new(&folder.join(Tls::CERTIFICATE), &certificate, 0o644)?;
        write_new(&folder.join(Tls::KEY), &key, 0o600).map(|()| folder)
    }
}
