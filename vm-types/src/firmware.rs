//! The firmware that is known by name.

use std::path::Path;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// Firmware from one of Debian's packages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum FirmwareKind {
    /// OVMF, without Secure Boot.
    #[default]
    Uefi,
    /// SeaBIOS.
    Bios,
}

impl FirmwareKind {
    /// Returns the file of the firmware's image, or else says which package to install.
    pub fn code(self) -> Result<&'static Path, String> {
        let (package, file) = match self {
            Self::Uefi => ("ovmf", "/usr/share/OVMF/OVMF_CODE_4M.fd"),
            Self::Bios => ("seabios", "/usr/share/seabios/bios-256k.bin"),
        };
        let missing = || format!("the firmware {file} is missing; install the package {package}");
        Some(Path::new(file)).filter(|path| path.exists()).ok_or_else(missing)
    }

    /// Returns the file of the initial UEFI variables, if the firmware has any.
    pub fn variables(self) -> Option<&'static Path> {
        (self == Self::Uefi).then(|| Path::new("/usr/share/OVMF/OVMF_VARS_4M.fd"))
    }
}
