//! The HTTP server in front of the controller: its REST API and its dashboard.
//!
//! | Module | Job |
//! |---|---|
//! | `request` | Authenticates requests, parses their bodies, and maps errors to statuses |
//! | `routes` | The routes under `/v1` |
//! | `dashboard` | The static files of the web page |
//! | `terminal`, `charts` | Render a console and a VM's history for that page |

mod charts;
mod dashboard;
mod request;
mod routes;
pub(crate) mod terminal;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;

use axum::extract::State;
use axum::http::{Method, Uri};
use axum::routing::get;
use axum::serve::ListenerExt;
use axum::{Extension, Json, Router};
use net::{Certificate, Tls};
use rest::metrics::{self, MetricFamilies};
use tokio_rustls::TlsAcceptor;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{ComponentsBuilder, Info, OpenApiBuilder};
use utoipa_axum::router::OpenApiRouter;

use crate::controller::{Leader, RequestError};
use crate::{Error, Result};
use request::{ALL_ROLES, ApiResult, Caller, REQUEST_TIMEOUT, TlsPeer, VIEWERS};

/// Enough connections for every brick of a large rack, and as many again for users.
const MAX_CONNECTIONS: usize = 20_000;

/// An HTTP server that is bound to its address, but does not serve yet.
pub(crate) struct Server {
    listener: TcpListener,
    tls: Option<Tls>,
    url: String,
}

/// Returns the metrics that the caller's token may see. A standby knows no tokens, and tells only of itself.
async fn read_metrics(caller: Caller) -> ApiResult<metrics::Response> {
    let leader = caller.leader.clone();
    let (mut families, leads) =
        match caller.run(VIEWERS, |rack, token| Ok(rack.metrics(token))).await {
            Err(RequestError::Standby(_)) => (MetricFamilies::default(), false),
            families => (families?, true),
        };
    families.add("controller_leader", "Whether this controller leads.", leads.into());
    let version = vec![("version", crate::VERSION.into())];
    families.add_labelled("controller_info", "The controller's version.", [(version, 1.0)]);
    families.add_certificate(leader.settings().tls.as_ref());
    Ok(families.into_response())
}

/// Builds all routes: the API, its OpenAPI document, the health check, the metrics and the dashboard.
fn router(leader: Arc<Leader>) -> Router {
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let document = OpenApiBuilder::new()
        .info(Info::new("brickvm's rack", crate::VERSION))
        .components(Some(ComponentsBuilder::new().security_scheme("token", bearer).build()))
        .security(Some([SecurityRequirement::new("token", [""; 0])]));
    let (router, specification) =
        OpenApiRouter::with_openapi(document.build()).merge(routes::all()).split_for_parts();
    let not_found = async |caller: Caller, method: Method, uri: Uri| {
        let cause =
            format!("there is no route {method} {}; GET /openapi.json lists them", uri.path());
        caller.run(ALL_ROLES, |_, _| Err::<(), _>(RequestError::NotFound(cause))).await
    };
    let health = async |State(leader): State<Arc<Leader>>| {
        request::run_blocking(move || leader.check()).await
    };
    router
        .route("/openapi.json", get(async || Json(specification)))
        .route("/health", get(health))
        .route(
            "/leader",
            get(async |State(leader): State<Arc<Leader>>| Json(leader.other_leader())),
        )
        .route("/metrics", get(read_metrics))
        .merge(dashboard::routes())
        .method_not_allowed_fallback(not_found)
        .fallback(not_found)
        .with_state(leader)
}

/// Accepts connections for ever, and serves each with `router`, over TLS if there is `tls`.
async fn serve(listener: tokio::net::TcpListener, tls: Option<Tls>, router: Router) {
    // A client's idle connections end sooner than this, so that none is closed as it is used again.
    let idle_timeout = Some(2 * REQUEST_TIMEOUT);
    let serve_connection = |stream| {
        let (tls, router) = (tls.clone(), router.clone());
        async move {
            let Some(tls) = tls else {
                return rest::http::serve_connection(stream, router, idle_timeout).await;
            };
            let handshake = TlsAcceptor::from(tls.optional_auth_server_config()).accept(stream);
            if let Ok(Ok(stream)) = tokio::time::timeout(REQUEST_TIMEOUT, handshake).await {
                let chain = stream.get_ref().1.peer_certificates();
                let certificate = chain.and_then(Certificate::from_chain);
                let client = Extension(Arc::new(TlsPeer { tls, certificate }));
                // This wraps the router as a whole, where `layer` alone would copy each of its routes.
                let router = Router::new().fallback_service(router).layer(client);
                rest::http::serve_connection(stream, router, idle_timeout).await;
            }
        }
    };
    rest::http::accept(
        listener.tap_io(|stream| _ = stream.set_nodelay(true)),
        MAX_CONNECTIONS,
        serve_connection,
    )
    .await;
}

impl Server {
    /// Binds `address`. Beyond loopback, this fails unless there is `tls` or `insecure` is set.
    pub(crate) fn bind(address: SocketAddr, tls: Option<&Tls>, insecure: bool) -> Result<Self> {
        let tls = tls.cloned();
        let bind = || {
            if tls.is_none() && !insecure && !address.ip().is_loopback() {
                return Err(io::Error::other(
                    "tokens would cross the network in clear text; pass --tls DIR, or --insecure",
                ));
            }
            let listener = TcpListener::bind(address)?;
            listener.set_nonblocking(true)?;
            let url = format!(
                "http{}://{}",
                if tls.is_some() { "s" } else { "" },
                listener.local_addr()?
            );
            Ok(Self { listener, tls, url })
        };
        bind().map_err(|cause| Error::Listen {
            address: address.to_string(),
            cause: cause.to_string(),
        })
    }

    pub(crate) fn url(&self) -> &str {
        &self.url
    }

    /// Starts to serve the API of `leader`, on a new thread.
    pub(crate) fn serve(self, leader: Arc<Leader>) -> Result<()> {
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        let runtime = runtime
            .enable_all()
            .max_blocking_threads(16)
            .thread_name("api")
            .build()
            .map_err(Error::Thread)?;
        let listener = runtime
            .block_on(async { tokio::net::TcpListener::from_std(self.listener) })
            .map_err(Error::Thread)?;
        crate::os::spawn("api", move || runtime.block_on(serve(listener, self.tls, router(leader))))
    }
}
