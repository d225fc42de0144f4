//! Fixtures for the tests of this crate, and of the protocols that are built on it.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

use tempfile::TempDir;

use crate::{Authority, Listener, Tls};

/// Creates an authority. Returns its folder, and credentials for a host with each of `names`.
pub fn hosts<const N: usize>(names: [&str; N]) -> (TempDir, [Tls; N]) {
    let folder = tempfile::tempdir().unwrap();
    let admit = |name: &str| {
        Authority::open_or_create(folder.path()).unwrap().add_host(&[name.into()], 1).unwrap()
    };
    let hosts = names.map(|name| Tls::load(&admit(name)).unwrap());
    (folder, hosts)
}

/// Listens on a free port of loopback.
pub fn listen(tls: Option<&Tls>) -> Listener {
    Listener::bind_with_tls(&"tcp://127.0.0.1:0".parse().unwrap(), tls, false).unwrap()
}
