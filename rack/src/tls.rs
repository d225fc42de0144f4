//! Certificates and keys in PEM files, for both ends of a connection.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use ureq::tls::{Certificate, ClientCert, PrivateKey, RootCerts, TlsConfig};

use crate::{Error, Result};

/// A chain of certificates, and its private key.
#[derive(Clone, Debug)]
pub struct Identity {
    certificates: PathBuf,
    key: PathBuf,
}

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, but builds in seconds with cc alone"
)]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path)
        .and_then(Iterator::collect::<std::result::Result<Vec<_>, _>>);
    let all = Some(all.map_err(Error::file(path))?).filter(|all| !all.is_empty());
    all.ok_or_else(|| Error::file(path)("it has no certificate in PEM format"))
}

fn for_ureq(path: &Path) -> Result<Vec<Certificate<'static>>> {
    Ok(certificates(path)?.iter().map(|it| Certificate::from_der(it).to_owned()).collect())
}

impl Identity {
    /// The files are read when it is used.
    pub fn new(certificates: PathBuf, key: PathBuf) -> Self {
        Self { certificates, key }
    }

    pub(crate) fn server(&self) -> Result<Arc<ServerConfig>> {
        let key = PrivateKeyDer::from_pem_file(&self.key).map_err(Error::file(&self.key))?;
        let chain = certificates(&self.certificates)?;
        ServerConfig::builder_with_provider(provider())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(chain, key))
            .map(Arc::new)
            .map_err(Error::file(&self.key))
    }

    fn client(&self) -> Result<ClientCert> {
        let pem = std::fs::read(&self.key).map_err(Error::file(&self.key))?;
        let key = PrivateKey::from_pem(&pem).map_err(Error::file(&self.key))?;
        Ok(ClientCert::new_with_certs(&for_ureq(&self.certificates)?, key))
    }
}

/// Whom a client believes, and who it says that it is.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Trust {
    /// The authorities that may vouch for the server, in the place of the web's.
    pub authorities: Option<PathBuf>,
    /// For a server that asks.
    pub identity: Option<Identity>,
}

impl Trust {
    /// An HTTP client whose calls give up after `timeout`.
    pub(crate) fn agent(&self, timeout: Duration) -> Result<ureq::Agent> {
        let roots = self.authorities.as_deref().map(for_ureq).transpose()?;
        let tls = TlsConfig::builder()
            .unversioned_rustls_crypto_provider(provider())
            .root_certs(roots.map_or(RootCerts::WebPki, |roots| RootCerts::new_with_certs(&roots)))
            .client_cert(self.identity.as_ref().map(Identity::client).transpose()?);
        // Tokens go to the address that was given, and nowhere else.
        let config =
            ureq::Agent::config_builder().proxy(None).max_redirects(0).tls_config(tls.build());
        Ok(config.http_status_as_error(false).timeout_global(Some(timeout)).build().into())
    }
}
