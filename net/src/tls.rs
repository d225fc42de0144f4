//! Loads a host's certificate, key, trusted authorities and revocation list from a folder, and
//! builds rustls configurations from them.
//!
//! The files are read again for every handshake, so that a renewal or a revocation needs no
//! restart.

use std::collections::BTreeSet;
use std::fmt::{self, Display};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;
use std::{fs, io};

use parking_lot::Mutex;
use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::Certificate;
use crate::certificate::DAY;
use crate::revocation::{PeerList, TlsPeer};
use crate::verifier::Verifier;

/// The length of a SHA-256 in hexadecimal.
const FINGERPRINT_LENGTH: usize = 64;

/// Why a certificate or a key cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {path:?} for TLS: {cause}")]
pub struct TlsError {
    path: PathBuf,
    cause: String,
}

/// Returns a function for `map_err` that blames the file at `path`.
fn error_at<E: Display>(path: &Path) -> impl Fn(E) -> TlsError {
    |cause| TlsError { path: path.to_owned(), cause: cause.to_string() }
}

/// The contents of the files in a TLS folder.
#[derive(PartialEq)]
pub(crate) struct TlsFiles {
    pub(crate) authority: String,
    pub(crate) chain: String,
    pub(crate) key: String,
    pub(crate) revoked: String,
}

impl TlsFiles {
    fn read(folder: &Path) -> Result<Self, TlsError> {
        let read = |name| {
            let path = folder.join(name);
            match fs::read(&path) {
                // A link whose target is out of reach does not mean that no host is revoked.
                Err(error)
                    if error.kind() == io::ErrorKind::NotFound
                        && name == Tls::REVOKED
                        && !path.is_symlink() =>
                {
                    Ok(String::new())
                }
                bytes => Ok(String::from_utf8_lossy(&bytes.map_err(error_at(&path))?).into_owned()),
            }
        };
        Ok(Self {
            authority: read(Tls::AUTHORITY)?,
            chain: read(Tls::CERTIFICATE)?,
            key: read(Tls::KEY)?,
            revoked: read(Tls::REVOKED)?,
        })
    }
}

fn parse_certificates(pem: &[u8], path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
    let certificates = CertificateDer::pem_slice_iter(pem)
        .collect::<Result<Vec<_>, _>>()
        .map_err(error_at(path))?;
    if certificates.is_empty() {
        return Err(error_at(path)("it has no certificate in PEM format"));
    }
    Ok(certificates)
}

/// Parses a revocation list. Each line has a key's fingerprint, and then the host's name as a
/// comment.
pub(crate) fn parse_revoked(text: &str) -> Result<BTreeSet<String>, String> {
    let check = |word: &str| {
        let is_valid =
            word.len() == FINGERPRINT_LENGTH && word.bytes().all(|byte| byte.is_ascii_hexdigit());
        if !is_valid {
            return Err(format!("{word:?} is no key's fingerprint"));
        }
        Ok(word.to_ascii_lowercase())
    };
    text.lines().filter_map(|line| line.split_whitespace().next()).map(check).collect()
}

/// One version of the files, and the rustls configurations that were built from it.
pub(crate) struct LoadedConfig {
    pub(crate) files: TlsFiles,
    pub(crate) certificate: Certificate,
    pub(crate) client: Arc<ClientConfig>,
    pub(crate) server: Arc<ServerConfig>,
    optional_auth_server: Arc<ServerConfig>,
    revoked: BTreeSet<String>,
}

