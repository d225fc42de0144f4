//! Parses the fields of an X.509 certificate that say who its holder is and what it may do.
//!
//! rustls verifies signatures but exposes no fields, so this module has a small DER reader. The
//! names of ASN.1 types and fields are those of RFC 5280.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use ring::digest::{SHA256, digest};
use rustls::pki_types::CertificateDer;

/// The organization in the subject of every certificate that brickvm makes.
pub(crate) const ORGANIZATION: &str = "brickvm";
/// The organizational unit of a VM's certificate. That of a host's lists its roles.
pub(crate) const VM_UNIT: &str = "vm";
pub(crate) const DAY: Duration = Duration::from_secs(86_400);
/// [`Certificate::check_expiry`] fails once fewer days than this are left.
const EXPIRY_WARNING_DAYS: u64 = 90;

// DER tags.
const TAG_UTC_TIME: u8 = 0x17;
/// `version [0]` in `TBSCertificate`.
const TAG_VERSION: u8 = 0xa0;
/// `extensions [3]` in `TBSCertificate`.
const TAG_EXTENSIONS: u8 = 0xa3;
/// `dNSName [2]` in `GeneralName`.
const TAG_DNS_NAME: u8 = 0x82;
/// `iPAddress [7]` in `GeneralName`.
const TAG_IP_ADDRESS: u8 = 0x87;

// The first byte of a DER length is either the length, or says how many bytes of length follow.
const MAX_SHORT_LENGTH: u8 = 0x7f;
const ONE_BYTE_LENGTH: u8 = 0x81;
const TWO_BYTE_LENGTH: u8 = 0x82;

// Object identifiers, in DER, which encodes the leading 2.5 as 0x55.
/// `id-at-commonName`, 2.5.4.3.
const OID_COMMON_NAME: &[u8] = &[0x55, 4, 3];
/// `id-at-organizationName`, 2.5.4.10.
const OID_ORGANIZATION: &[u8] = &[0x55, 4, 10];
/// `id-at-organizationalUnitName`, 2.5.4.11.
const OID_ORGANIZATIONAL_UNIT: &[u8] = &[0x55, 4, 11];
/// `id-ce-subjectAltName`, 2.5.29.17.
const OID_SUBJECT_ALT_NAME: &[u8] = &[0x55, 29, 17];

/// A `UTCTime` has a year of two digits. From this one on it is in the 1900s, and below in the 2000s.
const UTC_TIME_PIVOT_YEAR: u64 = 50;
/// The number of 1 January 1970, where 1 March of the year 0 is day 1.
const UNIX_EPOCH_DAY: u64 = 719_469;

/// A role that a host's certificate grants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum HostRole {
    /// Run VMs: borrow memory, send and receive VMs, and be a rack's compute brick.
    Compute,
    /// Lend memory, and be a rack's memory brick.
    Memory,
    /// Serve a rack's API. This role grants nothing at bricks and VMMs.
    Controller,
    /// Reclaim the leases of any brick.
    Admin,
}

impl HostRole {
    /// The roles of a certificate that names none.
    pub const DEFAULT: &[Self] = &[Self::Compute, Self::Memory];
}

impl fmt::Display for HostRole {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Compute => "compute",
            Self::Memory => "memory",
            Self::Controller => "controller",
            Self::Admin => "admin",
        })
    }
}

impl FromStr for HostRole {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut all = [Self::Compute, Self::Memory, Self::Controller, Self::Admin].into_iter();
        all.find(|role| role.to_string() == text)
            .ok_or("the roles are compute, memory, controller and admin")
    }
}

/// The fields of a host's certificate, or of one that a host has issued for a VM.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Certificate {
    /// The host's names and addresses.
    pub names: Vec<String>,
    /// The host's roles.
    pub roles: Vec<HostRole>,
    /// The id of the VM, if this is a VM's certificate.
    pub vm: Option<String>,
    /// The end of the certificate's validity (`notAfter`).
    pub expires: SystemTime,
    /// The host's public key, which stays the same when the certificate is renewed.
    pub(crate) public_key: Vec<u8>,
    /// The contents of the issuer's name, in DER.
    pub(crate) issuer: Vec<u8>,
}

