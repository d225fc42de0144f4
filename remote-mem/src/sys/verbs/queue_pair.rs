//! A reliable-connection (RC) queue pair, for one-sided reads and writes.

use std::ffi::{CStr, c_void};
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use serde::{Deserialize, Serialize};
use zerocopy::FromZeros;

use super::ffi::{self, QpAttr, QpInitAttr, SendWr, Sge, Transition, Wc};
use super::{Owned, ProtectionDomain, RdmaPriority, Registration, RemoteAddress, check_status};
use crate::identity::random;

/// The width of a packet sequence number.
const PSN_BITS: u32 = 24;
/// The most RDMA reads that are outstanding on the wire, even if the device allows more.
const MAX_OUTSTANDING_READS: u8 = 16;
/// The hop limit in the global route header, which RoCE v2 uses as the IP TTL.
const HOP_LIMIT: u8 = 64;
/// The highest `retry_cnt` that is finite everywhere: with 7, Soft-RoCE retries for ever.
const RETRY_COUNT: u8 = 6;
/// The most completions that one call of [`QueuePair::poll`] takes.
const POLL_BATCH: u8 = 16;

/// What each side must know of the other's queue pair to connect. It is part of the brick protocol.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct QueuePairAddress {
    /// The queue pair number (QPN).
    number: u32,
    /// The first packet sequence number (PSN).
    sequence: u32,
    gid: [u8; 16],
    lid: u16,
    /// A value of `enum ibv_mtu`.
    mtu: u32,
    /// The most RDMA reads that may be outstanding.
    reads: u8,
    /// The priority of this side's packets. A brick's is also the default for its clients.
    priority: RdmaPriority,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// One RDMA read or write.
pub(crate) struct Transfer {
    pub(crate) direction: Direction,
    /// The range of bytes in the local registration.
    pub(crate) local: Range<usize>,
    pub(crate) remote: RemoteAddress,
}

/// A queue pair, with its own completion queue and completion channel.
///
/// Once the queue pair has been dropped, none of its transfers takes effect, whichever side posted
/// it.
pub(crate) struct QueuePair {
    // The fields are in the order in which they must be destroyed.
    qp: Owned<ffi::Qp>,
    cq: Owned<c_void>,
    channel: Owned<ffi::CompChannel>,
    domain: Arc<ProtectionDomain>,
    is_server: bool,
    pub(crate) address: QueuePairAddress,
}

impl QueuePair {
    /// The most transfers that one call of [`Self::post`] takes.
    pub(crate) const MAX_POST: usize = 65;

