//! The folders that hold the disks of checkpoints and clones.
//!
//! A disk is a chain of qcow2 *layers*, each of which names the one below by its file name alone. A
//! layer never changes once it is written. Whoever needs one has a hard link to it in a folder of its
//! own, so checkpoints and clones can end in any order, and the last one frees it.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use remote_mem::Checkpoint;

const LAYER_EXTENSION: &str = "qcow2";
const CLONE_EXTENSION: &str = "clone";

fn random_name(prefix: &str, extension: &str) -> String {
    let number = getrandom::u64().expect("the kernel has a random source");
    format!("{prefix}{number:016x}.{extension}")
}

pub(super) fn new_layer_name() -> String {
    random_name("", LAYER_EXTENSION)
}

/// Returns whether `name` is a result of [`new_layer_name`].
fn is_layer_name(name: &str) -> bool {
    name.split_once('.').is_some_and(|(number, extension)| {
        extension == LAYER_EXTENSION
            && number.len() == 16
            && number.bytes().all(|digit| digit.is_ascii_hexdigit())
    })
}

/// Returns the folder of the `checkpoint` whose file is at `path`. It does not depend on the file's
/// name, so the file can be renamed.
pub(super) fn of_checkpoint(path: &Path, checkpoint: &Checkpoint) -> PathBuf {
    path.with_file_name(format!("brickvm-{}.disks", checkpoint.id()))
}

/// Returns a new folder for the temporary disks of a clone of the checkpoint at `path`.
pub(super) fn for_new_clone(path: &Path) -> PathBuf {
    path.with_file_name(random_name("brickvm-", CLONE_EXTENSION))
}

/// Returns a new file beside the disk at `path`, which is to replace it.
pub(super) fn staging_file(path: &Path) -> PathBuf {
    path.with_file_name(random_name("brickvm-", "partial"))
}

/// Returns whether `folder` looks like a result of [`for_new_clone`].
pub(super) fn is_of_clone(folder: &Path) -> bool {
    let name = folder.file_name().and_then(|name| name.to_str()).unwrap_or_default();
    name.starts_with("brickvm-") && folder.extension().is_some_and(|found| found == CLONE_EXTENSION)
}

/// Creates `folder` for its owner alone, unless it exists.
pub(super) fn create(folder: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(folder) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        result => result.and_then(|()| folder.parent().map_or(Ok(()), sync)),
    }
}

/// Makes the names in `folder` durable.
pub(super) fn sync(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Gives the folder `to` each of the `layers` that it lacks, from the folder `from`. Returns whether
/// it lacked any.
pub(super) fn link<'a>(
    layers: impl IntoIterator<Item = &'a String>,
    from: &Path,
    to: &Path,
) -> io::Result<bool> {
    let mut has_linked = false;
    for name in layers {
        if !is_layer_name(name) {
            return Err(io::ErrorKind::InvalidFilename.into());
        }
        if !to.join(name).exists() {
            fs::hard_link(from.join(name), to.join(name))?;
            has_linked = true;
        }
    }
    Ok(has_linked)
}

/// Lists the layers in `folder`, which need not exist.
pub(super) fn list(folder: &Path) -> BTreeSet<String> {
    let names = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.file_name());
    names.flat_map(OsString::into_string).filter(|name| is_layer_name(name)).collect()
}

/// Removes `folder` and the layers in it, if it exists. Fails if it holds anything else.
pub(super) fn remove(folder: &Path) -> io::Result<()> {
    // Another process may be removing them too. One that stays makes the last step fail.
    list(folder).iter().for_each(|name| _ = fs::remove_file(folder.join(name)));
    fs::remove_dir(folder).or_else(|error| if folder.exists() { Err(error) } else { Ok(()) })
}
