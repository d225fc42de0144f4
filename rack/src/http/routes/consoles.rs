//! The routes for guests' consoles: those of users, and the one by which agents relay them.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::http::{StatusCode, Uri};
use axum::routing::post;
use axum::{Extension, Json};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::controller::{ConsoleSlice, Leader, RequestError};
use crate::http::request::{
    ApiResult, Caller, ErrorResponses, OPERATORS, TlsPeer, VIEWERS, parse_query, run_blocking,
};
use crate::http::terminal::Screen;
use crate::messages::{Base64, ConsoleReply, ConsoleReport};
use crate::{ConsoleText, Role};

/// The longest that a request waits for output. It is less than the time for which a console stays attached.
const MAX_WAIT: Duration = Duration::from_secs(5);

pub(super) fn routes() -> OpenApiRouter<Arc<Leader>> {
    OpenApiRouter::new()
        .routes(routes!(read_console, type_on_console))
        .routes(routes!(show_screen))
        .route("/v1/consoles", post(relay))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct ConsoleQuery {
    /// The position up to which the client has the output.
    from: Option<u64>,
    /// How long to wait if there is nothing after `from`, up to 5,000.
    wait_ms: Option<u64>,
}

/// Waits as the query in `uri` asks. Then returns the output after its position, or with `is_whole` all of it.
async fn read(caller: Caller, uri: &Uri, is_whole: bool) -> ApiResult<ConsoleSlice> {
    let slice = |from| {
        let name = caller.name();
        caller.clone().run(VIEWERS, move |rack, token| rack.read_console(token, &name?, from))
    };
    let query = parse_query::<ConsoleQuery>(uri);
    let from = query.as_ref().ok().and_then(|query| query.from).unwrap_or(0);
    let mut first = slice(from).await?;
    let wait = Duration::from_millis(query?.wait_ms.unwrap_or(0)).min(MAX_WAIT);
    if first.bytes.is_empty() && first.end == from {
        let _ = tokio::time::timeout(wait, first.changes.changed()).await;
    }
    slice(if is_whole { 0 } else { from }).await
}

/// Returns a VM's console output: the last 128 KiB, from all of its boots and hosts.
#[utoipa::path(get, path = "/v1/vms/{name}/console", params(("name" = String, Path), ConsoleQuery), responses((status = 200, body = ConsoleText), ErrorResponses))]
async fn read_console(caller: Caller, uri: Uri) -> ApiResult<Json<ConsoleText>> {
    let ConsoleSlice { bytes, end, .. } = read(caller, &uri, false).await?;
    Ok(Json(ConsoleText { data: Base64(bytes).into(), end }))
}

/// Returns what a terminal of 80 by 24 characters would show of that output, with its scrollback.
#[utoipa::path(get, path = "/v1/vms/{name}/screen", params(("name" = String, Path), ConsoleQuery), responses((status = 200, body = Screen), ErrorResponses))]
async fn show_screen(caller: Caller, uri: Uri) -> ApiResult<Json<Screen>> {
    let ConsoleSlice { bytes, end, .. } = read(caller, &uri, true).await?;
    run_blocking(move || Ok(Json(Screen::replay(&bytes, end)))).await
}

/// Input for a console.
#[derive(Deserialize, ToSchema)]
struct Keys {
    /// The bytes, in Base64.
    #[schema(value_type = String)]
    data: Base64,
}

/// Types on a running VM's console.
#[utoipa::path(post, path = "/v1/vms/{name}/console", params(("name" = String, Path)), request_body = Keys, responses((status = 204, description = "Done."), ErrorResponses))]
async fn type_on_console(caller: Caller, body: Body) -> ApiResult<StatusCode> {
    let (Keys { data }, name) = (caller.unaudited().read_json(body).await?, caller.name()?);
    match caller
        .unaudited()
        .run(OPERATORS, move |rack, token| rack.type_on_console(token, &name, &data.0))
        .await
    {
        Ok(()) => Ok(StatusCode::NO_CONTENT),
        // A refusal is audited like any other, without the keys, which may be a password.
        Err(refusal) => caller.run(OPERATORS, |_, _| Err(refusal)).await,
    }
}

/// Handles an agent's console output as a long poll, whose reply has the input.
async fn relay(
    caller: Caller,
    client: Option<Extension<Arc<TlsPeer>>>,
    body: Body,
) -> ApiResult<Json<ConsoleReply>> {
    let report: ConsoleReport = caller.unaudited().read_json(body).await?;
    let host = report.name.clone();
    let received = caller.unaudited().run(&[Role::Brick], move |rack, _| {
        rack.receive_output(
            &report,
            client.map(|client| client.brick_certificate()).transpose()?.as_ref(),
        )
    });
    let (mut wakeups, hold) = received.await?;
    if let Ok(Err(_)) = tokio::time::timeout(hold, wakeups.changed()).await {
        return Err(RequestError::Standby("it has just lost the lead".into()));
    }
    caller.unaudited().run(&[Role::Brick], move |rack, _| Ok(Json(rack.console_reply(&host)))).await
}
