//! [`Inventory`]: a VM's devices and back ends under the names that QEMU's clients have given them.
//! The command line fills it, and QMP's commands change it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use vmm::{DeviceId, SharedMemory};

use super::error::{ArgumentError, Result};
use super::network::Netdev;
use super::properties::Properties;
use super::storage::Node;

/// Returns the name under which the descriptors that a client calls `name` are registered.
pub(crate) fn passed_name(kind: &str, name: &str) -> PathBuf {
    format!("/dev/passed/{kind}/{name}").into()
}

/// Returns the name under which the descriptors of `-add-fd set=N` are registered.
pub(super) fn fdset_name(set: u32) -> PathBuf {
    Path::new("/dev/fdset").join(set.to_string())
}

/// The most back ends of one kind, and the most descriptors that wait to be used.
pub(crate) const MAX_BACKENDS: usize = 1024;

/// Back ends of one kind by their names, each with the name of what uses it.
#[derive(Clone, Debug)]
pub(crate) struct Backends<T>(BTreeMap<String, (T, Option<String>)>);

impl<T> Default for Backends<T> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<T: Clone> Backends<T> {
    /// Fails unless a back end called `name` can be added.
    pub(crate) fn check_vacant(&self, name: &str) -> Result<()> {
        if self.0.contains_key(name) {
            return Err(ArgumentError(format!("two back ends are called {name:?}")));
        } else if self.0.len() >= MAX_BACKENDS {
            return Err(ArgumentError(format!("there can be {MAX_BACKENDS} back ends of a kind")));
        }
        Ok(())
    }

    pub(crate) fn add(&mut self, name: String, backend: T) -> Result<()> {
        self.check_vacant(&name).map(|()| _ = self.0.insert(name, (backend, None)))
    }

    /// Marks the back end `name` as used by `user`, and returns a copy. Fails if there is none, or it is
    /// in use.
    pub(super) fn claim(&mut self, name: &str, user: &str) -> Result<T> {
        let Some((backend, vacant @ None)) = self.0.get_mut(name) else {
            return Err(ArgumentError(format!("{name:?} has not been declared, or is in use")));
        };
        *vacant = Some(user.into());
        Ok(backend.clone())
    }

    /// Frees the back ends that `user` has claimed.
    pub(crate) fn release(&mut self, user: &str) {
        self.0.values_mut().for_each(|(_, other)| _ = other.take_if(|other| other == user));
    }

    /// Removes the back end `name`. Fails if there is none, or it is in use.
    pub(crate) fn remove(&mut self, name: &str) -> Result<()> {
        self.claim(name, name).map(|_| _ = self.0.remove(name))
    }

    /// Returns the back ends that `user` has claimed, with their names.
    pub(crate) fn used_by(&self, user: &str) -> impl Iterator<Item = (&String, &T)> {
        let used = self.0.iter().filter(move |(_, (_, other))| other.as_deref() == Some(user));
        used.map(|(name, (backend, _))| (name, backend))
    }

    pub(super) fn values(&self) -> impl Iterator<Item = &T> {
        self.0.values().map(|(backend, _)| backend)
    }

    /// Returns the name of a back end that nothing uses.
    pub(super) fn first_unused(&self) -> Option<&String> {
        self.0.iter().find(|(_, (_, user))| user.is_none()).map(|(name, _)| name)
    }
}

/// A `-device` that has an id.
#[derive(Clone, Debug)]
pub(crate) struct Peripheral {
    pub(crate) driver: String,
    /// The VM's device that it is, from when that has been plugged.
    pub(crate) device: Option<DeviceId>,
}

/// The names by which QMP's clients know the parts of a VM.
#[derive(Clone, Debug, Default)]
pub struct Inventory {
    pub(crate) nodes: Backends<Node>,
    pub(crate) netdevs: Backends<Netdev>,
    /// The `memory-backend-file` objects.
    pub(crate) memory_files: Backends<SharedMemory>,
    pub(crate) peripherals: BTreeMap<String, Peripheral>,
    /// The id of the console's chardev.
    pub(crate) console_id: Option<String>,
    /// The terminal that the console is on, if it has been given a pty.
    pub console_pty: Option<PathBuf>,
}

impl Inventory {
    /// Takes the `id` of a `device`, and records it. Fails if another has that id.
    pub(super) fn add_peripheral(
        &mut self,
        device: &mut Properties,
        driver: &str,
    ) -> Result<Option<String>> {
        let Some(id) = device.take("id") else { return Ok(None) };
        if self.peripherals.contains_key(&id) {
            return Err(device.error(format!("two have the id {id:?}")));
        }
        self.peripherals.insert(id.clone(), Peripheral { driver: driver.into(), device: None });
        Ok(Some(id))
    }

    /// Forgets the device `id`, and frees its back end.
    pub(crate) fn remove_peripheral(&mut self, id: &str) {
        self.peripherals.remove(id);
        self.nodes.release(&device_user(id));
        self.netdevs.release(&device_user(id));
        self.memory_files.release(&device_user(id));
    }

    /// Returns the id of the `-device` that is the VM's `device`.
    pub(crate) fn id_of(&self, device: &DeviceId) -> Option<&String> {
        self.peripherals
            .iter()
            .find(|(_, other)| other.device.as_ref() == Some(device))
            .map(|(id, _)| id)
    }
}

/// Returns the name under which the device `id` uses a back end. Block nodes use one under their own.
pub(crate) fn device_user(id: &str) -> String {
    format!("device {id}")
}
