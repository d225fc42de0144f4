//! Drives, network interfaces and the entropy device.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use crate::exchange::{Body, Fault, Id, Monitor, Outcome, Outcomes, command, refuse};

fn same_id(in_path: &str, in_body: &str) -> Result<(), Fault> {
    let differ = || {
        Fault::new(format!(
            "the id in the path is {in_path:?}, and the one in the body {in_body:?}"
        ))
    };
    (in_path == in_body).then_some(()).ok_or_else(differ)
}

/// Puts `new` in the place of the item that is the `same`, or else at the end.
fn replace<T>(items: &mut Vec<T>, new: T, same: impl Fn(&T, &T) -> bool) {
    match items.iter_mut().find(|item| same(item, &new)) {
        Some(item) => *item = new,
        None => items.push(new),
    }
}

/// Clients send an empty object for no limit.
fn limits(limiter: Option<&Value>) -> bool {
    limiter.is_some_and(|limiter| {
        limiter.as_object().is_none_or(|buckets| !buckets.values().all(Value::is_null))
    })
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
enum CacheType {
    /// The guest cannot flush.
    Unsafe,
    /// The guest's flushes reach the disk.
    Writeback,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct Drive {
    drive_id: String,
    /// A raw image or a block device.
    #[schema(value_type = String)]
    path_on_host: PathBuf,
    is_root_device: bool,
    is_read_only: Option<bool>,
    partuuid: Option<String>,
    /// `Writeback` if it is left out.
    cache_type: Option<CacheType>,
    /// Only `Sync`.
    io_engine: Option<String>,
    /// Not supported.
    rate_limiter: Option<Value>,
    /// Not supported.
    socket: Option<String>,
}

impl From<vmm::Drive> for Drive {
    fn from(drive: vmm::Drive) -> Self {
        Self {
            drive_id: drive.id,
            path_on_host: drive.path,
            is_root_device: drive.root,
            is_read_only: Some(drive.read_only),
            partuuid: drive.partuuid,
            cache_type: Some(if drive.no_flush { CacheType::Unsafe } else { CacheType::Writeback }),
            io_engine: Some("Sync".into()),
            rate_limiter: None,
            socket: None,
        }
    }
}

/// Adds or replaces a drive, before the VM starts.
#[utoipa::path(put, path = "/drives/{drive_id}", params(("drive_id" = String, Path)), request_body = Drive, responses(Outcomes))]
pub(super) async fn put_drive(vmm: Monitor, Id(id): Id, Body(body): Body<Drive>) -> Outcome {
    same_id(&id, &body.drive_id)?;
    refuse([
        ("an io_engine other than Sync", body.io_engine.is_some_and(|engine| engine != "Sync")),
        ("rate_limiter", limits(body.rate_limiter.as_ref())),
        ("a vhost-user socket", body.socket.is_some()),
    ])?;
    let mut drive = vmm::Drive::default();
    (drive.id, drive.path, drive.partuuid) = (id, body.path_on_host, body.partuuid);
    (drive.root, drive.read_only) = (body.is_root_device, body.is_read_only == Some(true));
    drive.no_flush = body.cache_type == Some(CacheType::Unsafe);
    command(vmm, |vmm| {
        vmm.configure(|config| replace(&mut config.drives, drive, |a, b| a.id == b.id))
    })
    .await
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct NetworkInterface {
    iface_id: String,
    /// A tap, which must exist when the VM starts.
    host_dev_name: String,
    /// A random one if it is left out.
    guest_mac: Option<String>,
    /// Not supported.
    #[serde(skip_serializing)]
    mtu: Option<u16>,
    /// Not supported.
    rx_rate_limiter: Option<Value>,
    /// Not supported.
    tx_rate_limiter: Option<Value>,
}

impl From<vmm::NetworkInterface> for NetworkInterface {
    fn from(card: vmm::NetworkInterface) -> Self {
        let (iface_id, host_dev_name, guest_mac) = (card.id, card.tap, Some(card.mac.to_string()));
        Self {
            iface_id,
            host_dev_name,
            guest_mac,
            mtu: None,
            rx_rate_limiter: None,
            tx_rate_limiter: None,
        }
    }
}

/// Adds or replaces a network interface, before the VM starts.
#[utoipa::path(put, path = "/network-interfaces/{iface_id}", params(("iface_id" = String, Path)), request_body = NetworkInterface, responses(Outcomes))]
pub(super) async fn put_network_interface(
    vmm: Monitor,
    Id(id): Id,
    Body(body): Body<NetworkInterface>,
) -> Outcome {
    same_id(&id, &body.iface_id)?;
    refuse([
        ("mtu", body.mtu.is_some()),
        ("rx_rate_limiter", limits(body.rx_rate_limiter.as_ref())),
        ("tx_rate_limiter", limits(body.tx_rate_limiter.as_ref())),
    ])?;
    let mut card = vmm::NetworkInterface::default();
    (card.id, card.tap) = (id, body.host_dev_name);
    card.mac = body.guest_mac.map_or(Ok(card.mac), |mac| mac.parse())?;
    command(vmm, |vmm| {
        vmm.configure(|config| replace(&mut config.networks, card, |a, b| a.id == b.id))
    })
    .await
}

#[derive(Default, Serialize, Deserialize, ToSchema)]
pub(super) struct EntropyDevice {
    /// Not supported.
    rate_limiter: Option<Value>,
}

/// Adds virtio-rng, before the VM starts.
#[utoipa::path(put, path = "/entropy", request_body = EntropyDevice, responses(Outcomes))]
pub(super) async fn put_entropy(vmm: Monitor, Body(body): Body<EntropyDevice>) -> Outcome {
    refuse([("rate_limiter", limits(body.rate_limiter.as_ref()))])?;
    command(vmm, |vmm| vmm.configure(|config| config.entropy = true)).await
}
