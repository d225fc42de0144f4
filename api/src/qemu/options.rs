//! Splits a QEMU command line into options and their values, and rejects unknown options.

use std::ffi::OsString;

use super::error::{ArgumentError, Result};
use super::properties::Properties;

/// The options that take no value. `-no-user-config`, `-no-hpet` and `-enable-kvm` have no effect,
/// because they ask for what brickvm always does.
const FLAGS: &[&str] = &[
    "no-hpet",
    "no-shutdown",
    "nodefaults",
    "no-user-config",
    "enable-kvm",
    "nographic",
    "S",
    "no-reboot",
    "daemonize",
    "insecure",
    "no-landlock",
];
/// The options that take a value.
pub(crate) const WITH_VALUES: &[&str] = &[
    "m",
    "smp",
    "cpu",
    "accel",
    "machine",
    "numa",
    "kernel",
    "initrd",
    "append",
    "bios",
    "boot",
    "uuid",
    "smbios",
    "cdrom",
    "rtc",
    "global",
    "overcommit",
    "audiodev",
    "msg",
    "add-fd",
    "drive",
    "blockdev",
    "netdev",
    "device",
    "object",
    "chardev",
    "serial",
    "qmp",
    "mon",
    "name",
    "incoming",
    "pidfile",
    "api-sock",
    "nic",
    "tls",
    "seccomp",
    "allow",
    "allow-read",
];
/// The options for hardware that brickvm lacks, which accept only the value `none`.
const NONE_ONLY: [&str; 5] = ["display", "vga", "monitor", "parallel", "net"];

const NET_ADVICE: &str = "; use `-nic user,model=virtio-net-pci` or `-nic tap,ifname=TAP,script=no,model=virtio-net-pci`";

/// Returns what to use in the place of an option that attaches the disk `path` by IDE.
fn disk_advice(path: &str) -> String {
    format!(
        "; for a disk, use `-drive file={},if=virtio`",
        path.escape_debug().to_string().replace(',', ",,")
    )
}

/// A command line's options and their values, in order. Each is removed as it is read.
pub(super) struct Options(Vec<(&'static str, String)>);

impl Options {
    /// Pairs each option with its value. As in QEMU, an option may have one dash or two.
    pub(super) fn parse(words: impl IntoIterator<Item = OsString>) -> Result<Self> {
        let to_utf8 = |word: OsString| {
            word.into_string().map_err(|word| ArgumentError(format!("{word:?} is not UTF-8")))
        };
        let mut words = words.into_iter().map(to_utf8);
        let mut parsed = Vec::new();
        while let Some(word) = words.next().transpose()? {
            let name = word.strip_prefix("--").or(word.strip_prefix('-'));
            let name = name.map(|name| if name == "M" { "machine" } else { name });
            let find =
                |names: &[&'static str]| names.iter().copied().find(|known| Some(*known) == name);
            let mut value =
                || words.next().unwrap_or(Err(ArgumentError(format!("{word} needs a value"))));
            if let Some(flag) = find(FLAGS) {
                parsed.push((flag, String::new()));
            } else if let Some(option) = find(WITH_VALUES) {
                parsed.push((option, value()?));
            } else if find(&NONE_ONLY).is_none() {
                let advice = match name {
                    None => disk_advice(&word),
                    Some("hda" | "hdb" | "hdc" | "hdd") => disk_advice(&value()?),
                    Some("pflash") => "; use `-drive if=pflash,format=raw,file=FILE`".into(),
                    Some(_) => String::new(),
                };
                return Err(ArgumentError(format!("{word:?} is not supported by brickvm{advice}")));
            } else if value()? != "none" {
                let advice = if name == Some("net") { NET_ADVICE } else { "" };
                return Err(ArgumentError(format!(
                    "{word} is not supported by brickvm, but for `{word} none`{advice}"
                )));
            }
        }
        Ok(Self(parsed))
    }

    /// Takes every occurrence of the options in `names`, in command-line order.
    pub(super) fn take(&mut self, names: &[&str]) -> Vec<(&'static str, String)> {
        self.0.extract_if(.., |(option, _)| names.contains(option)).collect()
    }

    /// Takes every value of `option`.
    pub(super) fn take_all(&mut self, option: &str) -> Vec<String> {
        self.take(&[option]).into_iter().map(|(_, value)| value).collect()
    }

    /// Takes every value of `option`, and returns the last, which is the one that counts.
    pub(super) fn take_last(&mut self, option: &str) -> Option<String> {
        self.take_all(option).pop()
    }

    /// Takes `flag`, and returns whether it was given.
    pub(super) fn take_flag(&mut self, flag: &str) -> bool {
        self.take_last(flag).is_some()
    }

    /// Takes and parses each occurrence of `option`. A first item with no `=` is the value of the
    /// key `implied`.
    pub(super) fn take_lists(&mut self, option: &str, implied: &str) -> Result<Vec<Properties>> {
        self.take(&[option])
            .iter()
            .map(|(option, text)| Properties::parse(option, text, implied))
            .collect()
    }

    /// Like [`Self::take_lists`], but merges the occurrences into one list, in which later values
    /// win.
    pub(super) fn take_merged(
        &mut self,
        option: &'static str,
        implied: &str,
    ) -> Result<Properties> {
        Ok(self
            .take_lists(option, implied)?
            .into_iter()
            .fold(Properties::empty(option), Properties::merge))
    }
}
