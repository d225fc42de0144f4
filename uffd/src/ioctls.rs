//! The userfaultfd descriptor and its ioctls.
//!
//! Constants and structures mirror `linux/userfaultfd.h`. They are defined here because the
//! `userfaultfd` crate lacks `UFFDIO_MOVE`.

use std::fs::File;
use std::io::{self, Read};
use std::ops::Range;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd};
use std::ptr;

use nix::errno::Errno;
use nix::{request_code_none, request_code_read, request_code_readwrite};
use zerocopy::{FromBytes, IntoBytes};

const PAGE_SIZE: usize = 4096;
/// The most faults that one call of [`Userfaultfd::read_faults`] reports.
const FAULTS_PER_READ: usize = 16;

const UFFD_API: u64 = 0xaa;
const UFFD_FEATURE_MOVE: u64 = 1 << 16;
const UFFDIO_REGISTER_MODE_MISSING: u64 = 1 << 0;
const UFFDIO_REGISTER_MODE_WP: u64 = 1 << 1;
const UFFDIO_WRITEPROTECT_MODE_WP: u64 = 1 << 0;
const UFFD_PAGEFAULT_FLAG_WP: u64 = 1 << 1;

/// The ioctl type of `/dev/userfaultfd`.
const USERFAULTFD_IOC: u8 = 0xaa;
const USERFAULTFD_IOC_NEW: libc::Ioctl = request_code_none!(USERFAULTFD_IOC, 0x00);

/// The ioctl type of a userfaultfd.
const UFFDIO: u8 = 0xaa;
const UFFDIO_REGISTER: libc::Ioctl =
    request_code_readwrite!(UFFDIO, 0x00, size_of::<UffdioRegister>());
const UFFDIO_UNREGISTER: libc::Ioctl = request_code_read!(UFFDIO, 0x01, size_of::<UffdioRange>());
const UFFDIO_WAKE: libc::Ioctl = request_code_read!(UFFDIO, 0x02, size_of::<UffdioRange>());
const UFFDIO_COPY: libc::Ioctl = request_code_readwrite!(UFFDIO, 0x03, size_of::<UffdioTransfer>());
const UFFDIO_MOVE: libc::Ioctl = request_code_readwrite!(UFFDIO, 0x05, size_of::<UffdioTransfer>());
const UFFDIO_WRITEPROTECT: libc::Ioctl =
    request_code_readwrite!(UFFDIO, 0x06, size_of::<UffdioWriteprotect>());
const UFFDIO_API: libc::Ioctl = request_code_readwrite!(UFFDIO, 0x3f, size_of::<UffdioApi>());

// The structures below use `usize` for the kernel's 64-bit addresses and lengths.
const _: () = assert!(size_of::<usize>() == size_of::<u64>());

#[repr(C)]
struct UffdioApi {
    api: u64,
    features: u64,
    ioctls: u64,
}

#[repr(C)]
struct UffdioRange {
    start: usize,
    len: usize,
}

impl From<Range<usize>> for UffdioRange {
    fn from(range: Range<usize>) -> Self {
        Self { start: range.start, len: range.len() }
    }
}

#[repr(C)]
struct UffdioRegister {
    range: UffdioRange,
    mode: u64,
    ioctls: u64,
}

#[repr(C)]
struct UffdioWriteprotect {
    range: UffdioRange,
    mode: u64,
}

/// Both `struct uffdio_copy` and `struct uffdio_move`, which have the same layout.
#[repr(C)]
struct UffdioTransfer {
    dst: usize,
    src: usize,
    len: usize,
    mode: u64,
    /// Set by the kernel to the number of bytes transferred, or to a negated errno.
    transferred: isize,
}

impl UffdioTransfer {
    fn new(dst: usize, src: usize, len: usize) -> Self {
        Self { dst, src, len, mode: 0, transferred: 0 }
    }

