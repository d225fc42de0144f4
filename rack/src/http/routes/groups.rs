//! The routes for groups.

use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::http::StatusCode;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::controller::Leader;
use crate::http::request::{ApiResult, Caller, ErrorResponses, OPERATORS, VIEWERS};
use crate::{GroupChange, GroupSpec, GroupView};

pub(super) fn routes() -> OpenApiRouter<Arc<Leader>> {
    OpenApiRouter::new().routes(routes!(list_groups, create_group)).routes(routes!(
        show_group,
        change_group,
        delete_group
    ))
}

/// Lists the groups.
#[utoipa::path(get, path = "/v1/groups", responses((status = 200, body = [GroupView]), ErrorResponses))]
async fn list_groups(caller: Caller) -> ApiResult<Json<Vec<GroupView>>> {
    caller.run(VIEWERS, |rack, token| Ok(rack.describe_groups(token))).await.map(Json)
}

/// Shows one group.
#[utoipa::path(get, path = "/v1/groups/{name}", params(("name" = String, Path)), responses((status = 200, body = GroupView), ErrorResponses))]
async fn show_group(caller: Caller) -> ApiResult<Json<GroupView>> {
    let name = caller.name();
    caller.run(VIEWERS, |rack, token| rack.describe_group(token, &name?)).await.map(Json)
}

/// Creates a group, whose members then start.
#[utoipa::path(post, path = "/v1/groups", request_body = GroupSpec, responses((status = 201, body = GroupView), ErrorResponses))]
async fn create_group(mut caller: Caller, body: Body) -> ApiResult<(StatusCode, Json<GroupView>)> {
    let spec: GroupSpec = caller.read_json(body).await?;
    let name = spec.name.clone();
    let view = caller.run(OPERATORS, move |rack, token| {
        rack.create_group(token, spec).and_then(|()| rack.describe_group(token, &name))
    });
    Ok((StatusCode::CREATED, Json(view.await?)))
}

/// Changes a group's bounds or thresholds.
#[utoipa::path(patch, path = "/v1/groups/{name}", params(("name" = String, Path)), request_body = GroupChange, responses((status = 200, body = GroupView), ErrorResponses))]
async fn change_group(mut caller: Caller, body: Body) -> ApiResult<Json<GroupView>> {
    let (change, name) = (caller.read_json(body).await?, caller.name()?);
    let view = caller.run(OPERATORS, move |rack, token| {
        rack.change_group(token, &name, &change).and_then(|()| rack.describe_group(token, &name))
    });
    view.await.map(Json)
}

/// Deletes a group with its members, at once. Its checkpoint stays.
#[utoipa::path(delete, path = "/v1/groups/{name}", params(("name" = String, Path)), responses((status = 202, description = "Begun."), ErrorResponses))]
async fn delete_group(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller
        .run(OPERATORS, |rack, token| rack.delete_group(token, &name?))
        .await
        .map(|()| StatusCode::ACCEPTED)
}
