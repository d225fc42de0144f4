//! The TLS configuration of the HTTP clients for controllers and for etcd. It comes from PEM files,
//! which are reloaded when they change.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use net::Tls;
use parking_lot::Mutex;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::sign::CertifiedKey;
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use crate::{Error, Result};

/// The files of a client's certificate chain and private key.
#[derive(Clone, Debug)]
pub struct ClientIdentity {
    certificates: PathBuf,
    key: PathBuf,
}

/// Reads the certificates in the PEM file at `path`, in the form that ureq takes.
fn read_certificates(path: &Path) -> Result<Vec<Certificate<'static>>> {
    Ok(Tls::read_certificates(path)?
        .iter()
        .map(|der| Certificate::from_der(der).to_owned())
        .collect())
}

impl ClientIdentity {
    /// Remembers the two paths. The files are read only when a client is created or reloaded.
    pub fn new(certificates: PathBuf, key: PathBuf) -> Self {
        Self { certificates, key }
    }

    /// Reads both files, and fails unless the key belongs to the certificate.
    fn load_client_cert(&self) -> Result<ClientCert> {
        let pem = std::fs::read(&self.key).map_err(Error::file(&self.key))?;
        let key = PrivateKey::from_pem(&pem).map_err(Error::file(&self.key))?;
        // ureq panics if the key and the certificate do not match, as during a renewal they may
        // not.
        let der = PrivateKeyDer::from_pem_slice(&pem).map_err(Error::file(&self.key))?;
        CertifiedKey::from_der(Tls::read_certificates(&self.certificates)?, der, &Tls::provider())
            .map_err(Error::file(&self.key))?;
        Ok(ClientCert::new_with_certs(&read_certificates(&self.certificates)?, key))
    }
}

/// The certificate authorities that a client trusts, and the certificate that it presents.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ClientTls {
    /// A PEM file of the authorities that may sign the server's certificate. The default is the
    /// web's public roots.
    pub authorities: Option<PathBuf>,
    /// The certificate to present to a server that asks for one.
    pub identity: Option<ClientIdentity>,
}

impl From<&Tls> for ClientTls {
    fn from(host: &Tls) -> Self {
        let [authority, chain, key] =
            [Tls::AUTHORITY, Tls::CERTIFICATE, Tls::KEY].map(|name| host.folder().join(name));
        Self { authorities: Some(authority), identity: Some(ClientIdentity::new(chain, key)) }
    }
}

impl ClientTls {
    /// Creates an HTTP client whose calls give up after `timeout`. Fails if a file is unusable.
    pub(crate) fn agent(&self, timeout: Duration) -> Result<ReloadingAgent> {
        let loaded = Arc::new((self.file_contents(), self.load(timeout)?).into());
        Ok(ReloadingAgent { config_files: self.clone(), timeout, loaded })
    }

    fn file_contents(&self) -> FileContents {
        let own = self.identity.iter().flat_map(|identity| [&identity.certificates, &identity.key]);
        own.chain(&self.authorities).map(|path| std::fs::read(path).ok()).collect()
    }

    /// Creates an HTTP client from the files as they are now.
    fn load(&self, timeout: Duration) -> Result<ureq::Agent> {
        let roots = self.authorities.as_deref().map(read_certificates).transpose()?;
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(Tls::provider())
            .root_certs(roots.map_or(RootCerts::WebPki, |roots| RootCerts::new_with_certs(&roots)))
            .client_cert(self.identity.as_ref().map(ClientIdentity::load_client_cert).transpose()?);
        // Tokens go to the address that was given, and nowhere else.
        let config =
            ureq::Agent::config_builder().proxy(None).max_redirects(0).tls_config(tls.build());
        Ok(config.http_status_as_error(false).timeout_global(Some(timeout)).build().into())
    }
}

/// The bytes of each file of a [`ClientTls`], or `None` for a file that cannot be read.
type FileContents = Vec<Option<Vec<u8>>>;

/// An HTTP client that reloads its certificates when their files change.
#[derive(Clone)]
pub(crate) struct ReloadingAgent {
    config_files: ClientTls,
    timeout: Duration,
    loaded: Arc<Mutex<(FileContents, ureq::Agent)>>,
}

impl ReloadingAgent {
    /// Returns the client for the files as they are now, or for the last usable version of them.
    pub(crate) fn current(&self) -> ureq::Agent {
        let (known, agent) = &mut *self.loaded.lock();
        let file_contents = self.config_files.file_contents();
        if file_contents != *known {
            *known = file_contents;
            match self.config_files.load(self.timeout) {
                Ok(reloaded) => *agent = reloaded,
                Err(error) => log::warn!("{error}; the earlier files stay in use"),
            }
        }
        agent.clone()
    }
}

#[cfg(test)]
impl ReloadingAgent {
    /// Puts `agent` in the place of the current client.
    pub(crate) fn replace(&self, agent: ureq::Agent) {
        self.loaded.lock().1 = agent;
    }
}
