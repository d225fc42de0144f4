//! A host's certificate, and the authority whose other certificates it believes.

use std::fmt::Display;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientCertVerifierBuilder, WebPkiClientVerifier};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// Why a certificate or a key cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("cannot use {path:?} for TLS: {cause}")]
pub struct TlsError {
    path: PathBuf,
    cause: String,
}

fn at<E: Display>(path: &Path) -> impl Fn(E) -> TlsError {
    |cause| TlsError { path: path.to_owned(), cause: cause.to_string() }
}

/// What makes TCP connections mutual TLS 1.3, at either end.
#[derive(Clone, Debug)]
pub struct Tls {
    folder: PathBuf,
    pub(super) client: Arc<ClientConfig>,
    pub(super) server: Arc<ServerConfig>,
    public_server: Arc<ServerConfig>,
}

impl Tls {
    /// The file that has the authority's certificate, or those of several.
    pub const AUTHORITY: &str = "ca.pem";
    /// The one that has this host's chain of certificates.
    pub const CERTIFICATE: &str = "cert.pem";
    /// The one that has its private key.
    pub const KEY: &str = "key.pem";

    /// Reads those three PEM files in `folder`.
    pub fn load(folder: &Path) -> Result<Self, TlsError> {
        let [authority, chain, path] =
            [Self::AUTHORITY, Self::CERTIFICATE, Self::KEY].map(|name| folder.join(name));
        let mut roots = RootCertStore::empty();
        Self::certificates(&authority)?
            .into_iter()
            .try_for_each(|it| roots.add(it))
            .map_err(at(&authority))?;
        let (roots, chain) = (Arc::new(roots), Self::certificates(&chain)?);
        let key = PrivateKeyDer::from_pem_file(&path).map_err(at(&path))?;
        if path.metadata().map_err(at(&path))?.permissions().mode() & 0o007 != 0 {
            return Err(at(&path)("every user has access to it; mend that with `chmod o=`"));
        }

        let (provider, versions) = (Self::provider(), [&rustls::version::TLS13]);
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_protocol_versions(&versions)
            .and_then(|it| {
                it.with_root_certificates(roots.clone())
                    .with_client_auth_cert(chain.clone(), key.clone_key())
            })
            .map_err(at(&path))?;
        client.resumption = Resumption::disabled();
        let server = |clients: ClientCertVerifierBuilder| {
            let clients = clients.build().map_err(at(&authority))?;
            let mut server = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&versions)
                .and_then(|it| {
                    it.with_client_cert_verifier(clients)
                        .with_single_cert(chain.clone(), key.clone_key())
                })
                .map_err(at(&path))?;
            server.send_tls13_tickets = 0;
            Ok(Arc::new(server))
        };
        let clients = WebPkiClientVerifier::builder_with_provider(roots, provider.clone());
        Ok(Self {
            folder: path::absolute(folder).map_err(at(folder))?,
            client: client.into(),
            server: server(clients.clone())?,
            public_server: server(clients.allow_unauthenticated())?,
        })
    }

    /// Where it was loaded from.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// For a server that also takes clients that show no certificate at all.
    pub fn public_server(&self) -> Arc<ServerConfig> {
        self.public_server.clone()
    }

    /// The certificates in a PEM file, which must have some.
    pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, TlsError> {
        let all =
            CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let all = Some(all.map_err(at(path))?).filter(|all| !all.is_empty());
        all.ok_or_else(|| at(path)("it has no certificate in PEM format"))
    }

    /// The cryptography, with the cipher that is fastest on a page first.
    #[allow(
        deprecated,
        reason = "it lacks post-quantum key exchange, but builds in seconds with cc alone"
    )]
    pub fn provider() -> Arc<CryptoProvider> {
        let mut provider = rustls::crypto::ring::default_provider();
        provider
            .cipher_suites
            .sort_by_key(|it| it.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
        provider.into()
    }
}