impl LoadedConfig {
    fn new(files: TlsFiles, folder: &Path) -> Result<Self, TlsError> {
        let [authority_path, chain_path, key_path, revoked_path] =
            [Tls::AUTHORITY, Tls::CERTIFICATE, Tls::KEY, Tls::REVOKED]
                .map(|name| folder.join(name));
        let mut roots = RootCertStore::empty();
        parse_certificates(files.authority.as_bytes(), &authority_path)?
            .into_iter()
            .try_for_each(|root| roots.add(root))
            .map_err(error_at(&authority_path))?;
        let chain = parse_certificates(files.chain.as_bytes(), &chain_path)?;
        let certificate = Certificate::from_chain(&chain)
            .ok_or("it is malformed")
            .map_err(error_at(&chain_path))?;
        let key =
            PrivateKeyDer::from_pem_slice(files.key.as_bytes()).map_err(error_at(&key_path))?;
        let key_mode = key_path.metadata().map_err(error_at(&key_path))?.permissions().mode();
        if key_mode & libc::S_IRWXO != 0 {
            return Err(error_at(&key_path)(
                "every user has access to it; mend that with `chmod o=`",
            ));
        }
        let revoked = parse_revoked(&files.revoked).map_err(error_at(&revoked_path))?;

        let (provider, versions) = (Tls::provider(), [&rustls::version::TLS13]);
        let verifier = Verifier::new(roots.into(), revoked, provider.clone())
            .map_err(error_at(&authority_path))?;
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)
            .and_then(|builder| {
                builder
                    .dangerous()
                    .with_custom_certificate_verifier(Arc::new(verifier.clone()))
                    .with_client_auth_cert(chain.clone(), key.clone_key())
            })
            .map_err(error_at(&key_path))?;
        client.resumption = Resumption::disabled();
        let server = |is_client_auth_optional| {
            let mut clients = verifier.clone();
            clients.is_client_auth_optional = is_client_auth_optional;
            let mut server = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&versions)
                .and_then(|builder| {
                    builder
                        .with_client_cert_verifier(Arc::new(clients))
                        .with_single_cert(chain.clone(), key.clone_key())
                })
                .map_err(error_at(&key_path))?;
            server.send_tls13_tickets = 0;
            Ok(Arc::new(server))
        };
        Ok(Self {
            files,
            certificate,
            client: client.into(),
            server: server(false)?,
            optional_auth_server: server(true)?,
            revoked: verifier.revoked,
        })
    }

    /// Whether the host of `peer` is on this version of the revocation list.
    pub(crate) fn has_revoked(&self, peer: &Certificate) -> bool {
        !self.revoked.is_empty() && self.revoked.contains(&peer.fingerprint())
    }
}

/// The state that the clones of a [`Tls`] share.
struct State {
    loaded: Arc<LoadedConfig>,
    /// The last warning that was logged, and when. An unchanged warning is repeated once a day.
    warning: Option<(String, Instant)>,
}

/// The credentials for mutual TLS 1.3, as a client or as a server. Clones share their state.
#[derive(Clone)]
pub struct Tls {
    folder: PathBuf,
    state: Arc<Mutex<State>>,
    /// The outgoing connections that were made with these credentials.
    servers: PeerList,
}

impl fmt::Debug for Tls {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.debug_tuple("Tls").field(&self.folder).finish()
    }
}

impl Tls {
    /// The file that has the authority's certificate, or those of several.
    pub const AUTHORITY: &str = "ca.pem";
    /// The file that has this host's chain of certificates.
    pub const CERTIFICATE: &str = "cert.pem";
    /// The file that has this host's private key.
    pub const KEY: &str = "key.pem";
    /// The file that lists the revoked hosts. It is optional.
    pub const REVOKED: &str = "revoked.txt";

    /// Loads the credentials in `folder`. Fails if a required file is missing, if a file is
    /// malformed, or if every user has access to the key.
    pub fn load(folder: &Path) -> Result<Self, TlsError> {
        let loaded = LoadedConfig::new(TlsFiles::read(folder)?, folder)?.into();
        Ok(Self {
            folder: path::absolute(folder).map_err(error_at(folder))?,
            state: Arc::new(State { loaded, warning: None }.into()),
            servers: PeerList::default(),
        })
    }

