//! Firecracker's routes for the metadata service.

use std::net::Ipv4Addr;

use axum::Json;
use axum::http::StatusCode;
use rest::Fault;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use vmm::{MmdsSettings, Vmm};

use crate::handler::{CommandResponses, CommandResult, JsonBody, SharedVmm, run_command};

/// The address at which EC2 has its own metadata service.
const DEFAULT_ADDRESS: Ipv4Addr = Ipv4Addr::new(169, 254, 169, 254);

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
enum MmdsVersion {
    V1,
    /// Each request needs a session token.
    V2,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct MmdsConfig {
    /// `V1` if it is left out.
    version: Option<MmdsVersion>,
    /// The ids of the network interfaces through which the guest reaches the service.
    network_interfaces: Vec<String>,
    /// A link-local address, and 169.254.169.254 if it is left out.
    #[schema(value_type = Option<String>)]
    ipv4_address: Option<Ipv4Addr>,
    /// Whether responses are in EC2's text format even if the guest asks for JSON.
    imds_compat: Option<bool>,
}

impl From<MmdsSettings> for MmdsConfig {
    fn from(settings: MmdsSettings) -> Self {
        Self {
            version: Some(if settings.needs_token { MmdsVersion::V2 } else { MmdsVersion::V1 }),
            network_interfaces: settings.interfaces,
            ipv4_address: Some(settings.address),
            imds_compat: Some(settings.imds_compat),
        }
    }
}

/// Offers the metadata service to the guest, before the VM starts.
#[utoipa::path(put, path = "/mmds/config", request_body = MmdsConfig, responses(CommandResponses))]
pub(super) async fn put_mmds_config(
    vmm: SharedVmm,
    JsonBody(body): JsonBody<MmdsConfig>,
) -> CommandResult {
    if body.network_interfaces.is_empty() {
        return Err(Fault::new("`network_interfaces` must name at least one"));
    }
    let settings = MmdsSettings {
        interfaces: body.network_interfaces,
        address: body.ipv4_address.unwrap_or(DEFAULT_ADDRESS),
        needs_token: body.version == Some(MmdsVersion::V2),
        imds_compat: body.imds_compat == Some(true),
    };
    run_command(vmm, |vmm| vmm.configure(|config| config.mmds = Some(settings))).await
}

/// Applies `change` to the metadata of `vmm`. Fails, and changes nothing, if the result is too large.
pub fn change_metadata(vmm: &Vmm, change: impl FnOnce(&mut Value)) -> Result<(), Fault> {
    let mut document = vmm.metadata().document.lock();
    let (mut changed, limit) = (document.clone(), vmm.settings().max_metadata_size);
    change(&mut changed);
    if changed.to_string().len() > limit {
        return Err(Fault::new(format!(
            "the metadata may have {limit} bytes, or --mmds-size-limit"
        )));
    }
    *document = changed;
    Ok(())
}

/// Returns the metadata.
#[utoipa::path(get, path = "/mmds", responses((status = 200, body = Value)))]
pub(super) async fn get_mmds(vmm: SharedVmm) -> Json<Value> {
    Json(vmm.metadata().document.lock().clone())
}

/// Replaces the metadata.
#[utoipa::path(put, path = "/mmds", request_body = Value, responses(CommandResponses))]
pub(super) async fn put_mmds(vmm: SharedVmm, JsonBody(body): JsonBody<Value>) -> CommandResult {
    change_metadata(&vmm, |document| *document = body).map(|()| StatusCode::NO_CONTENT)
}

/// Changes the metadata by a JSON merge patch (RFC 7396).
#[utoipa::path(patch, path = "/mmds", request_body = Value, responses(CommandResponses))]
pub(super) async fn patch_mmds(vmm: SharedVmm, JsonBody(body): JsonBody<Value>) -> CommandResult {
    change_metadata(&vmm, |document| json_patch::merge(document, &body))
        .map(|()| StatusCode::NO_CONTENT)
}
