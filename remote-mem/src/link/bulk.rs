//! Batched reads and writes, and bids for the epoch.

use std::time::Instant;

use zerocopy::IntoBytes;

use super::{LinkError, Pacer, RdmaBulk, Shaping, accepted};
use crate::net::Stream;
use crate::protocol::{Address, Header, MAX_BATCH, MAX_RUN, code, send_parts};
use crate::{Epoch, PAGE_SIZE, PageBuf};

/// Requests that may be sent before a reply is read. Their replies must fit the socket's buffer.
const PIPELINE: usize = 16;

pub(crate) struct BulkLink {
    stream: Stream,
    pacer: Pacer,
    /// What carries the pages, if not the socket.
    rdma: Option<RdmaBulk>,
}

impl BulkLink {
    pub(crate) fn new(stream: Stream, shaping: Shaping) -> Self {
        Self { stream, pacer: Pacer::new(shaping), rdma: None }
    }

    pub(crate) fn with_rdma(self, rdma: Option<RdmaBulk>) -> Self {
        Self { rdma, ..self }
    }

    fn reply(&mut self) -> Result<Header, LinkError> {
        accepted(Header::read(&mut &self.stream)?)
    }

    /// Bids for the lease with a table of this `version`, and returns the epoch that holds afterwards.
    pub(crate) fn claim(&mut self, bid: Epoch, version: u64) -> Result<Epoch, LinkError> {
        send_parts(&self.stream, [Header::new(code::CLAIM, 0, version, bid).as_bytes()])?;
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
        let bytes = match &mut self.rdma {
            Some(rdma) => rdma.read(addresses, pages).map(|()| size_of_val(pages))?,
            None => self.ask_for(epoch, addresses, pages)?,
        };
        Pacer::wait_until(self.pacer.schedule(start, bytes));
        Ok(bytes)
    }

    fn ask_for(
        &mut self,
        epoch: Epoch,
        addresses: &[Address],
        pages: &mut [PageBuf],
    ) -> Result<usize, LinkError> {
        let request = Header::new(code::READ, addresses.len(), 0, epoch);
        let mut bytes = send_parts(&self.stream, [request.as_bytes(), addresses.as_bytes()])?;
        let reply = self.reply()?;
        reply.read_pages(&mut &self.stream, pages)?;
        for (index, page) in pages.iter_mut().enumerate() {
            if reply.is_zero(index) { page.fill(0) } else { bytes += PAGE_SIZE }
        }
        Ok(bytes + size_of::<Header>())
    }

    /// Writes pages, or with `None` discards them. Returns the bytes that crossed the link, once
    /// the brick has acknowledged them all.
    pub(crate) fn write(
        &mut self,
        epoch: Epoch,
        writes: &[(Address, Option<&PageBuf>)],
    ) -> Result<usize, LinkError> {
        let start = Instant::now();
        let bytes = if let Some(rdma) = &mut self.rdma {
            let pages: Vec<_> = writes.iter().filter_map(|&(at, page)| Some((at, page?))).collect();
            pages.chunks(MAX_BATCH).try_for_each(|batch| rdma.write(batch))?;
            let discards: Vec<_> =
                writes.iter().copied().filter(|(_, page)| page.is_none()).collect();
            pages.len() * PAGE_SIZE + self.send(epoch, &discards)?
        } else {
            self.send(epoch, writes)?
        };
        Pacer::wait_until(self.pacer.schedule(start, bytes));
        Ok(bytes)
    }

    /// Discards runs of so many pages. Each request is for a batch of short ones, or for one long one.
    pub(crate) fn discard(
        &mut self,
        epoch: Epoch,
        runs: &mut [(usize, Address)],
    ) -> Result<(), LinkError> {
        runs.sort_by_key(|(count, _)| *count);
        let alike = runs.chunk_by(|a, b| a.0 == b.0);
        let batches = Vec::from_iter(
            alike.flat_map(|runs| runs.chunks((MAX_RUN / runs[0].0).min(MAX_BATCH))),
        );
        for window in batches.chunks(PIPELINE) {
            for batch in window {
                let header = Header::new(code::DISCARD, batch.len(), batch[0].0 as u64, epoch);
                let addresses = Vec::from_iter(batch.iter().map(|(_, address)| *address));
                send_parts(&self.stream, [header.as_bytes(), addresses.as_bytes()])?;
            }
            window.iter().try_for_each(|_| self.reply().map(drop))?;
        }
        Ok(())
    }

    fn send(
        &mut self,
        epoch: Epoch,
        writes: &[(Address, Option<&PageBuf>)],
    ) -> Result<usize, LinkError> {
        let mut bytes = 0;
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
                bytes += send_parts(&self.stream, parts)? + size_of::<Header>();
            }
            for _ in window.chunks(MAX_BATCH) {
                self.reply()?;
            }
        }
        Ok(bytes)
    }
}
