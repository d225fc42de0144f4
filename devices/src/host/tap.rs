//! A tap interface on the host. See Linux's `Documentation/networking/tuntap.rst`.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::net::if_::if_nametoindex;

use super::error::HostError;
use super::net_link::VNET_HEADER_SIZE;

/// An open tap, with a non-blocking descriptor for each of its queues.
pub(crate) struct Tap(pub(crate) Vec<File>);

/// Makes an ioctl on `queue` that takes an `ifreq` with `name` and `flags`. Returns the flags that the
/// kernel has left there.
fn ifreq_ioctl(queue: &File, call: libc::Ioctl, name: &str, flags: i32) -> io::Result<i32> {
    let mut request = [0_u8; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[libc::IFNAMSIZ..][..4].copy_from_slice(&flags.to_le_bytes());
    // SAFETY: each of the callers' ioctls reads and writes an `ifreq`, of which `request` has the size.
    Errno::result(unsafe { libc::ioctl(queue.as_raw_fd(), call, request.as_mut_ptr()) })?;
    Ok(u16::from_le_bytes([request[libc::IFNAMSIZ], request[libc::IFNAMSIZ + 1]]).into())
}

impl Tap {
    /// Opens this many `queues` of the tap called `name`. Fails if it does not exist, because a new
    /// tap would be connected to nothing.
    pub(super) fn open(name: &str, queues: usize) -> Result<Self, HostError> {
        if name.len() >= libc::IFNAMSIZ || if_nametoindex(name).is_err() {
            return Err(HostError::NoTap(name.to_owned()));
        }
        let multi_queue = if queues > 1 { libc::IFF_MULTI_QUEUE } else { 0 };
        let flags = libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_VNET_HDR | multi_queue;
        let attach = |_| {
            let queue = File::options().read(true).write(true).open("/dev/net/tun")?;
            ifreq_ioctl(&queue, libc::TUNSETIFF, name, flags).map(|_| queue)
        };
        let tap = (0..queues).map(attach).collect::<io::Result<_>>().and_then(Self::from_queues);
        tap.map_err(|cause| match cause.raw_os_error() {
            Some(libc::EBUSY) => HostError::BusyTap(name.to_owned()),
            Some(libc::EINVAL) => HostError::WrongKindOfTap(name.to_owned()),
            _ => HostError::Tap { name: name.to_owned(), cause },
        })
    }

    /// Sets up `queues`, which are attached to a tap, with no offloads and only the first in use.
    pub(super) fn from_queues(queues: Vec<File>) -> io::Result<Self> {
        for queue in &queues {
            fcntl(queue, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
            if ifreq_ioctl(queue, libc::TUNGETIFF, "", 0)? & libc::IFF_VNET_HDR == 0 {
                return Err(io::Error::other("it was opened without IFF_VNET_HDR"));
            }
            let header = libc::c_int::try_from(VNET_HEADER_SIZE).expect("it is small");
            // SAFETY: reads one `int`.
            Errno::result(unsafe {
                libc::ioctl(queue.as_raw_fd(), libc::TUNSETVNETHDRSZ, &raw const header)
            })?;
        }
        let tap = Self(queues);
        tap.set_active_queues(1);
        // Offloads outlive the process that set them.
        tap.set_offloads(0).map(|()| tap)
    }

    /// Tells the kernel which offloads the frames for the guest may use, as `TUN_F_*` `flags`.
    pub(crate) fn set_offloads(&self, flags: u32) -> io::Result<()> {
        // SAFETY: takes an integer, and touches no memory.
        Errno::result(unsafe {
            libc::ioctl(self.0[0].as_raw_fd(), libc::TUNSETOFFLOAD, libc::c_ulong::from(flags))
        })?;
        Ok(())
    }

    /// Makes the kernel spread frames over only the first `count` queues.
    pub(crate) fn set_active_queues(&self, count: usize) {
        for (index, queue) in self.0.iter().enumerate().skip(1) {
            let flags = if index < count { libc::IFF_ATTACH_QUEUE } else { libc::IFF_DETACH_QUEUE };
            // This fails for a queue that is as it should be.
            let _ = ifreq_ioctl(queue, libc::TUNSETQUEUE, "", flags);
        }
    }

    pub(super) fn receive(&self, queue: usize, frame: &mut [u8]) -> io::Result<usize> {
        (&self.0[queue]).read(frame)
    }

    pub(super) fn send(&self, frame: &[u8]) {
        let _ = (&self.0[0]).write(frame);
    }
}
