//! The URLs at which bricks and VMMs listen: parsing them, and connecting to them.

use std::net::ToSocketAddrs;
use std::path::{self, PathBuf};
use std::str::FromStr;
use std::time::Duration;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use socket2::{SockAddr, Socket, TcpKeepalive, Type};

/// The size of `sun_path`, less its final NUL.
const MAX_SOCKET_PATH: usize = 107;
/// The idle time before the first TCP keepalive probe, and the time between probes.
const KEEPALIVE_PERIOD: Duration = Duration::from_secs(10);

/// The address of a stream socket, written `tcp://HOST:PORT`, `rdma://HOST:PORT` or `unix:PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum Endpoint {
    /// A TCP address, as `HOST:PORT`.
    Tcp(String),
    /// The TCP address, as `HOST:PORT`, over which RDMA queue pairs are set up. Only bricks listen
    /// at such an endpoint.
    Rdma(String),
    /// The path of a Unix socket. Parsing makes it absolute, so that it means the same to every
    /// process on the host.
    Unix(PathBuf),
}

/// The error for text that cannot be parsed as an [`Endpoint`].
#[derive(Debug, thiserror::Error)]
#[error("{text:?} {problem}; write tcp://HOST:PORT, rdma://HOST:PORT or unix:PATH")]
pub struct EndpointError {
    text: String,
    problem: &'static str,
}

impl FromStr for Endpoint {
    type Err = EndpointError;

    fn from_str(text: &str) -> Result<Self, EndpointError> {
        let error = |problem| EndpointError { text: text.to_owned(), problem };
        let (scheme, rest) = text.trim().split_once(':').ok_or(error("is not a URL"))?;
        let rest = rest.strip_prefix("//").unwrap_or(rest);
        match scheme.to_ascii_lowercase().as_str() {
            scheme @ ("tcp" | "rdma") => {
                let address = rest.trim_end_matches('/');
                match address.rsplit_once(':').map(|(host, port)| (host, port.parse::<u16>())) {
                    Some(("", _)) => Err(error("has no host")),
                    Some((_, Ok(_))) if scheme == "tcp" => Ok(Self::Tcp(address.to_owned())),
                    Some((_, Ok(_))) => Ok(Self::Rdma(address.to_owned())),
                    _ => Err(error("has no valid port")),
                }
            }
            "unix" => path::absolute(rest).map(Self::Unix).map_err(|_| error("has no path")),
            _ => Err(error("has an unknown scheme")),
        }
    }
}

impl TryFrom<String> for Endpoint {
    type Error = EndpointError;

    fn try_from(text: String) -> Result<Self, EndpointError> {
        text.parse()
    }
}

impl From<Endpoint> for String {
    fn from(endpoint: Endpoint) -> Self {
        endpoint.to_string()
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(formatter, "tcp://{address}"),
            Self::Rdma(address) => write!(formatter, "rdma://{address}"),
            // Parsing drops one `//` after the scheme, which must not be the path's own.
            Self::Unix(path) if path.as_os_str().as_encoded_bytes().starts_with(b"//") => {
                write!(formatter, "unix://{}", path.display())
            }
            Self::Unix(path) => write!(formatter, "unix:{}", path.display()),
        }
    }
}

impl Endpoint {
    /// Returns whether the endpoint means another socket on each host: it is a Unix socket,
    /// `localhost`, or a loopback address.
    pub fn is_host_local(&self) -> bool {
        let (Self::Tcp(address) | Self::Rdma(address)) = self else { return true };
        address.starts_with("localhost:")
            || address
                .parse::<std::net::SocketAddr>()
                .is_ok_and(|address| address.ip().is_loopback())
    }

    /// Fails if the endpoint is a Unix socket whose path is too long for Linux.
    pub fn check_length(&self) -> io::Result<()> {
        match self {
            Self::Unix(path) if path.as_os_str().len() > MAX_SOCKET_PATH => {
                Err(io::Error::other(format!(
                    "the path has {} bytes, and that of a Unix socket can have at most {MAX_SOCKET_PATH}",
                    path.as_os_str().len()
                )))
            }
            _ => Ok(()),
        }
    }

