//! What every route does with a request: authenticate it, parse its body, and map errors to
//! statuses.

use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::body::{Body, to_bytes};
use axum::extract::{FromRequestParts, Query};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use net::{Certificate, Tls};
use rest::Fault;
use serde::de::DeserializeOwned;
use utoipa::IntoResponses;

use crate::controller::{Leader, Rack, RequestError};
use crate::{Name, Role, TokenSpec};

/// The time limit for a TLS handshake, and for receiving the body of a request.
pub(super) const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// The maximum size of a user's request, in bytes.
const MAX_BODY: usize = 64 << 10;
/// The maximum size of a heartbeat, which describes every VMM or lease of a brick.
const MAX_HEARTBEAT: usize = 8 << 20;
/// The maximum length of a request's description in the audit log.
const MAX_DESCRIPTION: usize = 1000;

pub(super) const ALL_ROLES: &[Role] = &[Role::Viewer, Role::Operator, Role::Admin, Role::Brick];
pub(super) const VIEWERS: &[Role] = &[Role::Viewer, Role::Operator, Role::Admin];
pub(super) const OPERATORS: &[Role] = &[Role::Operator, Role::Admin];
pub(super) const ADMINS: &[Role] = &[Role::Admin];

pub(super) type ApiResult<T> = Result<T, RequestError>;

/// Describes each kind of [`RequestError`] in the OpenAPI document.
#[derive(IntoResponses)]
#[expect(dead_code, reason = "only its description is used")]
pub(super) enum ErrorResponses {
    /// The request is malformed, or a value is out of range.
    #[response(status = 400)]
    Invalid(Fault),
    /// The request has no valid token.
    #[response(status = 401)]
    Unauthenticated(Fault),
    /// The token or the certificate does not permit the request.
    #[response(status = 403)]
    Forbidden(Fault),
    /// The object does not exist, or is not visible to the token.
    #[response(status = 404)]
    NotFound(Fault),
    /// The request conflicts with the current state, or a resource has run out.
    #[response(status = 409)]
    Conflict(Fault),
    /// The store has failed, and the change may or may not have been made.
    #[response(status = 500)]
    Uncertain(Fault),
    /// This controller is not the leader, and has done nothing.
    #[response(status = 503)]
    Standby(Fault),
}

impl IntoResponse for RequestError {
    fn into_response(self) -> Response {
        let fault = Json(Fault { fault_message: self.to_string() });
        let status = match self {
            Self::Unauthenticated => {
                return (StatusCode::UNAUTHORIZED, [(header::WWW_AUTHENTICATE, "Bearer")], fault)
                    .into_response();
            }
            Self::Invalid(_) => StatusCode::BAD_REQUEST,
            Self::Forbidden(_) => StatusCode::FORBIDDEN,
            Self::NotFound(_) => StatusCode::NOT_FOUND,
            Self::Conflict(_) => StatusCode::CONFLICT,
            Self::Uncertain(_) => StatusCode::INTERNAL_SERVER_ERROR,
            Self::Standby(_) => StatusCode::SERVICE_UNAVAILABLE,
        };
        (status, fault).into_response()
    }
}

/// Runs `work` on the blocking pool, so that waiting for the store stalls no other connection.
pub(super) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> ApiResult<T> + Send + 'static,
) -> ApiResult<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| RequestError::Uncertain(crate::Error::Invalid(error.to_string())))?
}

/// Parses the query of `uri`.
pub(super) fn parse_query<T: DeserializeOwned>(uri: &Uri) -> ApiResult<T> {
    Query::try_from_uri(uri)
        .map(|Query(query)| query)
        .map_err(|error| RequestError::Invalid(error.body_text()))
}

/// Returns a request's body for the audit log. User data often holds secrets, so it is left out.
fn describe_body(bytes: &[u8]) -> String {
    let mut json =
        serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes))
            .unwrap_or(serde_json::Value::Null);
    match json.as_object_mut().and_then(|fields| fields.remove("user_data")) {
        Some(_) => json.to_string(),
        None => String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_DESCRIPTION)]).into(),
    }
}

