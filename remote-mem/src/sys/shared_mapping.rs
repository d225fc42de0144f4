//! A mapping of a file that can hold huge pages, and socket I/O straight to and from such memory.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};

use nix::errno::Errno;
use vm_memory::VolatileSlice;

use super::region::MADV_COLLAPSE;
use crate::extent::EXTENT_SIZE;

/// Part of a file, mapped for reading and writing at a multiple of 2 MiB. Other processes may
/// change it at any time, so it is reached only through volatile slices.
pub(crate) struct SharedMapping {
    start: usize,
    size: usize,
}

impl SharedMapping {
    pub(crate) fn new(file: &File, offset: u64, size: usize) -> io::Result<Self> {
        let (padded, flags) = (size + EXTENT_SIZE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: it makes a new mapping, wherever there is room.
        let room = Errno::result(unsafe {
            libc::mmap(std::ptr::null_mut(), padded, libc::PROT_NONE, flags, -1, 0)
        })?;
        let room = room.expose_provenance();
        let mapping = Self { start: room.next_multiple_of(EXTENT_SIZE), size };
        drop(Self { start: room, size: mapping.start - room });
        drop(Self { start: mapping.start + size, size: room + EXTENT_SIZE - mapping.start });

        let (access, flags) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        // SAFETY: it replaces the room that `mapping` owns, into which nothing points.
        Errno::result(unsafe {
            libc::mmap(mapping.at(0), size, access, flags, file.as_raw_fd(), offset.cast_signed())
        })?;
        Ok(mapping)
    }

    fn at(&self, offset: usize) -> *mut libc::c_void {
        std::ptr::with_exposed_provenance_mut(self.start + offset)
    }

    /// Returns `None` if `bytes` are not all in the mapping.
    pub(crate) fn slice(&self, bytes: Range<usize>) -> Option<VolatileSlice<'_>> {
        // SAFETY: the bytes are mapped for as long as `self` is borrowed.
        (bytes.start <= bytes.end && bytes.end <= self.size)
            .then(|| unsafe { VolatileSlice::new(self.at(bytes.start).cast(), bytes.len()) })
    }

    /// Makes the 2 MiB at `offset` one huge page with the same contents, if the kernel can.
    pub(crate) fn collapse(&self, offset: usize) {
        let bytes = self.slice(offset..offset + EXTENT_SIZE).expect("the bytes are in the mapping");
        // The kernel collapses no range that is one big hole.
        bytes.copy_to(&mut [0_u8]);
        // SAFETY: the range is in our mapping, and keeps its contents.
        unsafe { libc::madvise(self.at(offset), EXTENT_SIZE, MADV_COLLAPSE) };
    }
}

impl Drop for SharedMapping {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and no slice of it outlives `self`.
        unsafe { libc::munmap(self.at(0), self.size) };
    }
}

fn vector(slice: &VolatileSlice) -> libc::iovec {
    libc::iovec { iov_base: slice.ptr_guard_mut().as_ptr().cast(), iov_len: slice.len() }
}

fn message(vectors: &mut [libc::iovec]) -> libc::msghdr {
    // SAFETY: a `msghdr` of zeros is valid, and names no address and no control data.
    let empty = unsafe { std::mem::zeroed() };
    libc::msghdr { msg_iov: vectors.as_mut_ptr(), msg_iovlen: vectors.len(), ..empty }
}

/// Sends as much of `head` and then of `slices` as `socket` takes without waiting.
pub(crate) fn try_send(
    socket: BorrowedFd,
    head: &[u8],
    slices: &[VolatileSlice],
) -> io::Result<usize> {
    let head = libc::iovec { iov_base: head.as_ptr().cast_mut().cast(), iov_len: head.len() };
    let mut vectors = Vec::from_iter([head].into_iter().chain(slices.iter().map(vector)));
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    // SAFETY: the kernel only reads the vectors, whose memory is borrowed for this call.
    let sent = unsafe { libc::sendmsg(socket.as_raw_fd(), &message(&mut vectors), flags) };
    Ok(Errno::result(sent)?.cast_unsigned())
}

/// Fills as much of `slices` as has arrived on `socket`.
pub(crate) fn try_receive(socket: BorrowedFd, slices: &[VolatileSlice]) -> io::Result<usize> {
    let mut vectors = Vec::from_iter(slices.iter().map(vector));
    let (socket, flags) = (socket.as_raw_fd(), libc::MSG_DONTWAIT);
    // SAFETY: the kernel writes only within the slices, into which no reference points.
    let received = unsafe { libc::recvmsg(socket, &mut message(&mut vectors), flags) };
    Ok(Errno::result(received)?.cast_unsigned())
}
