//! For Linux guests. `vsock echo PORT` echoes every connection to that port. `vsock call PORT` sends
//! its input to that port of the host, and prints the answer.

use std::ffi::c_int;
use std::io;
use std::net::Shutdown;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::net::UnixStream;

const AF_VSOCK: u16 = 40;
const SOCK_STREAM: c_int = 1;
const HOST: u32 = 2;

/// `sockaddr_vm`: the family, the port, the CID and padding.
type Address = [u32; 4];

unsafe extern "C" {
    safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    safe fn bind(socket: c_int, address: &Address, size: u32) -> c_int;
    safe fn connect(socket: c_int, address: &Address, size: u32) -> c_int;
    safe fn listen(socket: c_int, backlog: c_int) -> c_int;
    safe fn accept(socket: c_int, no_address: usize, no_size: usize) -> c_int;
}

fn checked(result: c_int) -> io::Result<c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// The standard library has no type for it, but reads and writes any stream socket alike.
fn stream(descriptor: c_int) -> io::Result<UnixStream> {
    // SAFETY: callers pass one that the kernel has just returned.
    checked(descriptor).map(|descriptor| unsafe { UnixStream::from_raw_fd(descriptor) })
}

fn main() -> io::Result<()> {
    let words = Vec::from_iter(std::env::args());
    let port =
        words.get(2).and_then(|port| port.parse().ok()).ok_or(io::ErrorKind::InvalidInput)?;
    let ours = stream(socket(AF_VSOCK.into(), SOCK_STREAM, 0))?;
    if words[1] == "call" {
        checked(connect(ours.as_raw_fd(), &[AF_VSOCK.into(), port, HOST, 0], 16))?;
        io::copy(&mut io::stdin(), &mut &ours)?;
        ours.shutdown(Shutdown::Write)?;
        return io::copy(&mut &ours, &mut io::stdout()).map(drop);
    }
    checked(bind(ours.as_raw_fd(), &[AF_VSOCK.into(), port, u32::MAX, 0], 16))?;
    checked(listen(ours.as_raw_fd(), 8))?;
    println!("listening");
    loop {
        let peer = stream(accept(ours.as_raw_fd(), 0, 0))?;
        std::thread::spawn(move || {
            let _ = io::copy(&mut &peer, &mut &peer);
            println!("ended");
        });
    }
}
