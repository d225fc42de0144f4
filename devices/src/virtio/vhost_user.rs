//! vhost-user-blk and virtio-fs: devices that another process serves, through its own mapping of
//! guest RAM.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use confine::Role;
use vhost::vhost_user::message::{
    VhostUserConfigFlags, VhostUserProtocolFeatures, VhostUserVirtioFeatures,
};
use vhost::vhost_user::{Frontend, VhostUserFrontend};
use vhost::{VhostBackend, VhostUserMemoryRegionInfo};
use virtio_bindings::virtio_blk::{
    VIRTIO_BLK_F_BLK_SIZE, VIRTIO_BLK_F_DISCARD, VIRTIO_BLK_F_FLUSH, VIRTIO_BLK_F_RO,
    VIRTIO_BLK_F_SEG_MAX, VIRTIO_BLK_F_SIZE_MAX, VIRTIO_BLK_F_TOPOLOGY, VIRTIO_BLK_F_WRITE_ZEROES,
};
use virtio_bindings::virtio_ids::{VIRTIO_ID_BLOCK, VIRTIO_ID_FS};
use vm_memory::{GuestAddress, GuestMemoryBackend};

use super::device::{Description, VirtioDevice};
use super::features::feature_mask;
use super::request::{Request, Served};
use super::vhost::{Backend, Vhost, Vring};
use crate::host::socket_path;
use crate::{DeviceState, HostError, Memory};

/// The most memory regions that every back end accepts in `VHOST_USER_SET_MEM_TABLE`.
const MAX_MEMORY_REGIONS: usize = 8;
/// The size of `virtio_blk_config`, up to the fields for writing zeros.
const BLOCK_CONFIG_SIZE: u32 = 60;
/// The size of the `tag` field of `virtio_fs_config`.
const FS_TAG_SIZE: usize = 36;
const F_PROTOCOL_FEATURES: u64 = VhostUserVirtioFeatures::PROTOCOL_FEATURES.bits();

/// The features of a vhost-user-blk back end that are offered to the guest.
const BLOCK_FEATURES: [u32; 8] = [
    VIRTIO_BLK_F_SIZE_MAX,
    VIRTIO_BLK_F_SEG_MAX,
    VIRTIO_BLK_F_RO,
    VIRTIO_BLK_F_BLK_SIZE,
    VIRTIO_BLK_F_FLUSH,
    VIRTIO_BLK_F_TOPOLOGY,
    VIRTIO_BLK_F_DISCARD,
    VIRTIO_BLK_F_WRITE_ZEROES,
];

/// A range of guest RAM that is backed by a file, so that another process can map it.
pub struct SharedRange {
    /// The guest address at which the range starts.
    pub address: u64,
    /// The size of the range, in bytes.
    pub size: u64,
    /// The file that holds the range.
    pub file: Arc<File>,
    /// The offset of the range in `file`.
    pub offset: u64,
}

/// The connection to a vhost-user back end.
struct Connection {
    frontend: Frontend,
    /// A duplicate of the socket in `frontend`, for shutting it down after a timeout.
    socket: Arc<UnixStream>,
    timeout: Duration,
    memory: Memory,
    features: u64,
}

impl Connection {
    /// Runs `exchange`, and shuts the socket down if that takes longer than the timeout. The
    /// `vhost` crate would wait for ever for a silent back end.
    fn with_timeout<T>(
        &mut self,
        exchange: impl FnOnce(&mut Self) -> vhost::Result<T>,
    ) -> vhost::Result<T> {
        let socket = self.socket.clone();
        let timeout = self.timeout;
        let (done, wait) = mpsc::channel::<()>();
        std::thread::scope(|scope| {
            scope.spawn(move || {
                if wait.recv_timeout(timeout) == Err(RecvTimeoutError::Timeout) {
                    let _ = socket.shutdown(std::net::Shutdown::Both);
                }
            });
            // Dropping the sender wakes the watchdog thread.
            let _done = done;
            exchange(self)
        })
    }

    /// Translates a guest address to this process's, which is how vhost-user names a ring.
    fn host_address(&self, address: u64) -> vhost::Result<u64> {
        let pointer = self.memory.get_host_address(GuestAddress(address));
        pointer.map(|pointer| pointer.addr() as u64).map_err(|_| vhost::Error::InvalidGuestMemory)
    }

