//! A disk on an NBD server.
//!
//! Concurrent requests share one connection, and a receiver thread hands each reply to the thread
//! that waits for it. After a failure, the next request reconnects.

#[cfg(any(test, feature = "fuzzing"))]
pub(super) mod fuzzing;

use std::collections::HashMap;
use std::io::{self, Read, Write};
use std::net::{Shutdown, ToSocketAddrs};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use disk_path::nbd::{DEFAULT_PORT, export_name, socket_path};
use parking_lot::Mutex;
use socket2::{SockAddr, Socket, TcpKeepalive, Type};
use url::Url;

use super::export_lock::ExportLock;
use super::nbd_protocol::{
    ExportInfo, NBD_CMD_DISC, NBD_CMD_FLAG_NO_HOLE, NBD_CMD_FLUSH, NBD_CMD_READ, NBD_CMD_TRIM,
    NBD_CMD_WRITE, NBD_CMD_WRITE_ZEROES, NBD_ENOSPC, NBD_ESHUTDOWN, NBD_FLAG_READ_ONLY,
    NBD_FLAG_SEND_FLUSH, NBD_FLAG_SEND_TRIM, NBD_FLAG_SEND_WRITE_ZEROES, ReplyHeader, Request,
    handshake, protocol_error,
};
use super::storage::{Storage, lost_writes};

const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(100);

/// Wraps a failure to reach the server in a transient error, so that the request is retried.
fn outage(cause: io::Error) -> io::Error {
    io::Error::new(
        io::ErrorKind::HostUnreachable,
        format!("the NBD server is out of reach: {cause}"),
    )
}

/// A request that has been sent, and has not been answered.
struct PendingRequest {
    /// The size of the data that follows a successful reply.
    reply_size: usize,
    result: mpsc::Sender<io::Result<Vec<u8>>>,
    is_flush: bool,
    /// Whether the connection must be kept until this request is answered.
    keeps_connection: bool,
    /// Whether the connection is being kept for this request. No new request is sent meanwhile.
    is_overdue: bool,
}

/// One connection to the server, in the transmission phase.
struct Connection {
    socket: Socket,
    /// The cookie of the last request. Held while a request is sent, and taken before `pending`.
    last_cookie: Mutex<u64>,
    /// The unanswered requests, by cookie. `None` once the connection is closed.
    pending: Mutex<Option<HashMap<u64, PendingRequest>>>,
    /// Whether the server has failed a flush, even one that nobody was waiting for any more.
    has_failed_flush: AtomicBool,
}

impl Connection {
    /// Reads one reply, and passes it to the thread that sent the request. After an error the
    /// connection must be closed.
    fn receive_reply(&self) -> io::Result<()> {
        let mut stream = &self.socket;
        let reply = ReplyHeader::read(stream)?;
        let request =
            self.pending.lock().as_mut().and_then(|pending| pending.remove(&reply.cookie));
        let request = request.filter(|_| reply.has_valid_magic()).ok_or_else(protocol_error)?;
        let result = match reply.error {
            0 => {
                let mut data = vec![0; request.reply_size];
                stream.read_exact(&mut data)?;
                Ok(data)
            }
            // The sender gets no result, so it gives up this connection and tries another.
            NBD_ESHUTDOWN => return Ok(()),
            NBD_ENOSPC => {
                Err(io::Error::new(io::ErrorKind::StorageFull, "the NBD server has no space left"))
            }
            error => Err(io::Error::other(format!("the server answers with error {error}"))),
        };
        self.has_failed_flush.fetch_or(request.is_flush && result.is_err(), Ordering::SeqCst);
        let _ = request.result.send(result);
        Ok(())
    }

    /// Closes the connection, and wakes all threads that wait for replies. `NBD_CMD_DISC` is sent
    /// first, unless that would block.
    fn close(&self) {
        if let Some(_send_guard) = self.last_cookie.try_lock() {
            let disconnect = Request { command: NBD_CMD_DISC, offset: 0, size: 0, data: &[] };
            let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
            let _ = self.socket.send_with_flags(&disconnect.header(0), flags);
        }
        let _ = self.socket.shutdown(Shutdown::Both);
        *self.pending.lock() = None;
    }

