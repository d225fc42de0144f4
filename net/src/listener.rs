//! Listens at an endpoint, and serves each connection on a thread of its own.
//!
//! The listener decides who may connect: it enforces the connection limit, and performs the TLS
//! handshake or checks the local user, before the protocol's handler sees a connection.

use std::fmt;
use std::fs;
use std::io;
use std::io::ErrorKind::{Interrupted, WouldBlock};
use std::net::Shutdown;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::stat::{Mode, fchmod};
use parking_lot::Mutex;
use socket2::{SockAddr, Socket};

use crate::connection_limit::ConnectionLimit;
use crate::endpoint::set_socket_options;
use crate::permission::check_client_user;
use crate::revocation::{PeerList, REVOCATION_PERIOD};
use crate::{Endpoint, Stream, Tls};

const DEFAULT_MAX_CONNECTIONS: usize = 4096;
/// The length of the kernel's queue of connections that wait to be accepted.
const BACKLOG: i32 = 1024;
/// The pause after `accept` has failed, for example for lack of file descriptors.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(10);

/// A failure to listen at an endpoint.
#[derive(Debug, thiserror::Error)]
#[error("cannot listen at {url}: {cause}")]
pub struct ListenError {
    url: Endpoint,
    cause: io::Error,
}

/// A listening socket. Dropping it stops the listening and removes a Unix socket's file.
#[derive(Debug)]
pub struct Listener {
    socket: Arc<Socket>,
    endpoint: Endpoint,
    tls: Option<Tls>,
    max_connections: usize,
    checks_user: bool,
}

impl Listener {
    /// Listens at `url` without TLS. Unless `insecure` is set, fails for any address but loopback
    /// or a Unix socket.
    pub fn bind(url: &Endpoint, insecure: bool) -> Result<Self, ListenError> {
        Self::bind_with_tls(url, None, insecure)
    }

    /// Like [`Self::bind`], but with `tls` any address is allowed, and every TCP client must
    /// authenticate with a certificate. A Unix socket never uses TLS.
    pub fn bind_with_tls(
        url: &Endpoint,
        tls: Option<&Tls>,
        insecure: bool,
    ) -> Result<Self, ListenError> {
        let tls = tls.filter(|_| url.host().is_some());
        let listen = |socket: Socket, address: &SockAddr| {
            if tls.is_none()
                && !insecure
                && address.as_socket().is_some_and(|tcp| !tcp.ip().is_loopback())
            {
                return Err(io::Error::other(
                    "anybody on the network could get in; listen on loopback, pass --tls DIR if this is for \
                     a brick or a migration, or pass --insecure if the network is trusted",
                ));
            }
            if let Some(path) = address.as_pathname() {
                remove_stale_socket(path)?;
                // Linux gives the file the mode of its socket, so it is private from the start.
                fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
            }
            socket.set_reuse_address(true)?;
            socket.bind(address)?;
            socket.listen(BACKLOG)?;
            let endpoint = match (url, socket.local_addr()?.as_socket()) {
                (Endpoint::Tcp(_), Some(bound)) => Endpoint::Tcp(bound.to_string()),
                (Endpoint::Rdma(_), Some(bound)) => Endpoint::Rdma(bound.to_string()),
                _ => url.clone(),
            };
            Ok(Self {
                socket: Arc::new(socket),
                endpoint,
                tls: tls.cloned(),
                max_connections: DEFAULT_MAX_CONNECTIONS,
                checks_user: false,
            })
        };
        url.try_each_address(listen).map_err(|cause| ListenError { url: url.clone(), cause })
    }

    /// Wraps a Unix `socket` that another process has made listen.
    pub fn from_unix_socket(socket: Socket) -> io::Result<Self> {
        let path = socket.local_addr()?.as_pathname().map(Path::to_owned);
        let path = path.ok_or(io::Error::other("it is not a Unix socket with a path"))?;
        socket.set_nonblocking(false)?;
        Ok(Self {
            socket: Arc::new(socket),
            endpoint: Endpoint::Unix(path),
            tls: None,
            max_connections: DEFAULT_MAX_CONNECTIONS,
            checks_user: false,
        })
    }

    /// Makes [`Self::serve`] refuse connections while `max` are open. The default is 4,096.
    #[must_use]
    pub fn with_max_connections(mut self, max: usize) -> Self {
        self.max_connections = max;
        self
    }

    /// Makes a TCP listener without TLS close the connections of local users other than root and our
    /// own. A Unix socket is guarded by the mode of its file.
    #[must_use]
    pub fn own_user_only(mut self) -> Self {
        self.checks_user = self.endpoint.host().is_some();
        self
    }

