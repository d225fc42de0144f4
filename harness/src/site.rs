//! A scratch folder, and the `brickvm` binary that is run in it.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use images::Probe;
use tempfile::TempDir;

use crate::Result;

/// Where children keep their sockets and logs. The folder goes when this is dropped.
pub struct Site {
    /// Whether each child's log is printed when the child is dropped.
    pub shows_logs: bool,
    binary: PathBuf,
    folder: TempDir,
    probe: PathBuf,
    names: AtomicUsize,
}

impl Site {
    /// A site whose children run `binary`.
    pub fn new(binary: PathBuf) -> Result<Self> {
        let folder = tempfile::Builder::new().prefix("brickvm-").tempdir()?;
        let probe = Probe::install(folder.path())?;
        Ok(Self { shows_logs: false, binary, probe, folder, names: 0.into() })
    }

    /// A path in the folder that has not been used.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(format!("{}-{name}", self.names.fetch_add(1, Ordering::Relaxed)))
    }

    /// The probe guest's kernel.
    pub fn probe(&self) -> &Path {
        &self.probe
    }

    /// The binary, with no arguments yet.
    pub fn command(&self) -> Command {
        Command::new(&self.binary)
    }
}
