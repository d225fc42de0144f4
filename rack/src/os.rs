//! What the daemons need from the operating system: threads, random secrets and private files.

use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use crate::{Error, Result};

/// Runs `work` on a new, detached thread called `name`.
pub(crate) fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name(name.to_owned()).spawn(work).map(drop).map_err(Error::Thread)
}

/// Formats `bytes` in lower-case hexadecimal.
pub(crate) fn to_hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// Returns `N` bytes from the kernel's secure random source, in hexadecimal.
pub(crate) fn random_hex<const N: usize>() -> String {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("the kernel has a random source");
    to_hex(&bytes)
}

/// Returns an id that no checkpoint has.
pub(crate) fn random_checkpoint_id() -> remote_mem::CheckpointId {
    random_hex::<8>().parse().expect("it is hexadecimal")
}

/// Creates the folder `path` and its missing parents, with access for the owner only.
pub(crate) fn create_private_folder(path: &Path) -> Result<()> {
    std::fs::DirBuilder::new().recursive(true).mode(0o700).create(path).map_err(Error::file(path))
}

/// Replaces the file at `path` atomically and durably. Only its owner can read the new file.
pub(crate) fn write_atomically(path: &Path, contents: &str) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents.as_bytes())?;
        file.as_file().sync_all()?;
        file.persist(path)?;
        std::fs::File::open(folder)?.sync_all()
    };
    write().map_err(Error::file::<io::Error>(path))
}
