//! The routes for drives, network interfaces, vsock, the entropy device and the serial port.

use std::path::PathBuf;

use disk_path::DiskFormat;
use rest::Fault;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use vmm::{DeviceId, RateLimit, RunState};

use super::rate_limiter::RateLimiter;
use crate::handler::{
    CommandResponses, CommandResult, JsonBody, PathId, SharedVmm, reject_unsupported, run_command,
};
use crate::nonblocking;

/// Fails if the id in a request's path differs from the id in its body.
pub(super) fn check_same_id(in_path: &str, in_body: &str) -> Result<(), Fault> {
    if in_path != in_body {
        return Err(Fault::new(format!(
            "the id in the path is {in_path:?}, and the one in the body {in_body:?}"
        )));
    }
    Ok(())
}

/// Replaces the first item that matches `new`, or appends `new` if none does.
pub(super) fn upsert<T>(items: &mut Vec<T>, new: T, matches: impl Fn(&T, &T) -> bool) {
    match items.iter_mut().find(|item| matches(item, &new)) {
        Some(item) => *item = new,
        None => items.push(new),
    }
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
enum CacheType {
    /// The guest cannot flush.
    Unsafe,
    /// The guest's flushes reach the disk.
    Writeback,
}

/// Accepted for compatibility with Firecracker. Both engines keep several requests in flight.
#[derive(Serialize, Deserialize, ToSchema)]
enum IoEngine {
    Sync,
    Async,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct Drive {
    pub(super) drive_id: String,
    /// An image, a block device or an NBD URL. Give either this or `socket`.
    #[schema(value_type = Option<String>)]
    path_on_host: Option<PathBuf>,
    /// `raw` or `qcow2`. If it is left out, `qcow2` for a path that ends in `.qcow2`, and for a
    /// qcow2 image that has no backing file.
    #[schema(value_type = Option<String>)]
    #[serde(skip_serializing_if = "Option::is_none")]
    format: Option<DiskFormat>,
    is_root_device: bool,
    is_read_only: Option<bool>,
    partuuid: Option<String>,
    /// `Writeback` if it is left out.
    cache_type: Option<CacheType>,
    io_engine: Option<IoEngine>,
    rate_limiter: Option<RateLimiter>,
    /// The Unix socket of a vhost-user-blk back end.
    #[schema(value_type = Option<String>)]
    socket: Option<PathBuf>,
    /// Whether the disk bypasses the host's page cache, like QEMU's `cache=none`.
    #[serde(skip_serializing_if = "Option::is_none")]
    direct: Option<bool>,
    /// From 1 to 16, and 1 if it is left out.
    #[serde(skip_serializing_if = "Option::is_none")]
    num_queues: Option<u16>,
    /// The drive's place in the firmware's boot order, in which the lowest comes first.
    #[serde(skip_serializing_if = "Option::is_none")]
    boot_index: Option<u32>,
}

impl From<vmm::Drive> for Drive {
    fn from(drive: vmm::Drive) -> Self {
        let is_builtin = !drive.vhost_user;
        let (path_on_host, socket) =
            if is_builtin { (Some(drive.path), None) } else { (None, Some(drive.path)) };
        Self {
            drive_id: drive.id,
            path_on_host,
            format: drive.format,
            is_root_device: drive.root,
            is_read_only: is_builtin.then_some(drive.read_only),
            partuuid: drive.partuuid,
            cache_type: Some(if drive.no_flush { CacheType::Unsafe } else { CacheType::Writeback }),
            io_engine: is_builtin.then_some(IoEngine::Sync),
            rate_limiter: RateLimiter::from_config(drive.limit),
            socket,
            direct: drive.direct.then_some(true),
            num_queues: drive.queues,
            boot_index: drive.boot_index,
        }
    }
}

/// Adds or replaces a drive before the VM starts, or plugs a new one afterwards.
#[utoipa::path(put, path = "/drives/{drive_id}", params(("drive_id" = String, Path)), request_body = Drive, responses(CommandResponses))]
pub(super) async fn put_drive(
    vmm: SharedVmm,
    PathId(id): PathId,
    JsonBody(body): JsonBody<Drive>,
) -> CommandResult {
    check_same_id(&id, &body.drive_id)?;
    let mut drive = vmm::Drive::default();
    RateLimiter::apply(body.rate_limiter, &mut drive.limit);
    drive.id = id;
    drive.root = body.is_root_device;
    drive.read_only = body.is_read_only == Some(true);
    drive.partuuid = body.partuuid;
    drive.format = body.format;
    drive.no_flush = body.cache_type == Some(CacheType::Unsafe);
    drive.direct = body.direct == Some(true);
    drive.queues = body.num_queues;
    drive.boot_index = body.boot_index;
    drive.vhost_user = body.socket.is_some();
    if drive.vhost_user
        && (drive.read_only
            || drive.format.is_some()
            || drive.direct
            || drive.queues.is_some()
            || drive.limit != RateLimit::default())
    {
        return Err(Fault::new(
            "with a `socket`, `is_read_only`, `format`, `direct`, `num_queues` and `rate_limiter` are the back end's to set",
        ));
    }
    drive.path = body
        .path_on_host
        .xor(body.socket)
        .ok_or(Fault::new("give one of `path_on_host` and `socket`"))?;
    run_command(vmm, |vmm| match vmm.state() {
        RunState::Idle => {
            vmm.configure(|config| upsert(&mut config.drives, drive, |a, b| a.id == b.id))
        }
        _ => vmm.plug_drive(drive),
    })
    .await
}

/// Unplugs a drive, and waits until the guest has given it up.
#[utoipa::path(delete, path = "/drives/{drive_id}", params(("drive_id" = String, Path)), responses(CommandResponses))]
pub(super) async fn delete_drive(vmm: SharedVmm, PathId(id): PathId) -> CommandResult {
    run_command(vmm, |vmm| vmm.unplug(&DeviceId::Drive(id))).await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct PartialDrive {
    drive_id: String,
    /// The path of another disk, or the current path if the disk has been resized.
    #[schema(value_type = Option<String>)]
    path_on_host: Option<PathBuf>,
    rate_limiter: Option<RateLimiter>,
}

/// Changes a running VM's drive.
#[utoipa::path(patch, path = "/drives/{drive_id}", params(("drive_id" = String, Path)), request_body = PartialDrive, responses(CommandResponses))]
pub(super) async fn patch_drive(
    vmm: SharedVmm,
    PathId(id): PathId,
    JsonBody(body): JsonBody<PartialDrive>,
) -> CommandResult {
    check_same_id(&id, &body.drive_id)?;
    run_command(vmm, move |vmm| {
        vmm.change_drive(&id, body.path_on_host, |limit| {
            RateLimiter::apply(body.rate_limiter, limit)
        })
    })
    .await
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct NetworkInterface {
    pub(super) iface_id: String,
    /// The name of a tap device, which must exist when the VM starts.
    host_dev_name: String,
    /// The guest's MAC address. A random one is chosen if it is left out.
    guest_mac: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    mtu: Option<u16>,
    /// The number of pairs of queues, from 1 to 16. More than 1 needs a tap with `multi_queue`.
    #[serde(skip_serializing_if = "Option::is_none")]
    num_queues: Option<u16>,
    rx_rate_limiter: Option<RateLimiter>,
    tx_rate_limiter: Option<RateLimiter>,
}

impl From<vmm::NetworkInterface> for NetworkInterface {
    fn from(nic: vmm::NetworkInterface) -> Self {
        let (iface_id, host_dev_name, guest_mac) = (nic.id, nic.tap, Some(nic.mac.to_string()));
        let [rx_rate_limiter, tx_rate_limiter] = nic.limits.map(RateLimiter::from_config);
        Self {
            iface_id,
            host_dev_name,
            guest_mac,
            mtu: nic.mtu,
            num_queues: nic.queues,
            rx_rate_limiter,
            tx_rate_limiter,
        }
    }
}

/// Adds or replaces a network interface before the VM starts, or plugs a new one afterwards.
#[utoipa::path(put, path = "/network-interfaces/{iface_id}", params(("iface_id" = String, Path)), request_body = NetworkInterface, responses(CommandResponses))]
pub(super) async fn put_network_interface(
    vmm: SharedVmm,
    PathId(id): PathId,
    JsonBody(body): JsonBody<NetworkInterface>,
) -> CommandResult {
    check_same_id(&id, &body.iface_id)?;
    let mut nic = vmm::NetworkInterface::default();
    nic.id = id;
    nic.tap = body.host_dev_name;
    nic.mtu = body.mtu;
    nic.queues = body.num_queues;
    if let Some(mac) = body.guest_mac {
        nic.mac = mac.parse()?;
    }
    RateLimiter::apply(body.rx_rate_limiter, &mut nic.limits[0]);
    RateLimiter::apply(body.tx_rate_limiter, &mut nic.limits[1]);
    run_command(vmm, |vmm| match vmm.state() {
        RunState::Idle => {
            vmm.configure(|config| upsert(&mut config.networks, nic, |a, b| a.id == b.id))
        }
        _ => vmm.plug_network(nic),
    })
    .await
}

/// Unplugs a network interface, and waits until the guest has given it up.
#[utoipa::path(delete, path = "/network-interfaces/{iface_id}", params(("iface_id" = String, Path)), responses(CommandResponses))]
pub(super) async fn delete_network_interface(vmm: SharedVmm, PathId(id): PathId) -> CommandResult {
    run_command(vmm, |vmm| vmm.unplug(&DeviceId::Network(id))).await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct PartialNetworkInterface {
    iface_id: String,
    rx_rate_limiter: Option<RateLimiter>,
    tx_rate_limiter: Option<RateLimiter>,
}

/// Changes the limits of a running VM's network interface.
#[utoipa::path(patch, path = "/network-interfaces/{iface_id}", params(("iface_id" = String, Path)), request_body = PartialNetworkInterface, responses(CommandResponses))]
pub(super) async fn patch_network_interface(
    vmm: SharedVmm,
    PathId(id): PathId,
    JsonBody(body): JsonBody<PartialNetworkInterface>,
) -> CommandResult {
    check_same_id(&id, &body.iface_id)?;
    let change = move |[rx, tx]: &mut [RateLimit; 2]| {
        RateLimiter::apply(body.rx_rate_limiter, rx);
        RateLimiter::apply(body.tx_rate_limiter, tx);
    };
    run_command(vmm, move |vmm| vmm.change_network_limits(&id, change)).await
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct EntropyDevice {
    pub(super) rate_limiter: Option<RateLimiter>,
}

/// Adds virtio-rng, before the VM starts.
#[utoipa::path(put, path = "/entropy", request_body = EntropyDevice, responses(CommandResponses))]
pub(super) async fn put_entropy(
    vmm: SharedVmm,
    JsonBody(body): JsonBody<EntropyDevice>,
) -> CommandResult {
    let mut limit = RateLimit::default();
    RateLimiter::apply(body.rate_limiter, &mut limit);
    run_command(vmm, move |vmm| {
        vmm.configure(|config| {
            config.entropy = true;
            config.entropy_limit = limit;
        })
    })
    .await
}

#[derive(Serialize, Deserialize, ToSchema)]
pub(super) struct Vsock {
    guest_cid: u32,
    /// Where the VMM listens. The guest's connections to port N go to this path with `_N` added.
    #[schema(value_type = String)]
    uds_path: PathBuf,
    /// Ignored, as in Firecracker.
    #[serde(skip_serializing_if = "Option::is_none")]
    vsock_id: Option<String>,
}

impl From<vmm::Vsock> for Vsock {
    fn from(vsock: vmm::Vsock) -> Self {
        Self { guest_cid: vsock.cid, uds_path: vsock.path, vsock_id: None }
    }
}

/// Adds virtio-vsock, before the VM starts.
#[utoipa::path(put, path = "/vsock", request_body = Vsock, responses(CommandResponses))]
pub(super) async fn put_vsock(vmm: SharedVmm, JsonBody(body): JsonBody<Vsock>) -> CommandResult {
    let mut vsock = vmm::Vsock::default();
    vsock.cid = body.guest_cid;
    vsock.path = body.uds_path;
    run_command(vmm, |vmm| vmm.configure(|config| config.vsock = Some(vsock))).await
}

#[derive(Deserialize, ToSchema)]
pub(super) struct SerialDevice {
    /// A file or a named pipe to write to, instead of standard output.
    #[schema(value_type = Option<String>)]
    serial_out_path: Option<PathBuf>,
    /// Not supported.
    rate_limiter: Option<Value>,
}

/// Redirects the serial console's output, before the VM starts.
#[utoipa::path(put, path = "/serial", request_body = SerialDevice, responses(CommandResponses))]
pub(super) async fn put_serial(
    vmm: SharedVmm,
    JsonBody(body): JsonBody<SerialDevice>,
) -> CommandResult {
    reject_unsupported([("the serial port's rate_limiter", body.rate_limiter.is_some())])?;
    let file = body.serial_out_path.as_deref().map(nonblocking::open).transpose()?;
    run_command(vmm, |vmm| {
        match file {
            Some(file) => vmm.set_console_output(file),
            // Nothing changes, but the request must still fail once the VM has started.
            None => vmm.configure(|_| ()),
        }
    })
    .await
}