    /// Negotiates protocol features, and sends the memory table. Returns the first `size` bytes of
    /// the device's configuration space.
    fn handshake(&mut self, ranges: &[SharedRange], size: u32) -> vhost::Result<Vec<u8>> {
        self.features = self.frontend.get_features()?;
        if self.features & F_PROTOCOL_FEATURES != 0 {
            let wanted = if size > 0 {
                VhostUserProtocolFeatures::CONFIG
            } else {
                VhostUserProtocolFeatures::empty()
            };
            let offered = self.frontend.get_protocol_features()?;
            self.frontend.set_protocol_features(offered & wanted)?;
        }
        self.frontend.set_owner()?;
        let table = ranges.iter().map(|range| {
            Ok(VhostUserMemoryRegionInfo {
                guest_phys_addr: range.address,
                memory_size: range.size,
                userspace_addr: self.host_address(range.address)?,
                mmap_offset: range.offset,
                mmap_handle: range.file.as_raw_fd(),
            })
        });
        self.frontend.set_mem_table(&table.collect::<vhost::Result<Vec<_>>>()?)?;
        if size == 0 {
            // Only a reply shows that the back end has accepted the table.
            return self.frontend.get_features().map(|_| Vec::new());
        }
        Ok(self
            .frontend
            .get_config(0, size, VhostUserConfigFlags::empty(), &vec![0; size as usize])?
            .1)
    }
}

impl Backend for Connection {
    fn features(&self) -> u64 {
        self.features
    }

    fn start(&mut self, features: u64, queues: &[Vring]) -> vhost::Result<()> {
        self.with_timeout(|connection| {
            connection
                .frontend
                .set_features(features | connection.features & F_PROTOCOL_FEATURES)?;
            for queue in queues {
                let [descriptors, available, used] =
                    queue.guest_addresses().map(|address| connection.host_address(address));
                queue.configure(&connection.frontend, [descriptors?, available?, used?], false)?;
                if connection.features & F_PROTOCOL_FEATURES != 0 {
                    connection.frontend.set_vring_enable(queue.index, true)?;
                }
            }
            Ok(())
        })
    }

    fn stop(&mut self, queue: usize) -> vhost::Result<u32> {
        self.with_timeout(|connection| connection.frontend.get_vring_base(queue))
    }
}

/// A device that a vhost-user process serves. Its state is in that process, so it cannot be saved.
pub struct VhostUser {
    vhost: Vhost,
    id: u32,
    features: u64,
    queues: u16,
    config: Vec<u8>,
}

impl VhostUser {
    /// Connects to the back end that listens at `path`, and shares `ranges` of `memory` with it.
    ///
    /// With a `tag`, the device is a file system that the guest mounts by that name. Otherwise it
    /// is a disk. The back end has `timeout` for each exchange.
    pub fn connect(
        path: &Path,
        tag: Option<&str>,
        memory: &Memory,
        ranges: &[SharedRange],
        timeout: Duration,
    ) -> Result<Self, HostError> {
        // A file system has a high-priority queue and one request queue.
        let (id, queues) = if tag.is_some() { (VIRTIO_ID_FS, 2) } else { (VIRTIO_ID_BLOCK, 1) };
        let connect = || {
            if ranges.len() > MAX_MEMORY_REGIONS {
                return Err(io::Error::other(format!(
                    "the guest's RAM is in more than {MAX_MEMORY_REGIONS} pieces; use fewer bricks"
                )));
            }
            let socket = UnixStream::connect(socket_path::checked(path)?)?;
            let frontend = Frontend::from_stream(socket.try_clone()?, queues.into());
            let mut connection = Connection {
                frontend,
                socket: socket.into(),
                timeout,
                memory: memory.clone(),
                features: 0,
            };
            let size = if tag.is_some() { 0 } else { BLOCK_CONFIG_SIZE };
            let block_config = connection
                .with_timeout(|connection| connection.handshake(ranges, size))
                .map_err(io::Error::other)?;
            let (features, config) = match tag {
                Some(tag) => (0, fs_config(tag)),
                None => (connection.features & feature_mask(&BLOCK_FEATURES), block_config),
            };
            Ok(Self {
                vhost: Vhost::new(connection, memory.clone(), queues.into())?,
                id,
                features,
                queues,
                config,
            })
        };
        connect().map_err(|cause| HostError::VhostUser { path: path.to_owned(), cause })
    }
}

/// Returns `struct virtio_fs_config`: the tag, padded with zeros, and the number of request queues.
fn fs_config(tag: &str) -> Vec<u8> {
    tag.bytes().chain([0; FS_TAG_SIZE]).take(FS_TAG_SIZE).chain(1_u32.to_le_bytes()).collect()
}

impl VirtioDevice for VhostUser {
    fn describe(&self) -> Description {
        Description {
            name: "vhost-user",
            id: self.id,
            features: self.features,
            queues: self.queues,
            role: Role::Device,
        }
    }

    fn config(&self) -> Vec<u8> {
        self.config.clone()
    }

    fn event_sources(&self) -> Vec<RawFd> {
        self.vhost.event_sources().collect()
    }

    fn vhost(&mut self) -> Option<&mut Vhost> {
        Some(&mut self.vhost)
    }

    fn serve(&mut self, _: usize, _: Request) -> io::Result<Served> {
        Err(io::ErrorKind::WouldBlock.into())
    }

    fn save(&self) -> Option<DeviceState> {
        None
    }
}