    /// Closes the connection after a request has failed or timed out, if that is safe.
    ///
    /// The server may still carry out a write that it has been sent, however late, and over a newer
    /// one. So a connection with unanswered writes is kept until they are answered, or until the server
    /// closes it. So is one with unflushed writes, because a new connection could not vouch for them.
    fn close_if_safe(&self) {
        let mut must_keep = false;
        for request in self.pending.lock().iter_mut().flat_map(HashMap::values_mut) {
            if request.keeps_connection {
                request.is_overdue = true;
                must_keep = true;
            }
        }
        if !must_keep {
            self.close();
        }
    }

    /// Sends `request`, and returns the server's reply. Returns `None` if the connection is closed or
    /// has an overdue request, or if there is no reply within `timeout`.
    fn request(
        &self,
        request: &Request,
        has_unflushed: bool,
        timeout: Duration,
    ) -> Option<io::Result<Vec<u8>>> {
        let (sender, receiver) = mpsc::channel();
        let mut cookie = self.last_cookie.try_lock_for(timeout)?;
        *cookie += 1;
        let entry = PendingRequest {
            reply_size: if request.command == NBD_CMD_READ { request.size as usize } else { 0 },
            result: sender,
            is_flush: request.command == NBD_CMD_FLUSH,
            keeps_connection: has_unflushed || request.command != NBD_CMD_READ,
            is_overdue: false,
        };
        {
            let mut pending = self.pending.lock();
            let pending = pending.as_mut()?;
            if pending.values().any(|other| other.is_overdue) {
                return None;
            }
            pending.insert(*cookie, entry);
        }
        let sent = (&self.socket)
            .write_all(&request.header(*cookie))
            .and_then(|()| (&self.socket).write_all(request.data));
        if sent.is_err() {
            // Nothing may follow half a request.
            let _ = self.socket.shutdown(Shutdown::Write);
            self.close_if_safe();
            return None;
        }
        drop(cookie);
        receiver.recv_timeout(timeout).inspect_err(|_| self.close_if_safe()).ok()
    }
}

/// A client of one export, which reconnects as needed.
pub(super) struct NbdClient {
    url: Url,
    timeout: Duration,
    size: u64,
    /// The export's transmission flags.
    flags: u16,
    connection: Mutex<Arc<Connection>>,
    /// `None` if the disk is read-only.
    lock: Option<ExportLock>,
    /// Whether there have been writes since the last flush.
    has_unflushed_writes: AtomicBool,
    /// Whether a connection was lost with unflushed writes. The server may have restarted and lost
    /// them, which the next flush must report.
    may_have_lost_writes: AtomicBool,
}

/// Connects a socket to the server at `url`, trying each of its addresses in turn.
fn connect_socket(url: &Url, timeout: Duration) -> io::Result<Socket> {
    let addresses: Vec<SockAddr> = match (url.scheme(), url.host_str(), socket_path(url)) {
        ("nbd", Some(host), _) => {
            let address = format!("{host}:{}", url.port().unwrap_or(DEFAULT_PORT));
            address.to_socket_addrs()?.map(SockAddr::from).collect()
        }
        ("nbd+unix", _, Some(path)) => {
            vec![SockAddr::unix(crate::host::socket_path::checked(&path)?)?]
        }
        _ => {
            return Err(io::Error::other(
                "write nbd://HOST[:PORT]/EXPORT or nbd+unix:///EXPORT?socket=PATH; there is no TLS",
            ));
        }
    };
    let connect = |address: &SockAddr| {
        let socket = Socket::new(address.domain(), Type::STREAM, None)?;
        // Linux applies the write timeout to connecting too.
        socket.set_read_timeout(Some(timeout)).and(socket.set_write_timeout(Some(timeout)))?;
        if !address.is_unix() {
            // Nothing but a keepalive ends a connection that is kept for a dead server.
            let keepalive =
                TcpKeepalive::new().with_time(KEEPALIVE_INTERVAL).with_interval(KEEPALIVE_INTERVAL);
            socket.set_tcp_nodelay(true).and(socket.set_tcp_keepalive(&keepalive))?;
        }
        socket.connect(address).map(|()| socket)
    };
    let mut result = Err(io::ErrorKind::AddrNotAvailable.into());
    for address in &addresses {
        result = connect(address);
        if result.is_ok() {
            break;
        }
    }
    result
}

