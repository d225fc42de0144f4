//! Listens at an endpoint, and gives each connection a thread.

use std::fs::{self, Permissions};
use std::io;
use std::net::Shutdown;
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use socket2::Socket;

use super::Endpoint;
use super::endpoint::tune;

const MAX_CONNECTIONS: usize = 4096;

/// Why an endpoint cannot be listened at.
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
}

impl Listener {
    /// Listens at `url`. Unless `insecure`, that must be on loopback or a Unix socket.
    pub fn bind(url: &Endpoint, insecure: bool) -> Result<Self, ListenError> {
        let listen = |socket: Socket, address: &socket2::SockAddr| {
            if !insecure && address.as_socket().is_some_and(|tcp| !tcp.ip().is_loopback()) {
                return Err(io::Error::other(
                    "guest memory would cross the network without authentication or encryption; \
                     listen on loopback, or pass --insecure if the network is trusted",
                ));
            }
            if let Some(path) = address.as_pathname() {
                remove_if_abandoned(path)?;
            }
            socket.set_reuse_address(true)?;
            socket.bind(address)?;
            if let Some(path) = address.as_pathname() {
                fs::set_permissions(path, Permissions::from_mode(0o600))?;
            }
            socket.listen(1024)?;
            let endpoint = match (url, socket.local_addr()?.as_socket()) {
                (Endpoint::Tcp(_), Some(bound)) => Endpoint::Tcp(bound.to_string()),
                (Endpoint::Rdma(_), Some(bound)) => Endpoint::Rdma(bound.to_string()),
                _ => url.clone(),
            };
            Ok(Self { socket: Arc::new(socket), endpoint })
        };
        url.try_each(listen).map_err(|cause| ListenError { url: url.clone(), cause })
    }

    /// Where it listens, with the port that the kernel chose if 0 was asked for.
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The socket, for a server that accepts by itself.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Calls `serve` for each connection, on a thread called `name`, until `self` is dropped.
    pub fn serve(
        &self,
        name: &'static str,
        timeout: Duration,
        serve: impl Fn(Socket) + Send + Sync + 'static,
    ) -> io::Result<()> {
        let (listener, serve) = (self.socket.clone(), Arc::new(serve));
        let start = move |socket: Socket| {
            if Arc::strong_count(&serve) > MAX_CONNECTIONS {
                return Err(io::Error::other(format!("{MAX_CONNECTIONS} are open already")));
            }
            tune(&socket, timeout)?;
            let serve = serve.clone();
            thread::Builder::new().name(name.into()).spawn(move || serve(socket))
        };
        let accept = move || {
            loop {
                match listener.accept().map(|(socket, _)| start(socket)) {
                    Ok(Ok(_)) => {}
                    Err(error) if error.kind() == io::ErrorKind::InvalidInput => return,
                    Ok(Err(error)) | Err(error) => {
                        log::warn!("cannot take a connection: {error}");
                        thread::sleep(Duration::from_millis(10));
                    }
                }
            }
        };
        thread::Builder::new().name("accept".into()).spawn(accept).map(drop)
    }
}

/// Removes the socket file that a killed process left, and nothing else.
fn remove_if_abandoned(path: &Path) -> io::Result<()> {
    let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    let refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
    if is_socket && UnixStream::connect(path).is_err_and(refused) {
        fs::remove_file(path)?;
    }
    Ok(())
}

impl Drop for Listener {
    fn drop(&mut self) {
        // This makes `accept` fail with EINVAL.
        let _ = self.socket.shutdown(Shutdown::Both);
        if let Endpoint::Unix(path) = &self.endpoint {
            let _ = fs::remove_file(path);
        }
    }
}
