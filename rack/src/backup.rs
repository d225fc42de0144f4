//! A backup file: a checkpoint that needs no brick. It is a stored format.
//!
//! The file is a tar archive. Its first entry is `backup.json`, a [`Manifest`]. Then come a snapshot's
//! `state` and `memory`, and `diskN.qcow2` for each writable disk.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::net::Ipv4Addr;
use std::path::Path;

use serde::{Deserialize, Serialize};
use tar::{Archive, Builder, EntryType, Header};

use crate::VmSpec;
use crate::messages::SavedSize;

const VERSION: u32 = 1;
const MANIFEST_FILE: &str = "backup.json";
/// The most bytes that are read to find the manifest.
const MAX_HEAD_SIZE: u64 = 128 << 10;

/// What the rack needs to know of the VM in a backup. Whoever wrote the file may have lied.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    version: u32,
    pub(crate) spec: VmSpec,
    pub(crate) size: SavedSize,
    /// For each NIC, the IPv4 address under which the network knew the guest.
    pub(crate) addresses: Vec<Option<Ipv4Addr>>,
}

impl Manifest {
    pub(crate) fn new(spec: VmSpec, size: SavedSize, addresses: Vec<Option<Ipv4Addr>>) -> Self {
        Self { version: VERSION, spec, size, addresses }
    }

    /// Reads the manifest at the start of a `backup`.
    pub(crate) fn read(backup: impl Read) -> Result<Self, String> {
        let mut archive = Archive::new(backup.take(MAX_HEAD_SIZE));
        let first = archive.entries().ok().and_then(|mut entries| entries.next()?.ok());
        let first = first.filter(|entry| {
            *entry.path_bytes() == *MANIFEST_FILE.as_bytes()
                && entry.header().entry_type().is_file()
        });
        let damaged = |cause| format!("its manifest is damaged: {cause}");
        let json: serde_json::Value =
            serde_json::from_reader(first.ok_or("it is not a backup of a rack's VM")?)
                .map_err(damaged)?;
        if json["version"] != VERSION {
            let version = json["version"].as_u64().unwrap_or_default();
            return Err(format!(
                "its format is version {version}, and this brickvm reads {VERSION}; upgrade it"
            ));
        }
        serde_json::from_value(json).map_err(damaged)
    }
}

/// Writes a backup of the JSON `manifest`, and of the files of an exported checkpoint in `folder`.
pub fn pack(manifest: &str, folder: &Path, output: impl Write) -> io::Result<()> {
    let (mut archive, mut header) = (Builder::new(BufWriter::new(output)), Header::new_gnu());
    header.set_size(manifest.len() as u64);
    header.set_mode(0o600);
    archive.append_data(&mut header, MANIFEST_FILE, manifest.as_bytes())?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        archive.append_file(entry.file_name(), &mut File::open(entry.path())?)?;
    }
    archive.into_inner()?.flush()
}

/// Writes the snapshot and the disks of a `backup` to `folder`.
pub fn unpack(backup: impl Read, folder: &Path) -> io::Result<()> {
    let disks = (0..10).map(|index| format!("disk{index}.qcow2"));
    let names = Vec::from_iter(disks.chain(["state".into(), "memory".into()]));
    let mut archive = Archive::new(backup);
    archive.set_preserve_mtime(false);
    archive.set_mask(0o077);
    for entry in archive.entries()?.skip(1) {
        let mut entry = entry?;
        let is_file =
            matches!(entry.header().entry_type(), EntryType::Regular | EntryType::GNUSparse);
        let name = names.iter().find(|name| is_file && name.as_bytes() == &*entry.path_bytes());
        let name = name.ok_or_else(|| io::Error::other("it holds a file that no backup has"))?;
        entry.unpack(folder.join(name))?;
        File::open(folder.join(name))?.sync_all()?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fixture's snapshot and disk are stand-ins, whose formats have tests of their own. It never changes.
    const FIXTURE: &[u8] = include_bytes!("../fixtures/v1.backup");

    #[test]
    fn a_backup_of_format_1_is_read_whole() {
        let (manifest, folder) = (Manifest::read(FIXTURE).unwrap(), tempfile::tempdir().unwrap());
        assert_eq!(
            (&*manifest.spec.name, manifest.spec.vcpus, manifest.size.segments),
            ("web", 2, 3)
        );
        assert_eq!(manifest.addresses, [Some(Ipv4Addr::new(10, 0, 0, 7))]);
        unpack(FIXTURE, folder.path()).unwrap();
        let read = |name| fs::read(folder.path().join(name)).unwrap();
        assert_eq!([read("state"), read("disk0.qcow2")], [b"vCPUs", b"files"]);
        assert_eq!(read("memory"), [&[0; 1 << 20][..], b"pages"].concat());
    }

    #[test]
    fn other_files_and_later_formats_are_refused_with_the_cause() {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("nvram"), "").unwrap();
        let mut later = Vec::new();
        pack(r#"{"version": 2}"#, folder.path(), &mut later).unwrap();
        assert!(Manifest::read(&later[..]).unwrap_err().contains("version 2"));
        assert!(Manifest::read(&[7; 4096][..]).unwrap_err().contains("not a backup"));
        assert!(
            unpack(&later[..], folder.path()).unwrap_err().to_string().contains("no backup has")
        );
        assert!(unpack(&FIXTURE[..1538], folder.path()).is_err());
    }
}