/// Connects to the export at `url`, and starts the connection's receiver thread.
fn open_connection(url: &Url, timeout: Duration) -> io::Result<(Arc<Connection>, ExportInfo)> {
    let socket = connect_socket(url, timeout)?;
    let name = export_name(url);
    let export = handshake(&socket, &name).map_err(|error| match error.kind() {
        io::ErrorKind::WouldBlock => io::Error::other(
            "its server is silent; qemu-nbd takes one client unless it has --shared=0 --persistent",
        ),
        _ => error,
    })?;
    // From here on there is no socket timeout: half a request would ruin the connection.
    socket.set_read_timeout(None).and(socket.set_write_timeout(None))?;
    let connection = Arc::new(Connection {
        socket,
        last_cookie: 0.into(),
        pending: Some(HashMap::new()).into(),
        has_failed_flush: false.into(),
    });
    let receiver = connection.clone();
    thread::Builder::new().name("nbd".into()).spawn(move || {
        confine::Role::Device.assume();
        while receiver.receive_reply().is_ok() {}
        receiver.close();
    })?;
    Ok((connection, export))
}

impl NbdClient {
    /// Connects to the export at `url`. Fails if it is read-only and the disk is not.
    pub(super) fn connect(url: &str, read_only: bool, timeout: Duration) -> io::Result<Self> {
        let url = Url::parse(url).map_err(io::Error::other)?;
        let (connection, ExportInfo { size, flags }) = open_connection(&url, timeout)?;
        let lock = (!read_only).then(|| ExportLock::new(&url, &connection.socket)).transpose();
        let nbd = Self {
            lock: lock.inspect_err(|_| connection.close())?,
            url,
            timeout,
            size,
            flags,
            connection: connection.into(),
            has_unflushed_writes: false.into(),
            may_have_lost_writes: false.into(),
        };
        if !read_only && flags & NBD_FLAG_READ_ONLY != 0 {
            return Err(io::Error::other("the export is read-only"));
        }
        Ok(nbd)
    }

    /// Returns the current connection, after reconnecting if it was closed.
    fn connection(&self) -> io::Result<Arc<Connection>> {
        // The wait is bounded, so that threads do not queue up for one slow attempt each.
        let mut current =
            self.connection.try_lock_for(self.timeout).ok_or(io::ErrorKind::TimedOut)?;
        if current.pending.lock().is_none() {
            self.may_have_lost_writes
                .fetch_or(self.has_unflushed_writes.load(Ordering::SeqCst), Ordering::SeqCst);
            let (connection, ExportInfo { size, .. }) = open_connection(&self.url, self.timeout)?;
            if size != self.size {
                connection.close();
                return Err(io::Error::other("the export's size has changed"));
            }
            *current = connection;
        }
        Ok(current.clone())
    }

    /// Sends a request for `bytes`, and returns the reply's data. Reconnects and retries until the
    /// timeout, and then fails with a transient error.
    fn request(&self, command: u32, bytes: Range<u64>, data: &[u8]) -> io::Result<Vec<u8>> {
        let size = (bytes.end - bytes.start).try_into().map_err(io::Error::other)?;
        let request = Request { command, offset: bytes.start, size, data };
        let start = Instant::now();
        loop {
            let has_unflushed = self.has_unflushed_writes.load(Ordering::SeqCst);
            let reply = self
                .connection()
                .map(|connection| connection.request(&request, has_unflushed, self.timeout));
            let failure = match reply {
                Ok(Some(result)) => {
                    self.has_unflushed_writes.fetch_or(request.is_write(), Ordering::SeqCst);
                    return result;
                }
                Ok(None) => io::Error::other("it is silent, or has hung up"),
                Err(error) => error,
            };
            if start.elapsed() >= self.timeout {
                return Err(outage(failure));
            }
            thread::sleep(RETRY_INTERVAL);
        }
    }

    /// Sends a request that has no data, or fails with `Unsupported` if the export lacks `flag`.
    fn request_if_supported(&self, flag: u16, command: u32, bytes: Range<u64>) -> io::Result<()> {
        if self.flags & flag == 0 {
            return Err(io::ErrorKind::Unsupported.into());
        }
        self.request(command, bytes, &[]).map(drop)
    }
}

impl Storage for NbdClient {
    fn size(&self) -> u64 {
        self.size
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let data = self.request(NBD_CMD_READ, offset..offset + buffer.len() as u64, &[])?;
        buffer.copy_from_slice(&data);
        Ok(())
    }

    fn write(&self, offset: u64, buffer: &[u8]) -> io::Result<()> {
        self.request(NBD_CMD_WRITE, offset..offset + buffer.len() as u64, buffer).map(drop)
    }

