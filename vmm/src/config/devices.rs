//! The configuration of a VM's drives, NICs, vsock and shared file systems.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use devices::RateLimit;
use disk_path::DiskFormat;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vm_types::MacAddress;

/// A virtio-blk device and its disk.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Drive {
    /// The drive's name.
    pub id: String,
    /// A file, a block device or an NBD URL; or the socket of a vhost-user back end.
    pub path: PathBuf,
    /// Whether `path` is the socket of a vhost-user back end.
    pub vhost_user: bool,
    /// The image's format. By default the extension `.qcow2` decides, or else the file's first
    /// bytes.
    pub format: Option<DiskFormat>,
    /// The serial number that the guest sees. The default is `id`.
    pub serial: Option<String>,
    /// Whether the guest's writes fail.
    pub read_only: bool,
    /// Whether the kernel is told to mount this drive as its root file system.
    pub root: bool,
    /// The root partition, or `None` to mount the whole disk.
    pub partuuid: Option<String>,
    /// Whether the device offers the guest no flush command.
    pub no_flush: bool,
    /// Whether the device offers the guest no discard command.
    pub no_discard: bool,
    /// Whether the disk bypasses the host's page cache, by `O_DIRECT`.
    pub direct: bool,
    /// The number of queues. The default is 1.
    pub queues: Option<u16>,
    /// The drive's place in the firmware's boot order, in which the lowest comes first.
    pub boot_index: Option<u32>,
    /// The drive's rate limit.
    pub limit: RateLimit,
}

/// A virtio-net device and its tap.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct NetworkInterface {
    /// The interface's name.
    pub id: String,
    /// The name of the host's tap device; or else, from a slash on, that of passed descriptors.
    pub tap: String,
    /// The number of pairs of queues. The default is 1.
    pub queues: Option<u16>,
    /// The guest's MAC address.
    pub mac: MacAddress,
    /// The MTU that the guest is told to use.
    pub mtu: Option<u16>,
    /// Whether to use vhost-net. By default it is used if the host has it.
    pub vhost: Option<bool>,
    /// The rate limits for receiving and for sending.
    pub limits: [RateLimit; 2],
    /// For a copy of a VM, the IPv4 address that the guest has, and the one that the network sees.
    pub nat: Option<Nat>,
}

/// The one-to-one translation of a guest's IPv4 address.
#[derive(Clone, Copy, Debug, Serialize, Deserialize, ToSchema)]
pub struct Nat {
    /// The address that the guest uses. A guest whose address is translated already keeps its own.
    #[schema(value_type = String)]
    pub guest: Ipv4Addr,
    /// The address that the network sees.
    #[schema(value_type = String)]
    pub network: Ipv4Addr,
}

/// A virtio-vsock device, for sockets between the guest and its host.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Vsock {
    /// The guest's context id, from 3 on.
    pub cid: u32,
    /// The Unix socket through which the host reaches the guest.
    pub path: PathBuf,
}

/// A virtio-fs device, whose folder a vhost-user back end serves.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct FileSystem {
    /// The name by which the guest mounts the file system.
    pub tag: String,
    /// The back end's socket.
    pub socket: PathBuf,
}

/// A drive, a NIC or shared memory, by its id. Those are the devices that can be plugged and unplugged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the names say it")]
pub enum DeviceId {
    Drive(String),
    Network(String),
    SharedMemory(String),
}

impl DeviceId {
    /// Returns the device's name in saved state.
    pub(crate) fn name(&self) -> String {
        match self {
            Self::Drive(id) => format!("drive {id}"),
            Self::Network(id) => format!("network {id}"),
            Self::SharedMemory(id) => format!("shared memory {id}"),
        }
    }
}