/// Iterates over the tag and the contents of each DER element in `bytes`, up to the first that is
/// malformed.
fn elements(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    std::iter::from_fn(move || {
        let (tag, length, rest) = match *bytes {
            [tag, length @ ..=MAX_SHORT_LENGTH, ref rest @ ..]
            | [tag, ONE_BYTE_LENGTH, length, ref rest @ ..] => (tag, length.into(), rest),
            [tag, TWO_BYTE_LENGTH, high, low, ref rest @ ..] => {
                (tag, u16::from_be_bytes([high, low]), rest)
            }
            _ => return None,
        };
        let contents;
        (contents, bytes) = rest.split_at_checked(length.into())?;
        Some((tag, contents))
    })
}

/// Returns the contents of the DER element at `index` in `bytes`.
fn nth(bytes: &[u8], index: usize) -> Option<&[u8]> {
    elements(bytes).nth(index).map(|(_, contents)| contents)
}

/// Returns the value of the entry that `oid` identifies, in a list of attributes or of extensions.
fn find_by_oid<'a>(mut list: impl Iterator<Item = &'a [u8]>, oid: &[u8]) -> Option<&'a [u8]> {
    Some(elements(list.find(|entry| nth(entry, 0) == Some(oid))?).last()?.1)
}

/// Parses a `UTCTime` (`YYMMDDHHMMSSZ`) or a `GeneralizedTime` (`YYYYMMDDHHMMSSZ`).
fn parse_time((tag, text): (u8, &[u8])) -> Option<SystemTime> {
    let mut pairs = text.chunks(2).map(|pair| str::from_utf8(pair).ok()?.parse::<u64>().ok());
    let mut next = || pairs.next().flatten();
    let year = match next()? {
        century if tag != TAG_UTC_TIME => century * 100 + next()?,
        year @ UTC_TIME_PIVOT_YEAR.. => 1900 + year,
        year => 2000 + year,
    };
    let (month, day, seconds) = (next()?, next()?, next()? * 3600 + next()? * 60 + next()?);
    // Years are counted from March, so that a leap day is the last of its year.
    let (year, month) =
        if month > 2 { (year, month - 3) } else { (year.checked_sub(1)?, month + 9) };
    // From March on, every five months have 153 days.
    let days = year * 365 + year / 4 - year / 100 + year / 400 + (153 * month + 2) / 5 + day;
    let seconds = days.saturating_sub(UNIX_EPOCH_DAY) * DAY.as_secs() + seconds;
    SystemTime::UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

/// Returns a `GeneralName` as text, if it is a DNS name or an IP address.
fn parse_general_name((tag, bytes): (u8, &[u8])) -> Option<String> {
    match tag {
        TAG_DNS_NAME => String::from_utf8(bytes.to_vec()).ok(),
        TAG_IP_ADDRESS => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            Some(v4.or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()?.to_string())
        }
        _ => None,
    }
}

impl Certificate {
    /// Parses a chain as a peer presents it, without verifying any signature. Returns `None` if it
    /// is malformed. For a VM, all fields but `vm` and `expires` are those of its host, whose
    /// certificate comes second.
    pub fn from_chain(chain: &[CertificateDer]) -> Option<Self> {
        let first = Self::parse(chain.first()?)?;
        if first.vm.is_none() {
            return Some(first);
        }
        let host = Self::parse(chain.get(1)?)?;
        Some(Self { vm: first.vm, expires: first.expires.min(host.expires), ..host })
    }