    fn write_zeroes(&self, bytes: Range<u64>, unmap: bool) -> io::Result<()> {
        let flags = if unmap { 0 } else { NBD_CMD_FLAG_NO_HOLE };
        self.request_if_supported(NBD_FLAG_SEND_WRITE_ZEROES, NBD_CMD_WRITE_ZEROES | flags, bytes)
    }

    fn discard(&self, bytes: Range<u64>) -> io::Result<()> {
        self.request_if_supported(NBD_FLAG_SEND_TRIM, NBD_CMD_TRIM, bytes)
    }

    fn flush(&self) -> io::Result<()> {
        // A server that takes no flushes keeps no cache.
        if self.flags & NBD_FLAG_SEND_FLUSH == 0 {
            return Ok(());
        }
        self.connection().map_err(outage)?;
        let had_writes = self.has_unflushed_writes.swap(false, Ordering::SeqCst);
        let before = self.connection.lock().clone();
        let result = self.request(NBD_CMD_FLUSH, 0..0, &[]);
        self.has_unflushed_writes.fetch_or(had_writes && result.is_err(), Ordering::SeqCst);
        let after = self.connection.lock().clone();
        self.may_have_lost_writes
            .fetch_or(had_writes && !Arc::ptr_eq(&before, &after), Ordering::SeqCst);
        if result.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::HostUnreachable) {
            // The flush that is tried next reports any loss.
            return result.map(drop);
        }
        let has_failed = after.has_failed_flush.swap(false, Ordering::SeqCst);
        if self.may_have_lost_writes.swap(false, Ordering::SeqCst) {
            return Err(io::Error::other("writes may have been lost with an earlier connection"));
        }
        result.map_err(lost_writes)?;
        if has_failed {
            return Err(lost_writes(io::Error::other("the server has failed an earlier flush")));
        }
        Ok(())
    }

    fn lock(&self) -> io::Result<()> {
        self.lock.as_ref().map_or(Ok(()), ExportLock::lock)
    }

    fn unlock(&self) {
        if let Some(lock) = &self.lock {
            lock.unlock();
        }
    }
}

impl Drop for NbdClient {
    fn drop(&mut self) {
        self.connection.lock().close();
    }
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use socket2::Domain;

    use super::*;
    use crate::testing::eventually;

    const TIMEOUT: Duration = Duration::from_millis(20);

    /// Asserts that `call` fails, and does not hang.
    fn assert_gives_up<T: Send + 'static>(call: impl FnOnce() -> io::Result<T> + Send + 'static) {
        let call = thread::spawn(call);
        eventually(|| call.is_finished());
        assert!(call.join().unwrap().is_err());
    }

    #[test]
    fn connecting_to_a_unix_socket_whose_backlog_is_full_times_out() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("socket");
        let listener = Socket::new(Domain::UNIX, Type::STREAM, None).unwrap();
        listener.bind(&SockAddr::unix(&path).unwrap()).and(listener.listen(0)).unwrap();
        let url = Url::parse(&format!("nbd+unix:///?socket={}", path.display())).unwrap();
        let _queued = connect_socket(&url, TIMEOUT).unwrap();
        assert_gives_up(move || connect_socket(&url, TIMEOUT));
    }

    #[test]
    fn a_tcp_connection_has_keepalives_to_notice_a_dead_server() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = Url::parse(&format!("nbd://{}", listener.local_addr().unwrap())).unwrap();
        assert!(connect_socket(&url, Duration::from_secs(60)).unwrap().keepalive().unwrap());
    }

    #[test]
    fn a_request_times_out_while_another_thread_is_reconnecting() {
        let closed = Connection {
            socket: Socket::new(Domain::UNIX, Type::STREAM, None).unwrap(),
            last_cookie: 0.into(),
            pending: None.into(),
            has_failed_flush: false.into(),
        };
        let client = Arc::new(NbdClient {
            url: Url::parse("nbd+unix:///").unwrap(),
            timeout: TIMEOUT,
            size: 512,
            flags: 0,
            connection: Arc::new(closed).into(),
            lock: None,
            has_unflushed_writes: false.into(),
            may_have_lost_writes: false.into(),
        });
        let (_reconnecting, waiter) = (client.connection.lock(), client.clone());
        assert_gives_up(move || waiter.read(0, &mut [0; 512]));
    }
}