    /// Returns the number of bytes transferred, given the ioctl's `result`. The kernel reports a
    /// partial transfer as `EAGAIN`, which is not an error here.
    fn progress(&self, result: nix::Result<()>) -> nix::Result<usize> {
        match result {
            Ok(()) | Err(Errno::EAGAIN) => Ok(self.transferred.max(0).cast_unsigned()),
            Err(errno) => Err(errno),
        }
    }
}

/// `struct uffd_msg`, as it is laid out for `UFFD_EVENT_PAGEFAULT`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
struct UffdMsg {
    event: u8,
    reserved: [u8; 7],
    flags: u64,
    address: usize,
    ptid: u32,
    padding: u32,
}

/// A non-blocking userfaultfd. It also handles faults taken in kernel mode, such as KVM's.
#[derive(Debug)]
pub struct Userfaultfd {
    file: File,
    has_move: bool,
}

impl Userfaultfd {
    /// Opens a userfaultfd through `/dev/userfaultfd`, or with the system call if that device
    /// cannot be opened. Fails if the process is allowed neither.
    pub fn open() -> io::Result<Self> {
        let mut uffd = Self { file: Self::create()?, has_move: false };
        let mut api = UffdioApi { api: UFFD_API, features: 0, ioctls: 0 };
        // SAFETY: the argument is a `uffdio_api`, and the call only fills it in.
        unsafe { uffd.ioctl(UFFDIO_API, &mut api) }?;
        uffd.has_move = api.features & UFFD_FEATURE_MOVE != 0;
        Ok(uffd)
    }

    /// Returns whether the kernel supports `UFFDIO_MOVE`.
    pub fn has_move(&self) -> bool {
        self.has_move
    }

    /// Creates the descriptor, without the `UFFDIO_API` handshake.
    fn create() -> io::Result<File> {
        let flags = libc::O_CLOEXEC | libc::O_NONBLOCK;
        let fd = match File::options().read(true).write(true).open("/dev/userfaultfd") {
            Ok(device) => {
                // SAFETY: the ioctl takes an integer, and touches no memory.
                unsafe { libc::ioctl(device.as_raw_fd(), USERFAULTFD_IOC_NEW, flags) }.into()
            }
            // SAFETY: the system call takes an integer, and touches no memory.
            Err(_) => unsafe { libc::syscall(libc::SYS_userfaultfd, flags) },
        };
        let fd = i32::try_from(Errno::result(fd)?).map_err(io::Error::other)?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(unsafe { File::from_raw_fd(fd) })
    }

    /// # Safety
    /// `T` must be the structure that `request` takes, and the request's effect on memory must be
    /// sound.
    unsafe fn ioctl<T>(&self, request: libc::Ioctl, argument: &mut T) -> nix::Result<()> {
        // SAFETY: the caller guarantees both the layout and the effect.
        let result =
            unsafe { libc::ioctl(self.file.as_raw_fd(), request, ptr::from_mut(argument)) };
        Errno::result(result).map(drop)
    }

    /// Registers the addresses in `range`, so that an access to a missing page blocks and is
    /// reported as a fault. With `write_protection`, so does a write to a page that
    /// [`Self::write_protect`] has protected.
    pub fn register(&self, range: Range<usize>, write_protection: bool) -> nix::Result<()> {
        let wp_mode = if write_protection { UFFDIO_REGISTER_MODE_WP } else { 0 };
        self.register_with_mode(range, UFFDIO_REGISTER_MODE_MISSING | wp_mode)
    }

    /// Registers `range` as a destination for [`Self::move_pages`], which the kernel requires.
    ///
    /// Write protection is the only mode, and nothing is protected, so no access to it blocks.
    pub fn register_move_target(&self, range: Range<usize>) -> nix::Result<()> {
        self.register_with_mode(range, UFFDIO_REGISTER_MODE_WP)
    }

    fn register_with_mode(&self, range: Range<usize>, mode: u64) -> nix::Result<()> {
        let mut argument = UffdioRegister { range: range.into(), mode, ioctls: 0 };
        // SAFETY: the argument is a `uffdio_register`. The call changes when accesses complete, not
        // what is mapped.
        unsafe { self.ioctl(UFFDIO_REGISTER, &mut argument) }
    }

