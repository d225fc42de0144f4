//! RDMA verbs: a device's protection domain, the memory that is registered in it, and queue pairs.

mod ffi;
mod queue;

use std::ffi::{CStr, c_int};
use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use vm_memory::MmapRegion;
use zerocopy::FromZeros;

pub(crate) use queue::{Direction, Queue, QueueAddress, Transfer};

use crate::rdma::{RdmaError, RdmaPort};
use ffi::{Opaque, Verbs};

/// Says whether libibverbs can be loaded.
pub(crate) fn check() -> Result<(), RdmaError> {
    library().map(drop)
}

fn library() -> Result<&'static Verbs, RdmaError> {
    ffi::VERBS.as_ref().map_err(|error| RdmaError::NoLibrary(error.to_string()))
}

/// An object of the library's, and the function that destroys it.
struct Owned<T> {
    pointer: *mut T,
    destroy: unsafe extern "C" fn(*mut T) -> c_int,
}

// SAFETY: every function of libibverbs may be called from any thread, and from several at once.
unsafe impl<T> Send for Owned<T> {}
// SAFETY: likewise.
unsafe impl<T> Sync for Owned<T> {}

impl<T> Owned<T> {
    /// # Safety
    /// `pointer` is null, or a new object for `destroy`. What it was made from must outlive it.
    unsafe fn new(
        pointer: *mut T,
        destroy: unsafe extern "C" fn(*mut T) -> c_int,
    ) -> io::Result<Self> {
        if pointer.is_null() {
            Err(io::Error::last_os_error())
        } else {
            Ok(Self { pointer, destroy })
        }
    }

    fn get(&self) -> &T {
        // SAFETY: it lives, and the fields that `ffi` declares never change.
        unsafe { &*self.pointer }
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: see `new`.
        let status = unsafe { (self.destroy)(self.pointer) };
        // A queue pair that lived on would let a former owner write. A device that is gone does not.
        assert!(
            [0, -1, libc::EIO, libc::ENODEV].contains(&status),
            "RDMA refuses to let go: {status}"
        );
    }
}

/// Most functions return an error's number.
fn checked(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(status)) }
}

/// A queue pair reaches only the memory that is registered in its own domain.
pub(crate) struct Domain {
    verbs: &'static Verbs,
    port: RdmaPort,
    handle: Owned<std::ffi::c_void>,
    context: Owned<ffi::Context>,
}

impl Domain {
    pub(crate) fn open(port: RdmaPort) -> Result<Arc<Self>, RdmaError> {
        let (verbs, failed) = (library()?, RdmaError::of("open the device"));
        let is_ours = |device: &&Opaque| {
            // SAFETY: the device is from the list, and its name is a C string.
            let name = unsafe { CStr::from_ptr((verbs.ibv_get_device_name)(**device)) };
            name.to_bytes() == port.device.as_bytes()
        };
        // SAFETY: the list has `count` devices, and one that has been opened outlives it.
        let context = unsafe {
            let mut count = 0;
            let list = (verbs.ibv_get_device_list)(&mut count);
            if list.is_null() {
                return Err(failed(io::Error::last_os_error()));
            }
            let devices = std::slice::from_raw_parts(list, count.cast_unsigned() as usize);
            let open = |device: &Opaque| {
                Owned::new((verbs.ibv_open_device)(*device), verbs.ibv_close_device)
            };
            let context = devices.iter().find(is_ours).map(open);
            (verbs.ibv_free_device_list)(list);
            context
        };
        let context =
            context.ok_or_else(|| RdmaError::NoDriver(port.device.clone()))?.map_err(&failed)?;
        // SAFETY: a new object, whose field is dropped before the context's.
        let handle =
            unsafe { Owned::new((verbs.ibv_alloc_pd)(context.pointer), verbs.ibv_dealloc_pd) };
        Ok(Arc::new(Self { verbs, port, handle: handle.map_err(&failed)?, context }))
    }

    fn attributes(&self) -> io::Result<(ffi::DeviceAttributes, ffi::PortAttributes)> {
        let (mut device, mut port) = (FromZeros::new_zeroed(), FromZeros::new_zeroed());
        // SAFETY: each call fills in its structure.
        unsafe {
            checked((self.verbs.ibv_query_device)(self.context.pointer, &mut device))?;
            checked((self.verbs.ibv_query_port)(
                self.context.pointer,
                self.port.number,
                &mut port,
            ))?;
        }
        Ok((device, port))
    }

    /// Pins `memory`, and lets the device use it: for our own transfers, or `for_peers`.
    pub(crate) fn register(
        self: &Arc<Self>,
        memory: Arc<MmapRegion>,
        for_peers: bool,
    ) -> Result<Registration, RdmaError> {
        let access = ffi::LOCAL_WRITE | if for_peers { ffi::REMOTE_READ_WRITE } else { 0 };
        // SAFETY: a new object, whose field is dropped before the domain's and the memory's. A
        // mapping is only ever copied from and to, so the device may change it at any time.
        let handle = unsafe {
            let new = (self.verbs.ibv_reg_mr)(
                self.handle.pointer,
                memory.as_ptr(),
                memory.size(),
                access,
            );
            Owned::new(new, self.verbs.ibv_dereg_mr)
        };
        Ok(Registration { handle: handle.map_err(RdmaError::Pin)?, memory, _domain: self.clone() })
    }
}

/// Memory that a device may use, until this is dropped.
pub(crate) struct Registration {
    handle: Owned<ffi::Registration>,
    pub(crate) memory: Arc<MmapRegion>,
    _domain: Arc<Domain>,
}

/// A place in a peer's registered memory.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Remote {
    pub(crate) address: u64,
    pub(crate) key: u32,
}

impl Registration {
    /// Its start, as peers name it.
    pub(crate) fn remote(&self) -> Remote {
        Remote { address: self.memory.as_ptr().addr() as u64, key: self.handle.get().rkey }
    }
}
