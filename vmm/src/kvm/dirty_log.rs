//! Which pages have been written: KVM's log for the guest, and a bitmap for the devices.

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use kvm_bindings::{
    KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2, KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE, KVMIO,
    kvm_clear_dirty_log, kvm_enable_cap,
};
use remote_mem::{PageSet, WriteLog};
use vm_memory::GuestMemoryBackend;
use vmm_sys_util::ioctl::ioctl_with_ref;
use vmm_sys_util::ioctl_iowr_nr;

use super::{VcpuThreads, Vm, checked};
use crate::{Error, Result};

ioctl_iowr_nr!(KVM_CLEAR_DIRTY_LOG, KVMIO, 0xc0, kvm_clear_dirty_log);

impl Vm {
    /// Reading the log then protects nothing, so a page that stays dirty costs no further fault.
    pub(super) fn prepare_dirty_log(&self) -> Result<()> {
        let args = [KVM_DIRTY_LOG_MANUAL_PROTECT_ENABLE.into(), 0, 0, 0];
        let manual =
            kvm_enable_cap { cap: KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2, args, ..Default::default() };
        self.fd.enable_cap(&manual).map_err(Error::system("set up KVM's dirty log"))
    }
}

/// How long a change to the slots may wait for the vCPUs before they are interrupted.
const KICK_PERIOD: Duration = Duration::from_millis(2);

/// A VM's log of writes. RAM is whole MiB, so each slot takes whole words.
pub(crate) struct DirtyLog<'a>(pub(crate) &'a Vm, pub(crate) &'a VcpuThreads);

impl DirtyLog<'_> {
    /// KVM changes a slot only once every vCPU has let go of the old one. A vCPU that waits for a
    /// page does that only if it is interrupted, and its brick may never answer.
    fn switch(&self, on: bool) -> io::Result<()> {
        let (switching, switched) = mpsc::channel::<()>();
        thread::scope(|scope| {
            thread::Builder::new().name("kick".into()).spawn_scoped(scope, move || {
                while switched.recv_timeout(KICK_PERIOD) == Err(RecvTimeoutError::Timeout) {
                    self.1.sleep_until(Instant::now());
                }
            })?;
            let outcome = self.0.log_writes(on);
            drop(switching);
            outcome.map_err(io::Error::other)
        })
    }
}

impl WriteLog for DirtyLog<'_> {
    fn start(&self) -> io::Result<()> {
        self.switch(true)
    }

    fn stop(&self) {
        // If this fails, the guest is only slower.
        let _ = self.switch(false);
    }

    fn collect(&self, written: &mut PageSet) -> io::Result<()> {
        let (vm, words) = (self.0, written.words_mut());
        for (slot, extent) in &vm.slots.lock().extents {
            let by_guest = vm.fd.get_dirty_log(*slot, extent.size)?;
            let pairs = words[extent.words()].iter_mut().zip(by_guest);
            pairs.filter(|(_, guest)| *guest != 0).for_each(|(word, guest)| *word |= guest);
        }
        for (extent, range) in vm.layout.extents().zip(vm.memory.iter()) {
            (**range).bitmap().drain_into(&mut words[extent.words()]);
        }
        Ok(())
    }

    fn rearm(&self, pages: &PageSet) -> io::Result<()> {
        for (&slot, extent) in &self.0.slots.lock().extents {
            let these = &pages.words()[extent.words()];
            let num_pages = (these.len() * 64).try_into().expect("RAM has a limit");
            let mut clear = kvm_clear_dirty_log { slot, num_pages, ..Default::default() };
            clear.__bindgen_anon_1.dirty_bitmap = these.as_ptr().cast_mut().cast();
            // SAFETY: KVM only reads `clear`, and the `num_pages` bits that it points to.
            checked(unsafe { ioctl_with_ref(&self.0.fd, KVM_CLEAR_DIRTY_LOG(), &clear) })?;
        }
        Ok(())
    }
}