    /// Stops handling faults in `range`, and wakes the threads that are blocked there.
    pub fn unregister(&self, range: Range<usize>) -> nix::Result<()> {
        // SAFETY: the argument is a `uffdio_range`. The call changes when accesses complete, not
        // what is mapped.
        unsafe { self.ioctl(UFFDIO_UNREGISTER, &mut UffdioRange::from(range)) }
    }

    /// Wakes the threads that are blocked in `range`. Those whose pages are still missing fault again.
    pub fn wake(&self, range: Range<usize>) {
        // SAFETY: the argument is a `uffdio_range`, and the call only wakes threads.
        let _ = unsafe { self.ioctl(UFFDIO_WAKE, &mut UffdioRange::from(range)) };
    }

    /// Turns write protection `on` for the pages in `range`, which must be registered for it. Turning
    /// it off wakes the threads that are blocked there.
    pub fn set_write_protection(&self, range: Range<usize>, on: bool) -> nix::Result<()> {
        let mode = if on { UFFDIO_WRITEPROTECT_MODE_WP } else { 0 };
        let mut argument = UffdioWriteprotect { range: range.into(), mode };
        // SAFETY: the argument is a `uffdio_writeprotect`. The call changes when accesses complete,
        // not what is mapped.
        unsafe { self.ioctl(UFFDIO_WRITEPROTECT, &mut argument) }
    }

    /// Copies `data` into the missing pages at the address `dst`, and wakes the threads that are
    /// blocked on them. Returns the number of bytes copied, which may be short, or even zero.
    ///
    /// Fails with `EEXIST` if the first page is already mapped.
    ///
    /// # Safety
    /// No reference may point into the pages at `dst`.
    pub unsafe fn copy(&self, dst: usize, data: &[u8]) -> nix::Result<usize> {
        let mut argument = UffdioTransfer::new(dst, data.as_ptr().expose_provenance(), data.len());
        // SAFETY: the argument is a `uffdio_copy`. The call reads `data`, and writes only missing,
        // registered pages.
        let result = unsafe { self.ioctl(UFFDIO_COPY, &mut argument) };
        argument.progress(result)
    }

    /// Moves the pages at the addresses `src` to the missing pages at `dst`, and wakes the threads
    /// that are blocked there. Stops at the first page that cannot be moved, such as a pinned one,
    /// and returns the number of pages moved.
    ///
    /// # Safety
    /// No reference may point into either range.
    pub unsafe fn move_pages(&self, dst: usize, src: Range<usize>) -> usize {
        let mut moved = 0;
        while moved < src.len() {
            let mut argument =
                UffdioTransfer::new(dst + moved, src.start + moved, src.len() - moved);
            // SAFETY: the argument is a `uffdio_move`, whose ranges the caller vouches for.
            let result = unsafe { self.ioctl(UFFDIO_MOVE, &mut argument) };
            match argument.progress(result) {
                Ok(bytes) => moved += bytes,
                // The destination was empty, so an interrupted call moved more than it reported.
                Err(Errno::EEXIST) => {
                    self.wake(dst + moved..dst + moved + PAGE_SIZE);
                    moved += PAGE_SIZE;
                }
                Err(_) => break,
            }
        }
        moved / PAGE_SIZE
    }

    /// Reads up to 16 queued faults without blocking, and calls `on_fault` with each address.
    ///
    /// The second argument says whether the page is write-protected, as opposed to missing.
    pub fn read_faults(&self, mut on_fault: impl FnMut(usize, bool)) {
        // The handshake enabled no other event, so every message is a page fault.
        let mut messages = [UffdMsg::default(); FAULTS_PER_READ];
        let bytes = (&self.file).read(messages.as_mut_bytes()).unwrap_or(0);
        for message in &messages[..bytes / size_of::<UffdMsg>()] {
            on_fault(message.address, message.flags & UFFD_PAGEFAULT_FLAG_WP != 0);
        }
    }
}

/// The descriptor is readable while faults are queued.
impl AsFd for Userfaultfd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
