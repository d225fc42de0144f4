//! The options for firmware, and for what it is told: `-bios`, pflash, `-boot`, `-uuid` and `-smbios`.

use std::path::Path;

use vmm::{Drive, Firmware, SystemInfo, VmConfig};

use super::error::{ArgumentError, Result};
use super::machine::absolute;
use super::options::Options;

/// Debian's SeaBIOS, which is also the default of its QEMU.
const DEFAULT_BIOS: &str = "/usr/share/seabios/bios-256k.bin";
/// Where Debian installs firmware.
const FOLDERS: [&str; 2] = ["/usr/share/seabios", "/usr/share/ovmf"];

/// Returns the firmware of `-bios`, or of the two `flashes`: its code and its variables.
pub(super) fn parse(
    options: &mut Options,
    flashes: [Option<Drive>; 2],
) -> Result<Option<Firmware>> {
    let mut firmware = Firmware::default();
    if flashes.iter().flatten().any(|flash| flash.format == Some(disk_path::DiskFormat::Qcow2)) {
        return Err(ArgumentError("a pflash must be raw".into()));
    }
    match (options.take_last("bios"), flashes) {
        (None, [None, None]) => return Ok(None),
        (Some(path), [None, None]) => {
            // As in QEMU, a bare name may be that of an installed file.
            let installed = FOLDERS.into_iter().map(|folder| Path::new(folder).join(&path));
            let given = absolute(&path)?;
            firmware.code = [given.clone()]
                .into_iter()
                .chain(installed)
                .find(|path| path.exists())
                .unwrap_or(given);
        }
        (None, [Some(code), variables]) if code.read_only => {
            firmware.code = code.path;
            firmware.variables_read_only = variables.as_ref().is_some_and(|flash| flash.read_only);
            firmware.variables = variables.map(|flash| flash.path);
        }
        _ => {
            return Err(ArgumentError(
                "give -bios alone, or `-drive if=pflash,format=raw,readonly=on,file=OVMF_CODE_4M.fd \
                 -drive if=pflash,format=raw,file=VARS.fd`"
                    .into(),
            ));
        }
    }
    Ok(Some(firmware))
}

/// Gives a VM that has neither a kernel nor firmware the default. Fails if it has no disk either.
pub(super) fn apply_default(config: &mut VmConfig) -> Result<()> {
    if config.boot.is_none() && config.firmware.is_none() {
        if config.drives.is_empty() {
            return Err(ArgumentError(
                "-kernel is missing, and there is no disk to boot from".into(),
            ));
        }
        config.firmware.insert(Firmware::default()).code = DEFAULT_BIOS.into();
    }
    Ok(())
}

/// Applies `-boot` to the `drives`, of which `cdroms` names some. As in QEMU, a `bootindex` overrides it.
pub(super) fn apply_boot_order(
    options: &mut Options,
    drives: &mut [Drive],
    cdroms: &[String],
) -> Result<()> {
    let mut boot = options.take_merged("boot", "order")?;
    let order = boot.take("order").unwrap_or_default();
    if !order.chars().all(|letter| "cd".contains(letter)) {
        return Err(boot.unsupported("order", &order, "c for a disk and d for a CD-ROM"));
    }
    // Either way, the firmware tries the other disks last.
    boot.take_bool("strict")?;
    boot.expect_bools(&["menu"], false)?;
    if drives.iter().all(|drive| drive.boot_index.is_none()) {
        for drive in drives {
            let place = order.find(if cdroms.contains(&drive.id) { 'd' } else { 'c' });
            drive.boot_index = place.and_then(|place| place.try_into().ok());
        }
    }
    boot.finish()
}

/// Parses `-uuid` and `-smbios`.
pub(super) fn system_info(options: &mut Options) -> Result<Option<SystemInfo>> {
    let (mut smbios, mut system) = (options.take_merged("smbios", "")?, SystemInfo::default());
    smbios.expect_one_of("type", &["1"])?;
    let mut uuid = options.take_merged("uuid", "uuid")?;
    system.uuid = smbios.take_parsed("uuid")?.or(uuid.take_parsed("uuid")?);
    let strings = ["manufacturer", "product", "version", "serial", "sku", "family"]
        .map(|key| smbios.take(key));
    let is_given = system.uuid.is_some() || strings.iter().any(Option::is_some);
    [
        system.manufacturer,
        system.product,
        system.version,
        system.serial,
        system.sku,
        system.family,
    ] = strings;
    uuid.finish().and(smbios.finish()).map(|()| is_given.then_some(system))
}