    /// Parses one certificate, without verifying its signature.
    pub(crate) fn parse(der: &[u8]) -> Option<Self> {
        let tbs_certificate = nth(nth(der, 0)?, 0)?;
        let fields =
            Vec::from_iter(elements(tbs_certificate).skip_while(|(tag, _)| *tag == TAG_VERSION));
        let [
            _serial,
            _algorithm,
            (_, issuer),
            (_, validity),
            (_, subject),
            (_, key),
            ref rest @ ..,
        ] = fields[..]
        else {
            return None;
        };
        let attribute = |oid| {
            let attributes = elements(subject).filter_map(|(_, set)| nth(set, 0));
            str::from_utf8(find_by_oid(attributes, oid)?).ok()
        };
        let is_ours = attribute(OID_ORGANIZATION) == Some(ORGANIZATION);
        let unit = attribute(OID_ORGANIZATIONAL_UNIT).filter(|_| is_ours).unwrap_or_default();
        let roles = Vec::from_iter(unit.split(' ').filter_map(|word| word.parse().ok()));
        let names = || {
            let (_, extensions) = rest.iter().find(|(tag, _)| *tag == TAG_EXTENSIONS)?;
            let extensions = elements(nth(extensions, 0)?).map(|(_, extension)| extension);
            let names = nth(find_by_oid(extensions, OID_SUBJECT_ALT_NAME)?, 0)?;
            Some(elements(names).filter_map(parse_general_name).collect())
        };
        Some(Self {
            names: names().unwrap_or_default(),
            roles: if roles.is_empty() { HostRole::DEFAULT.into() } else { roles },
            vm: if unit == VM_UNIT { Some(attribute(OID_COMMON_NAME)?.into()) } else { None },
            expires: parse_time(elements(validity).nth(1)?)?,
            // A bit string starts with the count of its unused bits.
            public_key: nth(key, 1)?.get(1..)?.into(),
            issuer: issuer.into(),
        })
    }

    /// Returns the host's first name, for messages.
    pub fn host(&self) -> &str {
        self.names.first().map_or("an unnamed host", String::as_str)
    }

    /// Returns the SHA-256 of the host's public key in hexadecimal, as the revocation list has it.
    pub(crate) fn fingerprint(&self) -> String {
        digest(&SHA256, &self.public_key)
            .as_ref()
            .iter()
            .map(|byte| format!("{byte:02x}"))
            .collect()
    }

    /// Fails unless this is a host's certificate, not a VM's, and has `role`.
    pub fn require_role(&self, role: HostRole) -> Result<(), String> {
        match &self.vm {
            Some(vm) => Err(format!("the certificate is that of the VM {vm}, and not a host's")),
            None if self.roles.contains(&role) => Ok(()),
            None => Err(format!("the certificate of {} lacks the role {role}", self.host())),
        }
    }

    /// Returns the whole days until the certificate expires. If fewer than 90 are left, fails with
    /// a message that says how to renew it.
    pub fn check_expiry(&self) -> Result<u64, String> {
        let left = self.expires.duration_since(SystemTime::now());
        let problem = match left.map(|left| left.as_secs() / DAY.as_secs()) {
            Ok(days @ EXPIRY_WARNING_DAYS..) => return Ok(days),
            Ok(days) => format!("expires in {days} days"),
            Err(_) => "has expired".into(),
        };
        Err(format!(
            "the certificate of {} {problem}; run `brickvm certificates DIR --renew`, and copy the new cert.pem here",
            self.host()
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Tls;

    const TAG_GENERALIZED_TIME: u8 = 0x18;

    #[test]
    fn both_forms_of_a_time_are_read() {
        for (tag, text, seconds) in [
            (TAG_UTC_TIME, "700101000000Z", 0),
            (TAG_UTC_TIME, "280229123456Z", 1_835_440_496),
            (TAG_GENERALIZED_TIME, "21000301000000Z", 4_107_542_400),
        ] {
            let expected = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds);
            assert_eq!(parse_time((tag, text.as_bytes())), Some(expected), "{text}");
        }
    }

    #[test]
    fn a_certificate_that_is_cut_or_damaged_anywhere_causes_no_panic() {
        let (_folder, [host]) = crate::testing::hosts(["::1"]);
        let der =
            Tls::read_certificates(&host.folder().join(Tls::CERTIFICATE)).unwrap()[0].to_vec();
        assert_eq!(Certificate::parse(&der).unwrap().names, ["::1"]);
        for offset in 0..der.len() {
            assert_eq!(Certificate::parse(&der[..offset]), None);
            for byte in [0, b'0', b'9', ONE_BYTE_LENGTH, TWO_BYTE_LENGTH, 0xff] {
                Certificate::parse(&[&der[..offset], &[byte], &der[offset + 1..]].concat());
            }
        }
    }
}
