//! What belongs to the VMM process and not to its VM: settings, the console and the observers. None
//! of it travels in a migration or a snapshot.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::Duration;

use devices::{Console, MmdsStore};
use net::Tls;
use parking_lot::Mutex;
use remote_mem::{LeaseSettings, RdmaSettings};

use crate::config::MIN_CACHE_MIB;
use crate::event::Observers;
use crate::{RemoteMemory, VmConfig};

/// The settings of a VMM process. They stay behind when its VM migrates.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// The VMM's name, under which bricks list its leases.
    pub id: String,
    /// How long to wait for a brick, a disk server or another VMM that does not respond.
    pub timeout: Duration,
    /// The credentials for connections to bricks and to other VMMs.
    pub tls: Option<Tls>,
    /// Whether the VMM may listen for migrations beyond loopback without TLS.
    pub insecure: bool,
    /// Whether a guest that shuts down is only paused, until it is reset or the VMM is told to quit.
    pub pauses_on_shutdown: bool,
    /// The most bytes that the metadata service's document may have.
    pub max_metadata_size: usize,
    /// The RDMA port to use for `rdma://` bricks.
    pub rdma: RdmaSettings,
    /// The default for a VM that is started or loaded with no remote memory of its own. A cache
    /// size of 0 means a quarter of the VM's maximum size.
    pub remote_memory: Option<RemoteMemory>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            id: "anonymous-instance".into(),
            timeout: Duration::from_secs(10),
            tls: None,
            insecure: false,
            max_metadata_size: 51_200,
            pauses_on_shutdown: false,
            rdma: RdmaSettings::default(),
            remote_memory: None,
        }
    }
}

impl Settings {
    /// Gives `config` the default remote memory if it has none, and fixes its number of replicas.
    pub(crate) fn apply_defaults(&self, config: &mut VmConfig) {
        if config.remote_memory.is_none()
            && let Some(mut remote) = self.remote_memory.clone()
        {
            if remote.cache_mib == 0 {
                let hotplug_mib = config.resizing.area_mib(config.memory_mib);
                let max_mib = config.memory_mib.saturating_add(hotplug_mib);
                remote.cache_mib = (max_mib / 4).max(MIN_CACHE_MIB);
            }
            config.remote_memory = Some(remote);
        }
        // Fixed now, so that the number does not change when bricks are added.
        if let Some(remote) = &mut config.remote_memory {
            remote.replicas = Some(remote.replicas());
        }
    }

    /// The settings with which this process connects to bricks.
    pub(crate) fn lease_settings(&self) -> LeaseSettings {
        let mut settings = LeaseSettings::default();
        settings.name = format!("{} (pid {})", self.id, std::process::id());
        settings.timeout = self.timeout;
        settings.rdma = self.rdma.clone();
        settings.tls = self.tls.clone();
        settings
    }
}

/// Why the monitor's main loop is woken.
pub(crate) enum Wakeup {
    /// The guest may have asked to reset or power off, or have ejected a device, crashed or been
    /// taken over.
    Stop,
    /// A drive has stalled, or has recovered.
    Stall,
    Quit,
}

/// The resources of this process that every machine is built with.
pub(crate) struct Host {
    pub(crate) settings: Settings,
    pub(crate) console: Mutex<Console>,
    pub(crate) observers: Observers,
    /// The document of the metadata service, which can be set before there is a VM.
    pub(crate) metadata: Arc<MmdsStore>,
    wakeups: Sender<Wakeup>,
}

impl Host {
    /// Returns the host, and the channel on which the main loop is woken.
    pub(crate) fn new(settings: Settings, console: Console) -> (Self, Receiver<Wakeup>) {
        let (wakeups, receiver) = mpsc::channel();
        (
            Self {
                settings,
                console: console.into(),
                observers: Observers::default(),
                metadata: Arc::default(),
                wakeups,
            },
            receiver,
        )
    }

    /// Wakes the main loop.
    pub(crate) fn wake(&self, wakeup: Wakeup) {
        let _ = self.wakeups.send(wakeup);
    }

    /// Returns a callback that sends [`Wakeup::Stop`].
    pub(crate) fn on_stop(&self) -> impl Fn() + Send + Sync + use<> {
        let wakeups = self.wakeups.clone();
        move || drop(wakeups.send(Wakeup::Stop))
    }

    /// Returns a callback that sends [`Wakeup::Stall`].
    pub(crate) fn on_stall(&self) -> impl Fn() + Send + Sync + use<> {
        let wakeups = self.wakeups.clone();
        move || drop(wakeups.send(Wakeup::Stall))
    }
}
