//! The configuration of an agent.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use net::Tls;
use vm_types::CpuFeatures;

use crate::Name;

/// The configuration of an [`Agent`](crate::Agent).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AgentSettings {
    /// The agent's state folder, which must last as long as the host's VMs can.
    pub folder: PathBuf,
    /// The `brickvm` binary, which runs each VMM and its supervisor.
    pub program: PathBuf,
    /// The folder that relative paths of kernels and disks are resolved in.
    pub images: PathBuf,
    /// The address at which other hosts reach this host's VMMs, for migrations.
    pub address: IpAddr,
    /// The host's certificates, for the VMMs' connections to bricks and to each other.
    pub tls: Option<Tls>,
    /// Whether VMMs may listen beyond loopback without TLS.
    pub insecure: bool,
    /// Whether all VMMs run as the agent's user, rather than each as a user of its own. This is
    /// forced on unless the agent is root.
    pub shares_user: bool,
    /// The number of the host's cores, which its load is measured against.
    pub cores: usize,
    /// The number of vCPUs that the host accepts.
    pub vcpus: usize,
    /// The RAM that the host has for VMs' caches.
    pub cache_mib: usize,
    /// The bridges that VMs' taps may join.
    pub bridges: Vec<Name>,
    /// The CPU features that the host gives to a new guest. With `None`, its VMs get no baseline.
    pub cpu: Option<CpuFeatures>,
}

impl AgentSettings {
    /// Returns the settings of an agent on loopback that accepts 4 vCPUs for each core.
    pub fn new(folder: PathBuf, program: PathBuf, cache_mib: usize) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let (images, address) = (folder.join("images"), [127, 0, 0, 1].into());
        Self {
            folder,
            program,
            images,
            address,
            tls: None,
            insecure: false,
            shares_user: false,
            cores,
            vcpus: 4 * cores,
            cache_mib,
            bridges: Vec::new(),
            cpu: None,
        }
    }

    /// Returns the folder that holds the folders of all VMs and checkpoints. No project can have its name.
    pub(super) fn homes(&self) -> PathBuf {
        self.images.join(".rack")
    }

    /// Resolves a VM's `path` in the images folder. URLs and absolute paths stay as they are.
    pub(super) fn resolve_path(&self, path: &Path) -> PathBuf {
        if disk_path::is_url(path) { path.to_owned() } else { self.images.join(path) }
    }
}
