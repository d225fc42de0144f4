//! `brickvm image`, which copies one of the built-in guests into a folder.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use images::{DebianGuest, Probe, SHARED_TOOLS, SmallGuest};

#[derive(Clone, Copy, ValueEnum)]
enum Guest {
    /// The guest that checks and times its own memory
    Probe,
    /// Debian's cloud kernel and a busybox shell
    Small,
    /// Debian 12 with systemd and Redis, and root logged in
    Debian,
    /// A cloud image of Debian 12, for `brickvm run --cloud-init`
    Cloud,
    /// No guest, but what one needs for shared segments: a command, a library and examples
    SharedTools,
}

#[derive(Args)]
pub(crate) struct Arguments {
    guest: Guest,
    /// The folder to put its files in: those of kernel, initrd and disk that it has, or debian.qcow2
    folder: PathBuf,
}

impl Arguments {
    pub(crate) fn run(self) -> Result<()> {
        fs::create_dir_all(&self.folder)
            .with_context(|| format!("cannot make {:?}", self.folder))?;
        match self.guest {
            Guest::Probe => self.create_file("kernel", |to| Ok(fs::write(to, Probe::ELF)?)),
            Guest::SharedTools => SHARED_TOOLS.into_iter().try_for_each(|(name, contents)| {
                let mode = if name.contains('.') { 0o644 } else { 0o755 };
                self.create_file(name, |to| {
                    Ok(File::options()
                        .write(true)
                        .create_new(true)
                        .mode(mode)
                        .open(to)?
                        .write_all(contents)?)
                })
            }),
            Guest::Small => {
                let guest = SmallGuest::get()?;
                self.copy_boot_files(&guest.bzimage, &guest.initrd)
            }
            Guest::Cloud => {
                let raw = images::cloud_image()?;
                self.create_file("debian.qcow2", |to| {
                    let mut convert = Command::new("qemu-img");
                    convert
                        .args(["convert", "-f", "raw", "-O", "qcow2"])
                        .arg(&raw)
                        .arg(std::path::absolute(to)?);
                    ensure!(
                        convert.status().context("cannot run qemu-img")?.success(),
                        "qemu-img failed"
                    );
                    Ok(())
                })
            }
            Guest::Debian => {
                let guest = DebianGuest::get()?;
                self.copy_boot_files(&guest.bzimage, &guest.initrd)?;
                self.create_file("disk", |to| {
                    let copied = Command::new("cp")
                        .arg("--sparse=always")
                        .arg("--")
                        .args([&guest.disk, to])
                        .status()?;
                    ensure!(copied.success(), "cp failed");
                    Ok(())
                })
            }
        }
    }

    /// Copies the kernel and the initrd. They are not links, so the image cache can be deleted.
    fn copy_boot_files(&self, kernel: &Path, initrd: &Path) -> Result<()> {
        self.create_file("kernel", |to| Ok(fs::copy(kernel, to).map(drop)?))?;
        self.create_file("initrd", |to| Ok(fs::copy(initrd, to).map(drop)?))
    }

    /// Calls `make` to create the file `name` in the folder, and prints its path. Fails if the file
    /// exists.
    fn create_file(&self, name: &str, make: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        let path = self.folder.join(name);
        ensure!(
            path.symlink_metadata().is_err(),
            "{path:?} exists; remove it, or name another folder"
        );
        make(&path).with_context(|| format!("cannot make {path:?}"))?;
        Ok(writeln!(io::stdout(), "{}", path.display())?)
    }
}
