//! The options of `brickvm run` that choose firmware, and the file of its UEFI variables.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use clap::Args;
use vm_types::FirmwareKind;
use vmm::{Drive, Firmware};

/// The names that `--firmware` takes.
const KNOWN: [(&str, FirmwareKind); 2] =
    [("uefi", FirmwareKind::Uefi), ("bios", FirmwareKind::Bios)];

#[derive(Args)]
pub(crate) struct FirmwareOptions {
    /// What boots the first disk if there is no --kernel: uefi (OVMF), bios (SeaBIOS), or a firmware's file [default: uefi]
    #[arg(long, value_name = "uefi|bios|FILE", conflicts_with_all = ["kernel", "checkpoint"])]
    firmware: Option<PathBuf>,
    /// The file that keeps the UEFI variables. It is made if it is missing [default: the first disk's name, with .nvram added]
    #[arg(long, value_name = "FILE", conflicts_with_all = ["kernel", "checkpoint"])]
    nvram: Option<PathBuf>,
}

/// Returns the initial variables that come with the firmware at `code`, if it has any.
fn template(code: &Path) -> Option<PathBuf> {
    let (before, after) = code.file_name()?.to_str()?.split_once("CODE")?;
    Some(code.with_file_name(format!("{before}VARS{after}"))).filter(|path| path.exists())
}

/// Copies `template` to `path`, unless that exists.
fn create_variables(path: &Path, template: &Path) -> Result<()> {
    if path.exists() {
        let [size, expected] =
            [path, template].map(|file| file.metadata().map(|file| file.len()).ok());
        ensure!(
            size == expected,
            "{path:?} does not hold this firmware's UEFI variables; name another file with --nvram"
        );
        return Ok(());
    }
    let create = || {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        fs::read(template)
            .and_then(|bytes| file.write_all(&bytes))
            .inspect_err(|_| _ = fs::remove_file(path))
    };
    create().with_context(|| {
        format!("cannot make {path:?} for the UEFI variables; name another file with --nvram")
    })
}

impl FirmwareOptions {
    /// Returns the firmware for a VM whose first disk is `disk`, and makes its file of variables.
    pub(crate) fn prepare(&self, disk: Option<&Drive>) -> Result<Firmware> {
        let name = self.firmware.as_deref().unwrap_or("uefi".as_ref());
        let mut firmware = Firmware::default();
        firmware.code = path::absolute(name)?;
        if let Some((_, kind)) =
            KNOWN.iter().find(|(known, _)| name.as_os_str().eq_ignore_ascii_case(known))
        {
            let code = kind.code().map_err(|cause| anyhow!("{cause}, or give --firmware FILE"));
            firmware.code = code?.into();
        }
        ensure!(
            firmware.code.exists(),
            "cannot read the firmware {:?}; write uefi, bios, or a file that exists",
            firmware.code
        );
        let (template, nvram) =
            (template(&firmware.code), self.nvram.as_ref().map(path::absolute).transpose()?);
        ensure!(
            template.is_some() || nvram.as_ref().is_none_or(|path| path.exists()),
            "--nvram needs UEFI firmware that has a VARS file beside it, or a file that exists"
        );
        let beside_disk = disk
            .filter(|disk| template.is_some() && !disk.read_only && disk.path.is_file())
            .map(|disk| {
                let mut name = disk.path.clone().into_os_string();
                name.push(".nvram");
                PathBuf::from(name)
            });
        match (nvram.or(beside_disk), template) {
            (Some(path), template) => {
                template.iter().try_for_each(|template| create_variables(&path, template))?;
                firmware.variables = Some(path);
            }
            (None, template) => {
                (firmware.variables, firmware.variables_read_only) = (template, true)
            }
        }
        Ok(firmware)
    }
}
