//! One connection, with or without TLS.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::net::Shutdown;
use std::time::Duration;

use rustls::pki_types::ServerName;
use rustls::{ClientConnection, ServerConnection};
use socket2::Socket;

use super::cipher::Cipher;
use super::{Endpoint, Tls};

/// One thread may read it while another writes. After a write has failed, no other may follow.
pub struct Stream {
    socket: Socket,
    cipher: Option<Box<Cipher>>,
}

impl From<Socket> for Stream {
    fn from(socket: Socket) -> Self {
        Self { socket, cipher: None }
    }
}

impl Stream {
    /// Connects as [`Endpoint::connect`] does. With `tls`, any peer but one on a Unix socket must have a
    /// certificate for the URL's host.
    pub fn connect(url: &Endpoint, tls: Option<&Tls>, timeout: Duration) -> io::Result<Self> {
        let socket = url.connect(timeout)?;
        let Some((tls, host)) = tls.zip(url.host()) else { return Ok(socket.into()) };
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let session = ClientConnection::new(tls.client.clone(), name).map_err(io::Error::other)?;
        let cipher = Cipher::agree(session.into(), &socket, timeout)?;
        Ok(Self { socket, cipher: Some(cipher.into()) })
    }

    pub(super) fn accept(socket: Socket, tls: &Tls, timeout: Duration) -> io::Result<Self> {
        let session = ServerConnection::new(tls.server.clone()).map_err(io::Error::other)?;
        let cipher = Cipher::agree(session.into(), &socket, timeout)?;
        Ok(Self { socket, cipher: Some(cipher.into()) })
    }

    /// The socket, for its options and for polling.
    pub fn socket(&self) -> &Socket {
        &self.socket
    }

    /// Whether its bytes go to the socket as they are, with no TLS.
    pub(crate) fn is_plain(&self) -> bool {
        self.cipher.is_none()
    }

    /// The socket of a stream that has no TLS.
    pub fn into_socket(self) -> Socket {
        assert!(self.cipher.is_none(), "its bytes would be sent in clear");
        self.socket
    }

    /// Wakes whoever waits to read or to write. It does not matter if the connection has ended already.
    pub fn shut(&self, how: Shutdown) {
        let _ = self.socket.shutdown(how);
    }

    /// Whether it has taken bytes from the socket that nobody has read, of which a poll would not tell.
    pub(crate) fn has_read_ahead(&self) -> bool {
        self.cipher.as_ref().is_some_and(|cipher| cipher.has_read_ahead())
    }
}

impl Read for &Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        match &self.cipher {
            Some(cipher) => cipher.read(&self.socket, buffer),
            None => (&self.socket).read(buffer),
        }
    }

    fn read_vectored(&mut self, parts: &mut [IoSliceMut]) -> io::Result<usize> {
        match (&self.cipher, parts.iter_mut().find(|part| !part.is_empty())) {
            (Some(cipher), Some(first)) => cipher.read(&self.socket, first),
            _ => (&self.socket).read_vectored(parts),
        }
    }
}

impl Write for &Stream {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.write_vectored(&[IoSlice::new(bytes)])
    }

    fn write_vectored(&mut self, parts: &[IoSlice]) -> io::Result<usize> {
        match &self.cipher {
            Some(cipher) => cipher.write(&self.socket, parts),
            None => self.socket.send_vectored_with_flags(parts, libc::MSG_NOSIGNAL),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