    /// Returns the configuration, after reloading the files if they have changed. While they cannot
    /// be used, as in the middle of a copy, the last valid ones stay in use.
    pub(crate) fn current(&self) -> Arc<LoadedConfig> {
        let mut state = self.state.lock();
        let reloaded = TlsFiles::read(&self.folder).and_then(|files| {
            if files != state.loaded.files {
                state.loaded = LoadedConfig::new(files, &self.folder)?.into();
                log::info!("has reloaded the certificates in {:?}", self.folder);
            }
            Ok(())
        });
        let stale = reloaded.map_err(|error| format!("{error}; the earlier files stay in use"));
        let problems = [stale.err(), state.loaded.certificate.check_expiry().err()];
        let warning = Vec::from_iter(problems.into_iter().flatten()).join("; ");
        if !warning.is_empty()
            && state
                .warning
                .as_ref()
                .is_none_or(|(last, time)| *last != warning || time.elapsed() > DAY)
        {
            log::warn!("{warning}");
            state.warning = Some((warning, Instant::now()));
        }
        state.loaded.clone()
    }

    /// Closes the connections in `peers` whose peers are on the current revocation list. Returns
    /// whether any connections remain.
    pub(crate) fn close_revoked(&self, peers: &PeerList) -> bool {
        let config = self.current();
        peers.close_revoked(|peer| config.has_revoked(peer))
    }

    /// Arranges for an outgoing connection to be closed if its `server` is revoked.
    pub(crate) fn watch_server(&self, server: TlsPeer) -> io::Result<()> {
        let tls = self.clone();
        self.servers.add_and_poll(server, move || tls.close_revoked(&tls.servers))
    }

    /// Fails if the files can no longer be read, so that no renewal or revocation would arrive.
    pub fn check_readable(&self) -> Result<(), TlsError> {
        TlsFiles::read(&self.folder).map(drop)
    }

    /// Returns the absolute path of the folder that the credentials were loaded from.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Returns the certificate that the next handshake will present.
    pub fn certificate(&self) -> Certificate {
        self.current().certificate.clone()
    }

    /// Whether the host of `peer` is on the current revocation list.
    pub fn has_revoked(&self, peer: &Certificate) -> bool {
        self.current().has_revoked(peer)
    }

    /// Returns the configuration of a server that also accepts clients without a certificate. Call
    /// this for each handshake, so that renewals and revocations take effect.
    pub fn optional_auth_server_config(&self) -> Arc<ServerConfig> {
        self.current().optional_auth_server.clone()
    }

    /// Reads the certificates in a PEM file. Fails if it has none.
    pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
        parse_certificates(&fs::read(path).map_err(error_at(path))?, path)
    }

    /// Returns the `ring` crypto provider, preferring AES-128-GCM, the fastest cipher for a page.
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange, but builds in seconds with cc alone"
    )]
    pub fn provider() -> Arc<CryptoProvider> {
        let mut provider = rustls::crypto::ring::default_provider();
        provider
            .cipher_suites
            .sort_by_key(|suite| suite.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
        provider.into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::hosts;

    #[test]
    fn a_reload_that_fails_does_not_hide_an_expiry() {
        let (_folder, [host]) = hosts(["a"]);
        fs::remove_file(host.folder().join(Tls::KEY)).unwrap();
        host.current();
        let (warning, _) = host.state.lock().warning.clone().unwrap();
        assert!(warning.contains("stay in use") && warning.contains("--renew"), "{warning}");
    }

    #[test]
    fn a_broken_link_is_not_taken_for_an_empty_list_of_revoked_hosts() {
        let (_folder, [host]) = hosts(["a"]);
        let list = host.folder().join(Tls::REVOKED);
        fs::remove_file(&list).unwrap();
        assert!(Tls::load(host.folder()).is_ok());
        std::os::unix::fs::symlink("missing", list).unwrap();
        assert!(Tls::load(host.folder()).is_err());
    }
}
