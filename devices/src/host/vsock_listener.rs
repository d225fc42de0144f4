//! The Unix socket at which the host reaches a guest's vsock ports.

use std::fs;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use nix::sys::stat::{Mode, fchmod};
use parking_lot::Mutex;
use socket2::{Domain, Socket, Type};

use super::error::HostError;
use super::socket_path;

const BACKLOG: i32 = 1024;

/// The listening socket of a vsock device.
///
/// A migration's destination binds it under a temporary name until [`Self::take_path`], because a
/// source on this host may still be listening at the configured path.
pub struct VsockListener {
    pub(crate) socket: UnixListener,
    /// The configured path.
    pub(crate) path: PathBuf,
    /// The path that the socket has now.
    bound_path: Mutex<PathBuf>,
    /// The inode of the socket's file, which tells it from a successor's at the same path.
    inode: u64,
}

impl VsockListener {
    /// Binds a socket at `path`, in the place of any stale one. A VMM that `inherits` the path from
    /// another binds it under a temporary name beside `path`.
    ///
    /// Fails if `path` is a file other than a socket. Also fails if another process is listening
    /// there, unless this VMM inherits the path.
    pub fn bind(path: &Path, inherits: bool) -> Result<Self, HostError> {
        let bind = || {
            socket_path::checked(path)?;
            let is_other_file =
                fs::symlink_metadata(path).is_ok_and(|metadata| !metadata.file_type().is_socket());
            if is_other_file || (!inherits && UnixStream::connect(path).is_ok()) {
                return Err(io::ErrorKind::AddrInUse.into());
            }
            let bound_path = if inherits {
                path.with_file_name(format!(".{:08x}", getrandom::u32()?))
            } else {
                Self::remove_stale(path);
                path.to_owned()
            };
            let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
            // Linux gives the file the mode of its socket, so it is private from the start.
            fchmod(&socket, Mode::S_IRUSR | Mode::S_IWUSR)?;
            socket_path::with_address(&bound_path, |address| socket.bind(address))?;
            socket.listen(BACKLOG)?;
            let inode = fs::metadata(&bound_path)?.ino();
            Ok(Self {
                socket: socket.into(),
                path: path.to_owned(),
                inode,
                bound_path: bound_path.into(),
            })
        };
        bind().map_err(|cause| HostError::Vsock { path: path.to_owned(), cause })
    }

    /// Removes the socket at `path` if nobody listens there. A VMM that is confined to its own files
    /// may remove none, so it calls this before it is confined.
    pub fn remove_stale(path: &Path) {
        let is_socket = fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
        let is_refused = |error: io::Error| error.kind() == io::ErrorKind::ConnectionRefused;
        if is_socket && UnixStream::connect(path).is_err_and(is_refused) {
            let _ = fs::remove_file(path);
        }
    }

    /// Renames the socket to its configured path, replacing any socket that is there.
    pub fn take_path(&self) -> Result<(), HostError> {
        let mut bound_path = self.bound_path.lock();
        if *bound_path != self.path {
            fs::rename(&*bound_path, &self.path)
                .map_err(|cause| HostError::Vsock { path: self.path.clone(), cause })?;
            bound_path.clone_from(&self.path);
        }
        Ok(())
    }

    /// Removes the socket's file, unless another listener has replaced it.
    pub fn unlink(&self) {
        let bound_path = self.bound_path.lock();
        if fs::metadata(&*bound_path).is_ok_and(|metadata| metadata.ino() == self.inode) {
            let _ = fs::remove_file(&*bound_path);
        }
    }
}

impl Drop for VsockListener {
    fn drop(&mut self) {
        self.unlink();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stale_socket_is_replaced_and_a_live_one_of_any_type_is_not() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("v");
        let live = std::os::unix::net::UnixDatagram::bind(&path).unwrap();
        assert!(VsockListener::bind(&path, false).is_err());
        drop(live);
        let _listener = VsockListener::bind(&path, false).unwrap();
        UnixStream::connect(&path).unwrap();
    }

    #[test]
    fn a_source_that_exits_leaves_the_socket_that_its_destination_has_put_at_the_path() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("v");
        let [source, destination] =
            [false, true].map(|inherits| VsockListener::bind(&path, inherits).unwrap());
        destination.take_path().unwrap();
        drop(source);
        UnixStream::connect(&path).unwrap();
    }

    #[test]
    fn the_longest_path_works_with_any_port_and_a_longer_one_is_refused_with_the_limit() {
        let root = tempfile::tempdir().unwrap();
        let folder = root.path().join("x".repeat(104 - root.path().as_os_str().len()));
        fs::create_dir(&folder).unwrap();
        let listener = VsockListener::bind(&folder.join("v"), true).unwrap();
        listener.take_path().unwrap();
        UnixStream::connect(folder.join("v")).unwrap();

        let [host, guest] =
            [(); 2].map(|()| Socket::new(Domain::UNIX, Type::STREAM, None).unwrap());
        let port = folder.join("v_4000000000");
        socket_path::with_address(&port, |address| {
            host.bind(address).and_then(|()| host.listen(1))
        })
        .unwrap();
        socket_path::with_address(&port, |address| guest.connect(address)).unwrap();

        let error = VsockListener::bind(&folder.join("vv"), false).err().unwrap().to_string();
        assert!(error.contains("108 bytes") && error.contains("at most 107"), "{error}");
    }
}
