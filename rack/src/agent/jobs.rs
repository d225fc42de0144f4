//! Runs the controller's jobs, each on a thread of its own.
//!
//! A VMM or a tenant may have written the files that a job reads, so a confined process parses them.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Arc, OnceLock};

use disk_path::DiskFormat;
use net::Endpoint;
use remote_mem::CheckpointId;
use serde::{Deserialize, Serialize};

use super::home::{HomeFolder, at};
use super::sandbox::{self, Allowed};
use super::{AgentSettings, instance, tap};
use crate::backup::Manifest;
use crate::messages::{DesiredJob, Work};

/// What `brickvm rack job` does, once it is confined. It is that command's argument, as JSON.
#[derive(Debug, Serialize, Deserialize)]
#[allow(missing_docs, reason = "each variant's description names its fields")]
pub enum SandboxedJob {
    /// Create a qcow2 image at `path`, of `size_mib` or else as large as its `base`.
    CreateDisk {
        path: PathBuf,
        base: Option<(PathBuf, Option<DiskFormat>)>,
        size_mib: Option<usize>,
    },
    /// Give the checkpoint in `file` its replicas on `bricks`.
    Repair { file: PathBuf, bricks: Vec<Endpoint> },
    /// Write the checkpoint in `file` to standard output as a backup, by way of a new `folder`.
    Export { file: PathBuf, folder: PathBuf, manifest: String },
    /// Unpack the backup on standard input into `folder`.
    Unpack { folder: PathBuf },
}

/// The sandbox of a [`SandboxedJob`].
pub(super) struct JobSandbox<'a> {
    pub(super) settings: &'a AgentSettings,
    pub(super) home: &'a HomeFolder,
    /// The files that the job may read besides.
    pub(super) files: Vec<Allowed>,
    /// The checkpoint in whose name the job may use bricks, and how long it waits for one.
    pub(super) checkpoint: Option<(CheckpointId, u64)>,
}

impl JobSandbox<'_> {
    /// Runs `job` to its end, and fails with its message. One job at a time runs in a home: each holds the
    /// lock on a log, so that an agent waits for one that its predecessor has left running.
    pub(super) fn run(mut self, job: &SandboxedJob, input: Stdio, output: Stdio) -> io::Result<()> {
        let folder = self.settings.folder.join("jobs");
        crate::os::create_private_folder(&folder).map_err(io::Error::other)?;
        let log_path = folder.join(self.home.path.file_name().unwrap_or_default());
        let log = File::options().create(true).append(true).open(&log_path)?;
        log.lock()?;
        let (scratch, mut command) =
            (tempfile::tempdir_in(&folder)?, Command::new(&self.settings.program));
        command.args(["rack", "job", &serde_json::to_string(job)?]).env("BRICKVM_TLS", "");
        if let Some((id, timeout_ms)) = self.checkpoint {
            command.args(["--id", &id.to_string(), "--timeout", &format!("{timeout_ms}ms")]);
            if let Some(host) = &self.settings.tls {
                host.delegate(&id.to_string(), scratch.path(), self.home.user)?;
                command.env("BRICKVM_TLS", scratch.path());
            }
        }
        self.files.push((self.home.path.clone(), false));
        sandbox::confine(&mut command, self.home.user, self.files);
        let guard = tap::SPAWN_LOCK.lock();
        let child = command.stdin(input).stdout(output).stderr(log).spawn();
        drop(guard);
        let (status, message) = (child?.wait()?, instance::last_line(&log_path));
        let _ = fs::remove_file(log_path);
        if status.success() {
            Ok(())
        } else {
            Err(io::Error::other(message.unwrap_or(status.to_string())))
        }
    }
}

/// Opens the backup at `path`, without waiting for a FIFO's writer.
pub(super) fn open_backup(path: &Path) -> io::Result<File> {
    let file = confine::open(path, false)?;
    if file.metadata()?.is_file() { Ok(file) } else { Err(io::Error::other("it is not a file")) }
}

/// Writes a backup to a new file at `path`, which appears only once it is complete.
fn export(sandbox: JobSandbox, path: &Path, manifest: &Manifest) -> io::Result<()> {
    let (home, folder) = (sandbox.home, path.parent().unwrap_or(path));
    if path.symlink_metadata().is_ok() {
        return Err(io::Error::other("the file exists already; name a new one"));
    }
    fs::create_dir_all(folder).map_err(at(folder))?;
    let file =
        tempfile::Builder::new().prefix("brickvm-").suffix(".partial").tempfile_in(folder)?;
    let scratch = home.subfolder(format!("export-{}", crate::os::random_hex::<8>()));
    let job = SandboxedJob::Export {
        file: home.checkpoint(),
        folder: scratch.path.clone(),
        manifest: serde_json::to_string(manifest)?,
    };
    let result = sandbox.run(&job, Stdio::null(), file.as_file().try_clone()?.into());
    result.and(scratch.remove()).and_then(|()| file.as_file().sync_all())?;
    file.persist_noclobber(path)?;
    File::open(folder)?.sync_all()
}

fn run(
    DesiredJob { work, timeout_ms }: DesiredJob,
    settings: &AgentSettings,
) -> io::Result<String> {
    let sandbox = |home, id| JobSandbox {
        settings,
        home,
        files: Vec::new(),
        checkpoint: Some((id, timeout_ms)),
    };
    let folder;
    match work {
        Work::Remove(home) => HomeFolder::new(&home, settings).remove()?,
        Work::Repair { home, id, bricks } => {
            folder = HomeFolder::new(&home, settings);
            folder.require()?;
            let job = SandboxedJob::Repair { file: folder.checkpoint(), bricks };
            sandbox(&folder, id).run(&job, Stdio::null(), Stdio::null())?;
        }
        Work::Export { home, id, file, manifest } => {
            folder = HomeFolder::new(&home, settings);
            folder.require()?;
            export(sandbox(&folder, id), &settings.resolve_path(&file), &manifest)?;
        }
        Work::Inspect(file) => {
            let manifest = Manifest::read(open_backup(&settings.resolve_path(&file))?);
            return Ok(serde_json::to_string(&manifest.map_err(io::Error::other)?)?);
        }
    }
    Ok(String::new())
}

/// The jobs that the controller wants of this agent, each with its result once it has one.
#[derive(Default)]
pub(super) struct Jobs(BTreeMap<u64, Arc<OnceLock<Result<String, String>>>>);

impl Jobs {
    /// Starts the `desired` jobs that are new, and forgets all others. One that is running goes on to its end.
    pub(super) fn apply(
        &mut self,
        desired: BTreeMap<u64, DesiredJob>,
        settings: &Arc<AgentSettings>,
    ) {
        self.0.retain(|number, _| desired.contains_key(number));
        for (number, job) in desired {
            self.0.entry(number).or_insert_with(|| {
                let (result, settings) = (Arc::new(OnceLock::new()), settings.clone());
                let shared = result.clone();
                let work =
                    move || _ = shared.set(run(job, &settings).map_err(|error| error.to_string()));
                if let Err(error) = crate::os::spawn("job", work) {
                    let _ = result.set(Err(error.to_string()));
                }
                result
            });
        }
    }

    pub(super) fn results(&self) -> BTreeMap<u64, Result<String, String>> {
        self.0
            .iter()
            .filter_map(|(number, result)| Some((*number, result.get()?.clone())))
            .collect()
    }
}
