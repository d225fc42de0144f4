//! The routes for bricks and their networks, and the heartbeats.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Path;
use axum::http::StatusCode;
use axum::routing::post;
use axum::{Extension, Json};
use serde::Deserialize;
use serde::de::IntoDeserializer;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::controller::{BrickAction, Leader, RequestError};
use crate::http::request::{
    ADMINS, ApiResult, Caller, ErrorResponses, TlsPeer, VIEWERS, run_blocking,
};
use crate::messages::HeartbeatReply;
use crate::{BrickView, Move, Name, Network, NetworkView};

pub(super) fn routes() -> OpenApiRouter<Arc<Leader>> {
    OpenApiRouter::new()
        .routes(routes!(list_bricks))
        .routes(routes!(show_brick, remove_brick))
        .routes(routes!(act_on_brick))
        .routes(routes!(rebalance))
        .routes(routes!(consolidate))
        .routes(routes!(list_networks))
        .routes(routes!(put_network, remove_network))
        .route("/v1/heartbeats", post(heartbeat))
}

/// Lists the bricks.
#[utoipa::path(get, path = "/v1/bricks", responses((status = 200, body = [BrickView]), ErrorResponses))]
async fn list_bricks(caller: Caller) -> ApiResult<Json<Vec<BrickView>>> {
    caller.run(VIEWERS, |rack, _| Ok(rack.describe_bricks())).await.map(Json)
}

/// Shows one brick.
#[utoipa::path(get, path = "/v1/bricks/{name}", params(("name" = String, Path)), responses((status = 200, body = BrickView), ErrorResponses))]
async fn show_brick(caller: Caller) -> ApiResult<Json<BrickView>> {
    let name = caller.name();
    caller.run(VIEWERS, |rack, _| rack.describe_brick(&name?)).await.map(Json)
}

/// Removes a brick that is empty and sends no heartbeats.
#[utoipa::path(delete, path = "/v1/bricks/{name}", params(("name" = String, Path)), responses((status = 204, description = "Done."), ErrorResponses))]
async fn remove_brick(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller.run(ADMINS, |rack, _| rack.remove_brick(&name?)).await.map(|()| StatusCode::NO_CONTENT)
}

/// Drains a brick, puts it back in use, switches its power, or declares it dead.
#[utoipa::path(post, path = "/v1/bricks/{name}/{action}", params(("name" = String, Path), ("action" = inline(BrickAction), Path)), responses((status = 202, description = "Begun."), ErrorResponses))]
async fn act_on_brick(
    caller: Caller,
    Path((_, action)): Path<(String, String)>,
) -> ApiResult<StatusCode> {
    let action = BrickAction::deserialize(action.into_deserializer());
    let action =
        action.map_err(|error: serde::de::value::Error| RequestError::NotFound(error.to_string()));
    let name = caller.name();
    caller
        .run(ADMINS, |rack, _| rack.act_on_brick(&name?, action?))
        .await
        .map(|()| StatusCode::ACCEPTED)
}

/// Starts the migrations that even out the compute bricks' load.
#[utoipa::path(post, path = "/v1/rebalance", responses((status = 200, body = [Move]), ErrorResponses))]
async fn rebalance(caller: Caller) -> ApiResult<Json<Vec<Move>>> {
    caller.run(ADMINS, |rack, _| Ok(rack.rebalance(0.0))).await.map(Json)
}

/// Starts to empty and power off as many bricks as possible, and returns their names.
#[utoipa::path(post, path = "/v1/consolidate", responses((status = 200, body = [Name]), ErrorResponses))]
async fn consolidate(caller: Caller) -> ApiResult<Json<Vec<Name>>> {
    caller.run(ADMINS, |rack, _| rack.consolidate()).await.map(Json)
}

/// Lists the managed networks.
#[utoipa::path(get, path = "/v1/networks", responses((status = 200, body = [NetworkView]), ErrorResponses))]
async fn list_networks(caller: Caller) -> ApiResult<Json<Vec<NetworkView>>> {
    caller.run(VIEWERS, |rack, _| Ok(rack.describe_networks())).await.map(Json)
}

/// Has the rack manage addresses on the bridge `name`, or replaces them. VMs that exist keep what they have.
#[utoipa::path(put, path = "/v1/networks/{name}", params(("name" = String, Path)), request_body = Network, responses((status = 204, description = "Done."), ErrorResponses))]
async fn put_network(mut caller: Caller, body: Body) -> ApiResult<StatusCode> {
    let (network, name) = (caller.read_json(body).await?, caller.name()?);
    caller
        .run(ADMINS, move |rack, _| rack.put_network(name, network))
        .await
        .map(|()| StatusCode::NO_CONTENT)
}

/// Stops managing a network in which no address is in use.
#[utoipa::path(delete, path = "/v1/networks/{name}", params(("name" = String, Path)), responses((status = 204, description = "Done."), ErrorResponses))]
async fn remove_network(caller: Caller) -> ApiResult<StatusCode> {
    let name = caller.name();
    caller.run(ADMINS, |rack, _| rack.remove_network(&name?)).await.map(|()| StatusCode::NO_CONTENT)
}

/// Handles a brick's heartbeat as a long poll: the reply is sent as soon as the brick's desired
/// state changes, or else in time for the next heartbeat.
async fn heartbeat(
    mut caller: Caller,
    client: Option<Extension<Arc<TlsPeer>>>,
    body: Body,
) -> ApiResult<Json<HeartbeatReply>> {
    let heartbeat = caller.read_json(body).await?;
    let handle_heartbeat = move || {
        let certificate = client.map(|client| client.brick_certificate()).transpose()?;
        caller.leader.handle_heartbeat(&caller.secret, heartbeat, certificate.as_ref())
    };
    let (mut replies, wait) = run_blocking(handle_heartbeat).await?;
    if let Ok(Err(_)) = tokio::time::timeout(wait, replies.changed()).await {
        return Err(RequestError::Standby("it has just lost the lead".into()));
    }
    Ok(Json(replies.borrow().clone()))
}
