//! Serves the requests of a client that is attached to a lease.

use std::io::{BufReader, Write};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use zerocopy::IntoBytes;

use super::loan::Loan;
use crate::net::{Stream, WireError};
use crate::protocol::{Address, Header, MAX_BATCH, MAX_RUN, code, send_pages};
use crate::{PAGE_SIZE, PageBuf, SEGMENT_SIZE};

pub(super) struct Session<'a> {
    pub(super) loan: &'a Loan,
    pub(super) stream: &'a Arc<Stream>,
}

impl Session<'_> {
    pub(super) fn run(&self) -> Result<(), WireError> {
        let mut output = &**self.stream;
        // Smaller than a page, so that pages bypass it.
        let mut input = BufReader::with_capacity(1024, output);
        let mut addresses = [Address(0); MAX_BATCH];
        let mut buffer = vec![[0; PAGE_SIZE]; MAX_BATCH];
        loop {
            let request = Header::read(&mut input)?;
            let addresses = request.read_addresses(&mut input, &mut addresses)?;
            let pages = &mut buffer[..addresses.len()];
            let outcome = match request.code {
                code::FETCH | code::READ => match self.read(&request, addresses, pages) {
                    Ok(()) => {
                        send_pages(output, &request, pages)?;
                        continue;
                    }
                    Err(refusal) => Err(refusal),
                },
                code::WRITE => {
                    request.read_pages(&mut input, pages)?;
                    self.write(&request, addresses, pages).map(|()| request.epoch)
                }
                code::DISCARD => self.discard(&request, addresses).map(|()| request.epoch),
                code::CLAIM if request.epoch.nonce != 0 => {
                    self.loan.claim(self.stream, request.epoch, request.zeros).ok_or(code::STALE)
                }
                _ => Err(code::INVALID),
            };
            let (code, epoch) =
                (outcome.err().unwrap_or(code::OK), outcome.unwrap_or(request.epoch));
            output.write_all(Header::new(code, 0, 0, epoch).as_bytes())?;
        }
    }

    fn read(
        &self,
        request: &Header,
        addresses: &[Address],
        pages: &mut [PageBuf],
    ) -> Result<(), u32> {
        let memory = &self.loan.admit(self.stream, request.epoch).ok_or(code::STALE)?.memory;
        self.loan.pages_read.fetch_add(addresses.len() as u64, Ordering::Relaxed);
        for (address, page) in addresses.iter().zip(pages) {
            memory.page(*address).ok_or(code::INVALID)?.copy_to(page);
        }
        Ok(())
    }

    fn discard(&self, request: &Header, addresses: &[Address]) -> Result<(), u32> {
        let count =
            usize::try_from(request.zeros).ok().filter(|count| (1..=MAX_RUN).contains(count));
        let count = count.ok_or(code::INVALID)?;
        for &first in addresses {
            let memory = &self.loan.admit(self.stream, request.epoch).ok_or(code::STALE)?.memory;
            let fits = first.offset_in_segment() + count * PAGE_SIZE <= SEGMENT_SIZE;
            memory.page(first).filter(|_| fits).ok_or(code::INVALID)?;
            self.loan.pages_written.fetch_add(count as u64, Ordering::Relaxed);
            memory.discard(first, count);
        }
        Ok(())
    }

    fn write(&self, request: &Header, addresses: &[Address], pages: &[PageBuf]) -> Result<(), u32> {
        let memory = &self.loan.admit(self.stream, request.epoch).ok_or(code::STALE)?.memory;
        self.loan.pages_written.fetch_add(addresses.len() as u64, Ordering::Relaxed);
        let mut hole = 0;
        for (index, address) in addresses.iter().enumerate() {
            let target = memory.page(*address).ok_or(code::INVALID)?;
            if !request.is_zero(index) {
                target.copy_from(&pages[index]);
                continue;
            }
            hole += 1;
            let next = addresses.get(index + 1).filter(|next| next.follows(*address));
            if next.is_none() || !request.is_zero(index + 1) {
                memory.discard(addresses[index + 1 - hole], std::mem::take(&mut hole));
            }
        }
        Ok(())
    }
}