    /// Returns the host name or IP address, without brackets, or `None` for a Unix socket.
    pub(crate) fn host(&self) -> Option<&str> {
        let (Self::Tcp(address) | Self::Rdma(address)) = self else { return None };
        Some(address.rsplit_once(':').map_or(&**address, |(host, _)| host).trim_matches(['[', ']']))
    }

    /// Resolves the endpoint, and calls `attempt` with a new socket for each address until one call
    /// succeeds. Otherwise returns the last error.
    pub(crate) fn try_each_address<T>(
        &self,
        attempt: impl Fn(Socket, &SockAddr) -> io::Result<T>,
    ) -> io::Result<T> {
        self.check_length()?;
        let addresses = match self {
            Self::Tcp(address) | Self::Rdma(address) => {
                address.to_socket_addrs()?.map(SockAddr::from).collect()
            }
            Self::Unix(path) => vec![SockAddr::unix(path)?],
        };
        let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
        for address in &addresses {
            let socket = || Socket::new(address.domain(), Type::STREAM, None);
            result = result.or_else(|_| attempt(socket()?, address));
        }
        result
    }

    /// Connects without TLS. The connection attempt, and every later read or write, fails after
    /// `timeout`.
    pub fn connect(&self, timeout: Duration) -> io::Result<Socket> {
        self.try_each_address(|socket, address| {
            set_socket_options(&socket, timeout)?;
            // Linux applies the send timeout to connect, for both kinds of socket.
            socket.connect(address).map_err(|error| match error.raw_os_error() {
                Some(libc::EINPROGRESS | libc::EAGAIN) => io::ErrorKind::TimedOut.into(),
                _ => error,
            })?;
            Ok(socket)
        })
    }
}

/// Sets the read and write timeouts, and for TCP also `TCP_NODELAY` and keepalive.
pub(crate) fn set_socket_options(socket: &Socket, timeout: Duration) -> io::Result<()> {
    socket.set_read_timeout(Some(timeout))?;
    socket.set_write_timeout(Some(timeout))?;
    if socket.local_addr()?.is_unix() {
        return Ok(());
    }
    socket.set_tcp_nodelay(true)?;
    // Keepalive detects a dead peer on connections that may be idle, and so cannot use the timeout.
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(KEEPALIVE_PERIOD).with_interval(KEEPALIVE_PERIOD),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_are_read_as_people_type_them() {
        let clean = |text: &str| text.parse::<Endpoint>().unwrap().to_string();
        assert_eq!(clean(" TCP://host:7/ "), "tcp://host:7");
        assert_eq!(clean("tcp:[::1]:7"), "tcp://[::1]:7");
        assert_eq!(clean("RDMA://host:7"), "rdma://host:7");
        assert_eq!(clean("unix:///run/b"), "unix:/run/b");
        assert!(clean("unix:b").starts_with("unix:/"));
    }

    #[test]
    fn only_unix_sockets_and_loopback_are_local_to_a_host() {
        let is_local = |text: &str| text.parse::<Endpoint>().unwrap().is_host_local();
        let local = ["unix:/b", "tcp://localhost:7", "tcp://127.0.0.9:7", "rdma://[::1]:7"];
        assert!(local.into_iter().all(is_local));
        assert!(!["tcp://localhost.example:7", "tcp://10.0.0.1:7"].into_iter().any(is_local));
    }

    #[test]
    fn bad_urls_are_refused_with_the_cause() {
        for (text, cause) in [
            ("host", "not a URL"),
            ("host:7", "unknown scheme"),
            ("tcp://host", "no valid port"),
            ("tcp://host:70000", "no valid port"),
            ("tcp://:7", "no host"),
            ("unix:", "no path"),
        ] {
            assert!(text.parse::<Endpoint>().unwrap_err().to_string().contains(cause), "{text}");
        }
    }
}
