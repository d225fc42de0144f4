//! `brickvm rack job`, the hidden command in which an agent reads files that a tenant may have written.

use std::fs;
use std::io;
use std::path::{self, Path};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use disk_path::DiskFormat;
use rack::{SandboxedJob, backup};
use text::units;
use vmm::{CheckpointFile, Disk, Settings};

use crate::security::SecurityOptions;

#[derive(Args)]
pub(super) struct Arguments {
    /// The job, as JSON
    job: String,
    /// The name under which bricks are used
    #[arg(long, default_value = "job")]
    id: String,
    /// Give up on a silent brick after this time
    #[arg(long, default_value = "10s", value_parser = units::parse_timeout)]
    timeout: Duration,
    #[command(flatten)]
    security: SecurityOptions,
}

/// Creates a qcow2 image that appears at `path` only once it is complete.
fn create_disk(
    path: &Path,
    base: Option<(&Path, Option<DiskFormat>)>,
    size_mib: Option<usize>,
) -> Result<()> {
    let (mut size, mut backing) = (size_mib.map(|mib| (mib as u64) << 20), None);
    if let Some((base, format)) = base {
        let disk = Disk::open(base, format, true, Duration::ZERO)?;
        disk.lock()?;
        ensure!(disk.size() > 0, "the image {base:?} is empty");
        ensure!(
            *size.get_or_insert(disk.size()) >= disk.size(),
            "the disk must be at least as large as its image, which has {} MiB",
            disk.size().div_ceil(1 << 20)
        );
        backing = Some((path::absolute(base)?.display().to_string(), disk.format()));
    }
    let partial = path.with_extension("partial");
    let _ = fs::remove_file(&partial);
    let backing = backing.as_ref().map(|(name, format)| (&**name, *format));
    Disk::create(
        &partial,
        size.context("an empty disk needs a size")?,
        DiskFormat::Qcow2,
        backing,
    )?;
    Ok(fs::rename(partial, path)?)
}

impl Arguments {
    pub(super) fn run(self) -> Result<()> {
        let (job, mut settings) = (serde_json::from_str(&self.job)?, Settings::default());
        settings.id = self.id;
        settings.timeout = self.timeout;
        settings.tls = self.security.apply(None)?;
        match job {
            SandboxedJob::CreateDisk { path, base, size_mib } => {
                create_disk(&path, base.as_ref().map(|(base, format)| (&**base, *format)), size_mib)
            }
            SandboxedJob::Repair { file, bricks } => {
                Ok(CheckpointFile::open(&file, &settings)?.repair(&bricks)?)
            }
            SandboxedJob::Export { file, folder, manifest } => {
                CheckpointFile::open(&file, &settings)?.export(&folder)?;
                backup::pack(&manifest, &folder, io::stdout()).context("cannot write the backup")
            }
            SandboxedJob::Unpack { folder } => {
                backup::unpack(io::stdin(), &folder).context("cannot read the backup")
            }
        }
    }
}
