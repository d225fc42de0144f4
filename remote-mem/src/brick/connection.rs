//! Serves one client's connection.

use std::io::{self, BufReader, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use vmm_sys_util::sock_ctrl_msg::ScmSocket;
use zerocopy::IntoBytes;

use super::ledger::Ledger;
use super::loan::Loan;
use crate::net::{self, Socket, WireError};
use crate::protocol::{
    Address, Answer, Header, MAX_BATCH, MAX_OPENING, Opening, PROTOCOL, Refusal, code, send_pages,
};
use crate::{Channel, PAGE_SIZE, PageBuf};

const MAX_NAME: usize = 128;

/// `local` says that the client is on this host, and can share memory with us.
pub(super) fn serve(ledger: &Ledger, socket: Socket, local: bool) {
    match open(ledger, &Arc::new(socket), local) {
        Ok(()) | Err(WireError::Closed) => {}
        Err(error @ WireError::Io(_)) => log::debug!("dropped a client: {error}"),
        Err(error) => log::warn!("dropped a client: {error}"),
    }
}

fn open(ledger: &Ledger, socket: &Arc<Socket>, local: bool) -> Result<(), WireError> {
    PROTOCOL.greet(&**socket)?;
    let answer = match net::receive(&**socket, MAX_OPENING)? {
        Opening::Status => Ok(Answer::Status(ledger.status())),
        Opening::Lend { name, .. } if name.len() > MAX_NAME => Err(Refusal::Invalid),
        Opening::Lend { lease, key, epoch, name, segments } => {
            ledger.lend(lease, key, epoch, name, segments).map(Answer::Lent)
        }
        Opening::Release { lease, key, epoch } => {
            ledger.release(lease, &key, epoch).map(|()| Answer::Done)
        }
        Opening::Reclaim { lease } => ledger.reclaim(lease, Duration::ZERO).map(|()| Answer::Done),
        Opening::Attach { brick, .. } if brick != ledger.id => Err(Refusal::OtherBrick),
        Opening::Attach { lease, key, client, channel, .. } => {
            let attach =
                |loan: Arc<Loan>| loan.attach(socket.clone(), client, channel).map(|()| loan);
            match ledger.open(lease, &key).and_then(attach) {
                Ok(loan) => {
                    let session = Session { loan: &loan, socket };
                    let result =
                        session.welcome(ledger, channel, local).and_then(|()| session.run());
                    loan.detach(socket);
                    return result;
                }
                Err(refusal) => Err(refusal),
            }
        }
    };
    net::send(&**socket, &answer.unwrap_or_else(Answer::Refused)).map(drop)
}

struct Session<'a> {
    loan: &'a Loan,
    socket: &'a Arc<Socket>,
}

impl Session<'_> {
    fn welcome(&self, ledger: &Ledger, channel: Channel, local: bool) -> Result<(), WireError> {
        // Only the bulk channel has a heartbeat, and a local client's death closes its socket.
        if local || channel == Channel::Demand {
            self.socket.set_read_timeout(None)?;
        }
        let shared = local && channel == Channel::Demand;
        net::send(&**self.socket, &Answer::Attached { shaping: ledger.settings.shaping, shared })?;
        if shared {
            let file = self.loan.memory.read_only_file()?;
            let stream = UnixStream::from(OwnedFd::from(self.socket.try_clone()?));
            stream.send_with_fd(&[0_u8][..], file.as_raw_fd()).map_err(io::Error::from)?;
        }
        Ok(())
    }

    fn run(&self) -> Result<(), WireError> {
        let mut output = &**self.socket;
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
                code::CLAIM if request.epoch.nonce != 0 => {
                    self.loan.claim(self.socket, request.epoch).ok_or(code::STALE)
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
        let _owner = self.loan.admit(self.socket, request.epoch).ok_or(code::STALE)?;
        for (address, page) in addresses.iter().zip(pages) {
            self.loan.memory.page(*address).ok_or(code::INVALID)?.copy_to(page);
        }
        Ok(())
    }

    fn write(&self, request: &Header, addresses: &[Address], pages: &[PageBuf]) -> Result<(), u32> {
        let memory = &self.loan.memory;
        let _owner = self.loan.admit(self.socket, request.epoch).ok_or(code::STALE)?;
        let mut hole = 0;
        for (index, address) in addresses.iter().enumerate() {
            let target = memory.page(*address).ok_or(code::INVALID)?;
            if !request.is_zero(index) {
                target.copy_from(&pages[index]);
                continue;
            }
            hole += 1;
            let next = addresses.get(index + 1);
            if !next.is_some_and(|next| next.0 == address.0 + 1 && request.is_zero(index + 1)) {
                memory.discard(addresses[index + 1 - hole], std::mem::take(&mut hole));
            }
        }
        Ok(())
    }
}
