//! The configuration of a VM's firmware, and of the identity that SMBIOS shows to its guest.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// Firmware, such as OVMF or SeaBIOS, which boots the VM from one of its disks.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Firmware {
    /// The firmware's image.
    pub code: PathBuf,
    /// The file of UEFI variables, which appears as flash just below the image.
    pub variables: Option<PathBuf>,
    /// Whether that file only supplies the first values. Changes then last as long as the VM does.
    pub variables_read_only: bool,
    /// The sizes of the image and of the variables in bytes, which are fixed when the VM starts.
    pub(crate) sizes: [u32; 2],
}

/// SMBIOS's System Information. A string that is `None` has a default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are SMBIOS's")]
pub struct SystemInfo {
    pub uuid: Option<Uuid>,
    pub manufacturer: Option<String>,
    pub product: Option<String>,
    pub version: Option<String>,
    pub serial: Option<String>,
    pub sku: Option<String>,
    pub family: Option<String>,
}

impl SystemInfo {
    /// Returns the strings, in the order in which SMBIOS has them.
    pub(crate) fn strings(&self) -> [Option<&str>; 6] {
        [&self.manufacturer, &self.product, &self.version, &self.serial, &self.sku, &self.family]
            .map(Option::as_deref)
    }
}