    /// Creates a queue pair that can have `depth` transfers in flight. The peer may access the
    /// domain's memory only if `is_server` is set.
    pub(crate) fn new(
        domain: &Arc<ProtectionDomain>,
        depth: u16,
        is_server: bool,
    ) -> io::Result<Self> {
        let verbs = domain.verbs;
        let context = domain.context.pointer;
        let (device, port) = domain.query_attributes()?;
        // SAFETY: the objects are new, and each is dropped before those from which it is created.
        let (channel, cq, qp) = unsafe {
            let channel = (verbs.ibv_create_comp_channel)(context);
            let channel = Owned::new(channel, verbs.ibv_destroy_comp_channel)?;
            let cq = (verbs.ibv_create_cq)(context, depth.into(), null_mut(), channel.pointer, 0);
            let cq = Owned::new(cq, verbs.ibv_destroy_cq)?;
            let mut init = QpInitAttr::new_zeroed();
            init.send_cq = cq.pointer;
            init.recv_cq = cq.pointer;
            init.max_send_wr = depth.into();
            init.max_send_sge = 1;
            init.qp_type = ffi::IBV_QPT_RC;
            init.sq_sig_all = 1;
            let qp = (verbs.ibv_create_qp)(domain.handle.pointer, &mut init);
            let qp = Owned::new(qp, verbs.ibv_destroy_qp)?;
            (channel, cq, qp)
        };
        let max_reads = device.max_qp_rd_atom.min(device.max_qp_init_rd_atom);
        let address = QueuePairAddress {
            number: qp.get().qp_num,
            sequence: random::<u32>() >> (u32::BITS - PSN_BITS),
            gid: domain.port.gid.octets(),
            lid: port.lid,
            mtu: port.active_mtu,
            reads: u8::try_from(max_reads).unwrap_or(u8::MAX).min(MAX_OUTSTANDING_READS),
            priority: domain.port.priority,
        };
        let queue = Self { qp, cq, channel, domain: domain.clone(), is_server, address };
        fcntl(queue.poll_fd(), FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        let mut attributes = QpAttr::new_zeroed();
        attributes.port_num = domain.port.number;
        attributes.qp_access_flags = if is_server { ffi::REMOTE_READ_WRITE } else { 0 };
        queue.modify(&mut attributes, ffi::TO_INIT)?;
        Ok(queue)
    }

    fn modify(&self, attributes: &mut QpAttr, transition: Transition) -> io::Result<()> {
        attributes.qp_state = transition.state;
        // SAFETY: the call only reads the attributes.
        check_status(unsafe {
            (self.domain.verbs.ibv_modify_qp)(self.qp.pointer, attributes, transition.mask)
        })
    }

    /// Connects the queue pair to `peer`. The device's retries of a transfer end well within
    /// `timeout`.
    pub(crate) fn connect(&self, peer: &QueuePairAddress, timeout: Duration) -> io::Result<()> {
        let local = &self.address;
        let port = &self.domain.port;
        let mut attributes = QpAttr::new_zeroed();

        let route = &mut attributes.ah_attr;
        route.dgid = peer.gid;
        route.dlid = peer.lid;
        route.is_global = 1;
        route.hop_limit = HOP_LIMIT;
        route.sgid_index = port.gid_index;
        route.port_num = port.number;
        // A client must not be able to raise the priority of the brick's packets.
        let fallback = if self.is_server { RdmaPriority::default() } else { peer.priority };
        route.traffic_class = port.priority.traffic_class.or(fallback.traffic_class).unwrap_or(0);
        route.sl = port.priority.service_level.or(fallback.service_level).unwrap_or(0);

        attributes.dest_qp_num = peer.number;
        attributes.path_mtu = peer.mtu.min(local.mtu);
        attributes.rq_psn = peer.sequence;
        attributes.sq_psn = local.sequence;
        attributes.max_dest_rd_atomic = local.reads;
        attributes.max_rd_atomic = peer.reads.min(local.reads);
        // The local ACK timeout is 4.096 µs times 2 to this power. That gives each attempt at most
        // a 125th of `timeout`, kept between 67 ms and 4.3 s.
        let exponent = (timeout.as_micros() / 512).clamp(1 << 14, 1 << 20).ilog2();
        attributes.timeout = exponent.try_into().expect("it is small");
        attributes.retry_cnt = RETRY_COUNT;

        self.modify(&mut attributes, ffi::TO_RTR)?;
        self.modify(&mut attributes, ffi::TO_RTS)
    }

    /// Posts `transfers` as one chain of work requests, and returns their number. They complete in
    /// order.
    ///
    /// # Panics
    /// If there are more than [`Self::MAX_POST`].
    pub(crate) fn post(
        &self,
        local: &Registration,
        mut transfers: impl Iterator<Item = Transfer>,
    ) -> io::Result<usize> {
        let mut chain = [const { MaybeUninit::<(SendWr, Sge)>::uninit() }; Self::MAX_POST];
        let mut first = null_mut::<SendWr>();
        let mut next = &raw mut first;
        let mut count = 0;
        for (entry, transfer) in chain.iter_mut().zip(&mut transfers) {
            // The device checks that the bytes are within the registration.
            let sge = Sge {
                addr: local.memory.as_ptr().addr() + transfer.local.start,
                length: transfer.local.len().try_into().expect("a batch is small"),
                lkey: local.handle.get().lkey,
            };
            let (request, sge) = entry.write((SendWr::new_zeroed(), sge));
            request.sg_list = sge;
            request.num_sge = 1;
            request.remote_addr = transfer.remote.address;
            request.rkey = transfer.remote.key;
            request.opcode = match transfer.direction {
                Direction::Read => ffi::IBV_WR_RDMA_READ,
                Direction::Write => ffi::IBV_WR_RDMA_WRITE,
            };
            let request: *mut SendWr = request;
            // SAFETY: `next` points to `first` or into the previous entry, and `request` into this
            // one.
            unsafe {
                next.write(request);
                next = &raw mut (*request).next;
            }
            count += 1;
        }
        assert!(transfers.next().is_none(), "more transfers than one chain holds");
        // SAFETY: the call reads the chain, and keeps no pointer into it.
        check_status(unsafe {
            (self.domain.context.get().post_send)(self.qp.pointer, first, &mut null_mut())
        })?;
        Ok(count)
    }

    /// Takes up to [`POLL_BATCH`] completions without blocking, and returns their number.
    ///
    /// Fails if a transfer has failed, after which the queue pair is unusable.
    pub(crate) fn poll(&self) -> io::Result<usize> {
        let mut completions = <[Wc; POLL_BATCH as usize]>::new_zeroed();
        let poll_cq = self.domain.context.get().poll_cq;
        // SAFETY: the call writes at most `POLL_BATCH` entries.
        let count =
            unsafe { poll_cq(self.cq.pointer, POLL_BATCH.into(), completions.as_mut_ptr()) };
        let count =
            usize::try_from(count).map_err(|_| io::Error::other("the RDMA device has failed"))?;
        if let Some(failed) =
            completions[..count].iter().find(|wc| wc.status != ffi::IBV_WC_SUCCESS)
        {
            // SAFETY: the call returns a static C string for any number.
            let cause =
                unsafe { CStr::from_ptr((self.domain.verbs.ibv_wc_status_str)(failed.status)) };
            return Err(io::Error::other(format!("RDMA failed: {}", cause.to_string_lossy())));
        }
        Ok(count)
    }

    /// Clears [`Self::poll_fd`], and makes it readable at the next completion. A completion that
    /// has already arrived does not count, so the caller must poll once more before it blocks.
    pub(crate) fn arm(&self) -> io::Result<()> {
        let verbs = self.domain.verbs;
        // SAFETY: the first call writes only its two arguments. Every event is acknowledged, as
        // `ibv_destroy_cq` requires.
        unsafe {
            if (verbs.ibv_get_cq_event)(self.channel.pointer, &mut null_mut(), &mut null_mut()) == 0
            {
                (verbs.ibv_ack_cq_events)(self.cq.pointer, 1);
            }
            check_status((self.domain.context.get().req_notify_cq)(self.cq.pointer, 0))
        }
    }

    /// Returns the completion channel's descriptor. See [`Self::arm`].
    pub(crate) fn poll_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel keeps the descriptor open.
        unsafe { BorrowedFd::borrow_raw(self.channel.get().fd) }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::c_int;
    use std::net::Ipv6Addr;

    use vm_memory::MmapRegion;

    use super::super::{PortKind, RdmaPort, library};
    use super::*;

    /// Returns a zeroed object that belongs to no device.
    fn fake<T>() -> Owned<T> {
        unsafe extern "C" fn free<T>(object: *mut T) -> c_int {
            // SAFETY: the object is from `calloc`.
            unsafe { libc::free(object.cast()) };
            0
        }
        // SAFETY: the object is new, and `free` frees it.
        unsafe { Owned::new(libc::calloc(1, size_of::<T>()).cast(), free) }.unwrap()
    }

    /// Returns a queue pair and a registration on a fake device, which accepts every post.
    fn fake_queue_pair() -> (QueuePair, Registration) {
        extern "C" fn poll_cq(_: *mut c_void, _: c_int, _: *mut Wc) -> c_int {
            0
        }
        extern "C" fn req_notify_cq(_: *mut c_void, _: c_int) -> c_int {
            0
        }
        extern "C" fn post_send(_: *mut ffi::Qp, _: *mut SendWr, _: *mut *mut SendWr) -> c_int {
            0
        }
        let context = fake::<ffi::Context>();
        // SAFETY: nothing else uses the context. These are its only fields that cannot be zero.
        unsafe {
            (*context.pointer).poll_cq = poll_cq;
            (*context.pointer).req_notify_cq = req_notify_cq;
            (*context.pointer).post_send = post_send;
        }
        let (gid, kind, priority) =
            (Ipv6Addr::UNSPECIFIED, PortKind::RoceV2, RdmaPriority::default());
        let port = RdmaPort { device: "fake".into(), number: 1, gid_index: 0, gid, kind, priority };
        let domain =
            Arc::new(ProtectionDomain { verbs: library().unwrap(), port, handle: fake(), context });
        let memory = Arc::new(MmapRegion::new(4096).unwrap());
        let local = Registration { handle: fake(), memory, _domain: domain.clone() };
        let address = QueuePairAddress {
            number: 0,
            sequence: 0,
            gid: [0; 16],
            lid: 0,
            mtu: 0,
            reads: 0,
            priority,
        };
        (
            QueuePair {
                qp: fake(),
                cq: fake(),
                channel: fake(),
                domain,
                is_server: false,
                address,
            },
            local,
        )
    }

    #[test]
    #[should_panic = "more transfers than one chain holds"]
    fn transfers_beyond_one_chain_are_not_dropped_in_silence() {
        let (queue, local) = fake_queue_pair();
        let remote = local.remote_address();
        let read = |_| Transfer { direction: Direction::Read, local: 0..8, remote };
        let _ = queue.post(&local, (0..=QueuePair::MAX_POST).map(read));
    }
}
