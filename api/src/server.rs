//! The HTTP server of a VMM's REST API, and of a brick's metrics. It binds the socket, and builds
//! the router and its OpenAPI document.

use std::io;
use std::os::fd::OwnedFd;
use std::path::{self, Path};
use std::pin::Pin;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::http::{Method, StatusCode, Uri};
use axum::routing::get;
use axum::{Json, Router};
use net::{Endpoint, ListenError, Listener, Tls};
use remote_mem::BrickStatus;
use rest::{Fault, http};
use tokio::net::{TcpListener, UnixListener};
use utoipa::openapi::{Info, OpenApiBuilder};
use utoipa_axum::router::OpenApiRouter;
use vmm::Vmm;

use crate::handler::DEFAULT_MAX_BODY;
use crate::{metrics, routes};

const MAX_CONNECTIONS: usize = 256;
/// How long a TCP client may take to send a request's headers.
const TCP_HEADER_TIMEOUT: Duration = Duration::from_secs(20);

/// Why the API cannot be served.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum ServerError {
    #[error("{0}; each VMM needs a socket path of its own, in a folder that it can write")]
    Listen(ListenError),
    #[error("cannot serve the API: {0}")]
    Io(#[from] io::Error),
}

// With `#[from]` the cause would be the error's source too, and be printed twice.
impl From<ListenError> for ServerError {
    fn from(cause: ListenError) -> Self {
        Self::Listen(cause)
    }
}

/// An HTTP server for the REST API of one VMM, or for the metrics of a brick. Dropping it removes
/// its socket file, if it has one.
pub struct Server {
    listener: Listener,
}

impl Server {
    /// Binds a Unix socket at `path` that only this user can open. Clients that connect wait until
    /// [`Self::serve`] is called.
    pub fn bind(path: &Path) -> Result<Self, ServerError> {
        // In a deep folder, only the relative path fits in `sun_path`.
        let absolute = Endpoint::Unix(path::absolute(path)?);
        let url = absolute.check_length().map_or(Endpoint::Unix(path.to_owned()), |()| absolute);
        Ok(Self { listener: Listener::bind(&url, false)? })
    }

    /// Starts a thread that serves the API of `vmm`. `max_body` replaces the default limit on the
    /// size of a request's body, in bytes.
    pub fn serve(&self, vmm: Arc<Vmm>, max_body: Option<usize>) -> Result<(), ServerError> {
        self.start(router(vmm, max_body.unwrap_or(DEFAULT_MAX_BODY)))
    }

    /// Starts a thread that serves a brick's `GET /metrics` on `listener`. Once `status` returns
    /// `None`, the response is 410 Gone. With `tls`, the metrics include the certificate's expiry.
    pub fn for_brick(
        listener: Listener,
        tls: Option<Tls>,
        status: impl Fn() -> Option<BrickStatus> + Clone + Send + Sync + 'static,
    ) -> Result<Self, ServerError> {
        let server = Self { listener };
        let get_metrics = async move || {
            status().map(|status| metrics::of_brick(&status, tls.as_ref())).ok_or(StatusCode::GONE)
        };
        server.start(Router::new().route("/metrics", get(get_metrics)))?;
        Ok(server)
    }

    /// Serves `router` on a new thread, which has a Tokio runtime of its own.
    fn start(&self, router: Router) -> Result<(), ServerError> {
        let socket = self.listener.socket().try_clone()?;
        socket.set_nonblocking(true)?;
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .thread_name("api")
            .build()?;
        let socket = OwnedFd::from(socket);
        // Tokio's listeners register with the runtime that is current.
        let runtime_guard = runtime.enter();
        let serve: Pin<Box<dyn Future<Output = ()> + Send>> =
            if matches!(self.listener.endpoint(), Endpoint::Unix(_)) {
                // Only the socket's owner can connect, so an idle connection has no timeout.
                let handle = move |stream| http::serve_connection(stream, router.clone(), None);
                Box::pin(http::accept(
                    UnixListener::from_std(socket.into())?,
                    MAX_CONNECTIONS,
                    handle,
                ))
            } else {
                let handle = move |stream| {
                    http::serve_connection(stream, router.clone(), Some(TCP_HEADER_TIMEOUT))
                };
                Box::pin(http::accept(
                    TcpListener::from_std(socket.into())?,
                    MAX_CONNECTIONS,
                    handle,
                ))
            };
        drop(runtime_guard);
        thread::Builder::new().name("api".into()).spawn(move || runtime.block_on(serve))?;
        Ok(())
    }
}

/// Returns the VMM's routes, with their OpenAPI descriptions.
fn documented_routes() -> OpenApiRouter<Arc<Vmm>> {
    let document =
        OpenApiBuilder::new().info(Info::new("brickvm", env!("CARGO_PKG_VERSION"))).build();
    OpenApiRouter::with_openapi(document).merge(routes::all())
}

/// Builds the VMM's router. A Firecracker route that brickvm lacks is rejected by its feature's
/// name.
fn router(vmm: Arc<Vmm>, max_body: usize) -> Router {
    let unsupported = async |method: Method, uri: Uri| {
        let feature = match uri.path().split('/').collect::<Vec<_>>()[..] {
            [_, "cpu-config"] => "a CPU template".into(),
            [_, "pmem", ..] => "pmem".into(),
            [_, "balloon", "hinting", ..] => "free page hinting".into(),
            _ => format!("{method} {}", uri.path()),
        };
        Fault::new(format!(
            "{feature} is not supported by brickvm; GET /openapi.json lists what is"
        ))
    };
    Router::from(documented_routes())
        // The document is built on demand, because it is large and seldom requested.
        .route("/openapi.json", get(async || Json(documented_routes().into_openapi())))
        .fallback(unsupported)
        .method_not_allowed_fallback(unsupported)
        .layer(DefaultBodyLimit::max(max_body))
        .with_state(vmm)
}
