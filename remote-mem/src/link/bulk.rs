//! Batched reads and writes, and bids for the epoch.

use std::time::Instant;

use zerocopy::IntoBytes;

use super::{LinkError, Pacer, Shaping, accepted};
use crate::net::Socket;
use crate::protocol::{Address, Header, MAX_BATCH, code, send_parts};
use crate::{Epoch, PAGE_SIZE, PageBuf};

/// Requests that may be sent before a reply is read. Their replies must fit the socket's buffer.
const PIPELINE: usize = 16;

pub(crate) struct BulkLink {
    socket: Socket,
    pacer: Pacer,
}

impl BulkLink {
    pub(crate) fn new(socket: Socket, shaping: Shaping) -> Self {
        Self { socket, pacer: Pacer::new(shaping) }
    }

    fn reply(&mut self) -> Result<Header, LinkError> {
        accepted(Header::read(&mut self.socket)?)
    }

    /// Bids for the lease, and returns the epoch that holds afterwards.
    pub(crate) fn claim(&mut self, bid: Epoch) -> Result<Epoch, LinkError> {
        send_parts(&self.socket, [Header::new(code::CLAIM, 0, 0, bid).as_bytes()])?;
        Ok(self.reply()?.epoch)
    }

    /// Reads one batch, and returns the bytes that crossed the link.
    pub(crate) fn read(
        &mut self,
        epoch: Epoch,
        addresses: &[Address],
        pages: &mut [PageBuf],
    ) -> Result<usize, LinkError> {
        let start = Instant::now();
        let request = Header::new(code::READ, addresses.len(), 0, epoch);
        let mut bytes = send_parts(&self.socket, [request.as_bytes(), addresses.as_bytes()])?;
        let reply = self.reply()?;
        reply.read_pages(&mut self.socket, pages)?;
        for (index, page) in pages.iter_mut().enumerate() {
            if reply.is_zero(index) { page.fill(0) } else { bytes += PAGE_SIZE }
        }
        Pacer::wait_until(self.pacer.schedule(start, bytes));
        Ok(bytes + size_of::<Header>())
    }

    /// Writes pages, or with `None` discards them. Returns the bytes that crossed the link, once
    /// the brick has acknowledged them all.
    pub(crate) fn write(
        &mut self,
        epoch: Epoch,
        writes: &[(Address, Option<&PageBuf>)],
    ) -> Result<usize, LinkError> {
        let (start, mut bytes) = (Instant::now(), 0);
        for window in writes.chunks(PIPELINE * MAX_BATCH) {
            for batch in window.chunks(MAX_BATCH) {
                let zeros = batch
                    .iter()
                    .rev()
                    .fold(0, |bits, (_, page)| bits << 1 | u64::from(page.is_none()));
                let header = Header::new(code::WRITE, batch.len(), zeros, epoch);
                let addresses: Vec<_> = batch.iter().map(|(address, _)| *address).collect();
                let pages = batch.iter().filter_map(|(_, page)| page.map(|page| &page[..]));
                let parts = [header.as_bytes(), addresses.as_bytes()].into_iter().chain(pages);
                bytes += send_parts(&self.socket, parts)? + size_of::<Header>();
            }
            for _ in window.chunks(MAX_BATCH) {
                self.reply()?;
            }
        }
        Pacer::wait_until(self.pacer.schedule(start, bytes));
        Ok(bytes)
    }
}
