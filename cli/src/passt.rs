//! User networking: starts `passt`, which gives a guest the host's connectivity without privileges.
//! It must be started before the VMM is confined, and exits when the VMM closes its socket.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use api::PortForward;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

/// The same addresses as in QEMU's user networking. The gateway does not stand for the host's loopback.
const OPTIONS: &str = "--foreground --quiet --stderr --fd 0 --ipv4-only --no-map-gw --mtu 1500 \
    --netmask 24 --gateway 10.0.2.2 --dns 10.0.2.3 --dns-forward 10.0.2.3";
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// The length of an ARP frame, which comes before it on the socket.
const ARP_LENGTH: [u8; 4] = 42_u32.to_be_bytes();

/// Asks who has the gateway's address, and waits for the answer. It comes once all ports are open.
fn wait_until_ready(mut socket: &UnixStream) -> io::Result<()> {
    let sender = [2, 0, 0, 0, 0, 1];
    let header = [8, 6, 0, 1, 8, 0, 6, 4, 0, 1];
    let request: [&[u8]; _] = [
        &ARP_LENGTH,
        &[0xff; 6],
        &sender,
        &header,
        &sender,
        &[10, 0, 2, 15],
        &[0; 6],
        &[10, 0, 2, 2],
    ];
    socket.set_read_timeout(Some(START_TIMEOUT))?;
    socket.write_all(&request.concat())?;
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    io::copy(&mut socket.take(u32::from_be_bytes(length).into()), &mut io::sink()).map(drop)
}

/// Fails if the port of `forward` is taken. `passt` itself would go on without it.
fn check_free(&PortForward { is_udp, address, host_port, .. }: &PortForward) -> Result<()> {
    let address = (address, host_port.get());
    let bound = match is_udp {
        true => std::net::UdpSocket::bind(address).map(drop),
        false => std::net::TcpListener::bind(address).map(drop),
    };
    bound.with_context(|| format!("cannot forward the host's port {host_port}"))
}

/// Starts the VMM's user network number `index`, with these `forwards`.
pub(crate) fn start(index: usize, forwards: &[PortForward]) -> Result<()> {
    for (index, forward) in forwards.iter().enumerate() {
        let is_same = |other: &PortForward| {
            (other.is_udp, other.host_port) == (forward.is_udp, forward.host_port)
        };
        ensure!(
            !forwards[..index].iter().any(is_same),
            "the host's port {} is forwarded twice",
            forward.host_port
        );
        check_free(forward)?;
    }
    let ((ours, theirs), (mut messages, errors)) = (UnixStream::pair()?, io::pipe()?);
    // Nobody reads its later messages, for which it must not wait.
    fcntl(&errors, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let mut command = Command::new("passt");
    command.args(OPTIONS.split_whitespace()).args(["--address", PortForward::GUEST_ADDRESS]);
    for PortForward { is_udp, address, host_port, guest_port } in forwards {
        command
            .arg(if *is_udp { "-u" } else { "-t" })
            .arg(format!("{address}/{host_port}:{guest_port}"));
    }
    command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(errors).process_group(0);
    let mut passt =
        command.spawn().context("user networking needs the program passt; install it")?;
    drop(command);
    if wait_until_ready(&ours).is_err() {
        let _ = passt.kill().and_then(|()| passt.wait());
        let mut cause = String::new();
        let _ = messages.read_to_string(&mut cause);
        return Err(anyhow!(
            "passt cannot start; it needs a default route on this host, and says: {}",
            cause.trim()
        ));
    }
    // A closed pipe would end it by SIGPIPE.
    std::mem::forget(messages);
    confine::register_passed(api::user_network_name(index).as_ref(), ours.into());
    Ok(())
}