    /// Waits for one client, skipping any that [`Self::own_user_only`] refuses. Performs no TLS
    /// handshake.
    pub fn accept(&self) -> io::Result<Socket> {
        loop {
            let (socket, _) = self.socket.accept()?;
            if !self.checks_user || is_own_user(&socket) {
                return Ok(socket);
            }
        }
    }

    /// Returns the listening address, with the port that the kernel chose if the URL had port 0.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// Returns the listener's TLS configuration, if it uses TLS.
    pub fn tls(&self) -> Option<&Tls> {
        self.tls.as_ref()
    }

    /// Returns the listening socket, for a server that has its own accept loop.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Starts accepting in the background until the listener is dropped, and calls `handler` for
    /// each connection on a new thread called `name`. `timeout` bounds the TLS handshake, and each
    /// later read or write.
    pub fn serve(
        &self,
        name: &'static str,
        timeout: Duration,
        handler: impl Fn(Stream) + Send + Sync + 'static,
    ) -> io::Result<()> {
        let listener = self.socket.clone();
        let handler = Arc::new(handler);
        let limit = ConnectionLimit::new(self.max_connections);
        let tls = self.tls.clone();
        let peers = PeerList::default();
        let checks_user = self.checks_user;
        let watched = tls.clone().map(|tls| (tls, peers.clone()));
        // Linux applies the read timeout to `accept`, which lets the loop check for revocations.
        listener.set_read_timeout(tls.as_ref().map(|_| REVOCATION_PERIOD))?;
        let spawn_handler = move |socket: Socket, peer: SockAddr| {
            let handshake_from = tls.as_ref().and(peer.as_socket()).map(|peer| peer.ip());
            let permit = limit.acquire(handshake_from)?;
            let (limit, tls, handler, peers) =
                (limit.clone(), tls.clone(), handler.clone(), peers.clone());
            set_socket_options(&socket, timeout)?;
            thread::Builder::new().name(name.into()).spawn(move || {
                let Some((tls, address)) = tls.zip(handshake_from) else {
                    if !checks_user || is_own_user(&socket) {
                        handler(socket.into());
                    }
                    return;
                };
                // Trade the handshake's permit for that of an established connection.
                let established = Stream::accept(socket, &tls, timeout)
                    .and_then(|stream| Ok((stream, limit.acquire(None)?)));
                drop(permit);
                match established {
                    Ok((stream, _permit)) => {
                        if let Some(peer) = stream.tls_peer() {
                            peers.add(peer);
                        }
                        handler(stream);
                    }
                    Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
                    Err(error) => log_refusal(format_args!("from {address}: {error}")),
                }
            })
        };
        let accept = move || {
            let mut last_check = Instant::now();
            loop {
                if let Some((tls, peers)) = &watched
                    && last_check.elapsed() >= REVOCATION_PERIOD / 2
                {
                    tls.close_revoked(peers);
                    last_check = Instant::now();
                }
                match listener.accept().map(|(socket, peer)| spawn_handler(socket, peer)) {
                    Ok(Ok(_)) => {}
                    Err(error) if matches!(error.kind(), WouldBlock | Interrupted) => {}
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Ok(Err(error)) => log_refusal(format_args!("at once: {error}")),
                    Err(error) => {
                        log::warn!("cannot take a connection: {error}");
                        thread::sleep(ACCEPT_RETRY_DELAY);
                    }
                }
            }
        };
        thread::Builder::new().name("accept".into()).spawn(accept).map(drop)
    }
}

/// Whether the client of `socket` is root or our own user. A refusal is logged.
fn is_own_user(socket: &Socket) -> bool {
    let result = check_client_user(socket);
    if let Err(cause) = &result {
        log_refusal(format_args!("because {cause}"));
    }
    result.is_ok()
}

/// Logs a refused connection, at most once a second, because anybody can cause refusals.
fn log_refusal(details: fmt::Arguments) {
    static LAST_LOGGED: Mutex<Option<Instant>> = Mutex::new(None);
    let mut last = LAST_LOGGED.lock();
    if last.is_none_or(|time| time.elapsed() > Duration::from_secs(1)) {
        *last = Some(Instant::now());
        drop(last);
        log::warn!("refused a connection {details}");
    }
}

/// Removes `path` if it is a Unix socket at which nothing listens, such as a killed process leaves.
fn remove_stale_socket(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).is_err_and(refused) {
        fs::remove_file(path)?;
    }
    Ok(())
}

impl Drop for Listener {
    fn drop(&mut self) {
        // This makes `accept` fail with `EINVAL`, which ends the thread of `serve`.
        let _ = self.socket.shutdown(Shutdown::Both);
        if let Endpoint::Unix(path) = &self.endpoint {
            let _ = fs::remove_file(path);
        }
    }
}