/// The TLS peer of a connection, which is attached to each of its requests.
pub(super) struct TlsPeer {
    pub(super) tls: Tls,
    /// The certificate that the peer presented in its handshake, if any.
    pub(super) certificate: Option<Certificate>,
}

impl TlsPeer {
    /// Returns the certificate that a brick must present, or fails if it is missing or revoked.
    /// This is checked for each request, because a connection can outlast a revocation.
    pub(super) fn brick_certificate(&self) -> ApiResult<Certificate> {
        let cause = match &self.certificate {
            None => "a brick must show its certificate; give it --tls DIR",
            Some(certificate) if self.tls.has_revoked(certificate) => {
                "its certificate has been revoked"
            }
            Some(certificate) => return Ok(certificate.clone()),
        };
        Err(RequestError::Forbidden(cause.into()))
    }
}

/// The bearer token and the path of a request. The token is verified each time that it is used.
#[derive(Clone)]
pub(super) struct Caller {
    pub(super) leader: Arc<Leader>,
    pub(super) secret: String,
    path: String,
    /// The text for the audit log, or `None` if the request only reads.
    description: Option<String>,
}

impl FromRequestParts<Arc<Leader>> for Caller {
    type Rejection = RequestError;

    async fn from_request_parts(parts: &mut Parts, leader: &Arc<Leader>) -> ApiResult<Self> {
        let value = parts
            .headers
            .get(header::AUTHORIZATION)
            .and_then(|value| value.to_str().ok()?.split_once(' '));
        let (_, secret) = value
            .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
            .ok_or(RequestError::Unauthenticated)?;
        let path = parts.uri.path().to_owned();
        let description = (![Method::GET, Method::HEAD].contains(&parts.method))
            .then(|| format!("{} {path}", parts.method));
        Ok(Self { leader: leader.clone(), secret: secret.trim().to_owned(), path, description })
    }
}

impl Caller {
    /// Returns the same caller, for a step of the request that the audit log need not show.
    pub(super) fn unaudited(&self) -> Self {
        Self { description: None, ..self.clone() }
    }

    /// Parses the `NAME` in a path of the form `/v1/COLLECTION/NAME`.
    pub(super) fn name(&self) -> ApiResult<Name> {
        self.path.split('/').nth(3).unwrap_or_default().parse().map_err(RequestError::Invalid)
    }

    /// Reads and parses the JSON `body`, but only once the token has been verified. An empty body
    /// stands for `{}`.
    pub(super) async fn read_json<T: DeserializeOwned>(&mut self, body: Body) -> ApiResult<T> {
        let is_brick =
            self.unaudited().run(ALL_ROLES, |_, caller| Ok(caller.role == Role::Brick)).await?;
        let limit = if is_brick { MAX_HEARTBEAT } else { MAX_BODY };
        let Ok(Ok(bytes)) = tokio::time::timeout(REQUEST_TIMEOUT, to_bytes(body, limit)).await
        else {
            return Err(RequestError::Invalid(format!(
                "a body may have {limit} bytes, and must arrive within {REQUEST_TIMEOUT:?}"
            )));
        };
        if let Some(description) =
            self.description.as_mut().filter(|_| !bytes.is_empty() && !is_brick)
        {
            *description = format!("{description} {}", describe_body(&bytes));
        }
        let bytes = if bytes.is_empty() { b"{}" } else { &bytes[..] };
        // Unknown fields are allowed in heartbeats, because a brick may be of a later release.
        let parsed = if is_brick {
            serde_json::from_slice(bytes).map_err(|error| error.to_string())
        } else {
            rest::parse_json(bytes)
        };
        parsed.map_err(|cause| {
            RequestError::Invalid(format!("the request's body is invalid: {cause}"))
        })
    }

    /// Runs `work` on the leader and commits its changes. Fails unless the token has one of
    /// `roles`.
    pub(super) async fn run<T: Send + 'static>(
        self,
        roles: &'static [Role],
        work: impl FnOnce(&mut Rack, &TokenSpec) -> ApiResult<T> + Send + 'static,
    ) -> ApiResult<T> {
        let description = self.description.map(|text| text.chars().take(MAX_DESCRIPTION).collect());
        run_blocking(move || self.leader.serve(&self.secret, roles, description, work)).await
    }
}
