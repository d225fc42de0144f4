//! The routes for projects, tokens, events and the audit log.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::{StatusCode, Uri};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::controller::Leader;
use crate::http::request::{ADMINS, ApiResult, Caller, ErrorResponses, VIEWERS, parse_query};
use crate::{Entry, Name, Project, ProjectView, TokenSpec};

pub(super) fn routes() -> OpenApiRouter<Arc<Leader>> {
    OpenApiRouter::new()
        .routes(routes!(list_projects))
        .routes(routes!(put_project, remove_project))
        .routes(routes!(list_tokens, issue_token))
        .routes(routes!(revoke_token))
        .routes(routes!(who_am_i))
        .routes(routes!(list_events))
        .routes(routes!(read_audit_log))
}

/// Lists the projects.
#[utoipa::path(get, path = "/v1/projects", responses((status = 200, body = [ProjectView]), ErrorResponses))]
async fn list_projects(caller: Caller) -> ApiResult<Json<Vec<ProjectView>>> {
    caller.run(VIEWERS, |rack, token| Ok(rack.describe_projects(token))).await.map(Json)
}

/// Creates a project, or replaces its limits. Growth beyond a new quota is taken back, but
/// guaranteed memory is not.
#[utoipa::path(put, path = "/v1/projects/{name}", params(("name" = String, Path)), request_body = Project, responses((status = 204, description = "Done."), ErrorResponses))]
async fn put_project(mut caller: Caller, body: Body) -> ApiResult<StatusCode> {
    let (project, name) = (caller.read_json(body).await?, caller.name()?);
    caller
        .run(ADMINS, |rack, _| rack.put_project(name, project))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// Removes a project that has no VMs, checkpoints, shared segments or tokens.
#[utoipa::path(delete, path = "/v1/projects/{name}", params(("name" = String, Path)), responses((status = 204, description = "Done."), ErrorResponses))]
async fn remove_project(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller.run(ADMINS, |rack, _| rack.remove_project(&name?)).await.map(|()| StatusCode::NO_CONTENT)
}

/// Lists the tokens.
#[utoipa::path(get, path = "/v1/tokens", responses((status = 200, body = [TokenSpec]), ErrorResponses))]
async fn list_tokens(caller: Caller) -> ApiResult<Json<Vec<TokenSpec>>> {
    caller.run(ADMINS, |rack, _| Ok(rack.tokens())).await.map(Json)
}

/// A new token.
#[derive(Serialize, ToSchema)]
struct Issued {
    /// The token's secret, which is never shown again.
    token: String,
}

/// Creates a token.
#[utoipa::path(post, path = "/v1/tokens", request_body = TokenSpec, responses((status = 201, body = Issued), ErrorResponses))]
async fn issue_token(mut caller: Caller, body: Body) -> ApiResult<(StatusCode, Json<Issued>)> {
    let spec = caller.read_json(body).await?;
    Ok((
        StatusCode::CREATED,
        Json(Issued { token: caller.run(ADMINS, |rack, _| rack.issue(spec)).await? }),
    ))
}

/// Revokes a token at once.
#[utoipa::path(delete, path = "/v1/tokens/{name}", params(("name" = String, Path)), responses((status = 204, description = "Done."), ErrorResponses))]
async fn revoke_token(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller.run(ADMINS, |rack, _| rack.revoke(&name?)).await.map(|()| StatusCode::NO_CONTENT)
}

/// Shows the name, the role and the project of the request's own token.
#[utoipa::path(get, path = "/v1/token", responses((status = 200, body = TokenSpec), ErrorResponses))]
async fn who_am_i(caller: Caller) -> ApiResult<Json<TokenSpec>> {
    caller.run(VIEWERS, |_, token| Ok(token.clone())).await.map(Json)
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct EventQuery {
    /// Only the events about this.
    subject: Option<Name>,
    /// Only so many of the latest.
    limit: Option<usize>,
}

/// Lists the last 1,000 events, oldest first.
#[utoipa::path(get, path = "/v1/events", params(EventQuery), responses((status = 200, body = [Entry]), ErrorResponses))]
async fn list_events(caller: Caller, uri: Uri) -> ApiResult<Json<Vec<Entry>>> {
    let query = parse_query::<EventQuery>(&uri);
    caller
        .run(VIEWERS, |rack, token| {
            query.map(|query| rack.events(token, query.subject.as_ref(), query.limit))
        })
        .await
        .map(Json)
}

/// Lists the last 10,000 requests for changes, granted or not, oldest first.
#[utoipa::path(get, path = "/v1/audit", responses((status = 200, body = [Entry]), ErrorResponses))]
async fn read_audit_log(caller: Caller) -> ApiResult<Json<Vec<Entry>>> {
    caller.run(ADMINS, |rack, _| Ok(rack.audit_log())).await.map(Json)
}
