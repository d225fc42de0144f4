//! A backup file: a checkpoint that needs no brick. It is a stored format.
//!
//! The file is a tar archive. Its first entry is `backup.json`, a [`Manifest`]. Then come a snapshot's
//! `state` and `memory`, and `diskN.qcow2` for each writable disk. The last is `SHA256SUMS`, as
//! `sha256sum` writes it, of all those but `memory`, whose checksums are in `state`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::net::Ipv4Addr;
use std::path::Path;

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use tar::{Archive, Builder, EntryType, Header};

use crate::VmSpec;
use crate::messages::SavedSize;

const VERSION: u32 = 1;
const MANIFEST_FILE: &str = "backup.json";
const CHECKSUMS_FILE: &str = "SHA256SUMS";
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

/// Returns the names that the files of a backup may have, in their order.
fn file_names() -> impl Iterator<Item = String> {
    let disks = (0..10).map(|index| format!("disk{index}.qcow2"));
    ["state", "memory"].map(String::from).into_iter().chain(disks)
}

/// Returns the line of `SHA256SUMS` for the file `name`, which has these `contents`.
fn checksum_line(name: &str, contents: impl Read) -> io::Result<String> {
    let (mut reader, mut hash) =
        (BufReader::with_capacity(1 << 20, contents), Context::new(&SHA256));
    while let chunk @ [_, ..] = reader.fill_buf()? {
        hash.update(chunk);
        let length = chunk.len();
        reader.consume(length);
    }
    Ok(format!("{}  {name}\n", crate::os::to_hex(hash.finish().as_ref())))
}

/// Returns the lines of `SHA256SUMS` for the files in `folder`.
fn checksums(folder: &Path) -> io::Result<String> {
    let names = file_names().filter(|name| name != "memory" && folder.join(name).exists());
    names.map(|name| checksum_line(&name, File::open(folder.join(&name))?)).collect()
}

/// Writes a backup of the JSON `manifest`, and of the files of an exported checkpoint in `folder`.
pub fn pack(manifest: &str, folder: &Path, output: impl Write) -> io::Result<()> {
    let append_text = |archive: &mut Builder<_>, name, text: &str| {
        let mut header = Header::new_gnu();
        header.set_size(text.len() as u64);
        header.set_mode(0o600);
        archive.append_data(&mut header, name, text.as_bytes())
    };
    let mut archive = Builder::new(BufWriter::new(output));
    append_text(&mut archive, MANIFEST_FILE, manifest)?;
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        archive.append_file(entry.file_name(), &mut File::open(entry.path())?)?;
    }
    let sums = checksum_line(MANIFEST_FILE, manifest.as_bytes())? + &checksums(folder)?;
    append_text(&mut archive, CHECKSUMS_FILE, &sums)?;
    archive.into_inner()?.flush()
}

/// Writes the snapshot and the disks of a `backup` to `folder`, and fails unless they are as they were packed.
pub fn unpack(backup: impl Read, folder: &Path) -> io::Result<()> {
    let (mut archive, mut found, mut recorded) = (Archive::new(backup), String::new(), None);
    archive.set_preserve_mtime(false);
    archive.set_mask(0o077);
    let cut_short = || io::Error::other("it is cut short");
    for entry in archive.entries()? {
        let mut entry = entry?;
        let is_file =
            matches!(entry.header().entry_type(), EntryType::Regular | EntryType::GNUSparse);
        match String::from_utf8_lossy(&entry.path_bytes()).into_owned() {
            name if name == MANIFEST_FILE => found = checksum_line(&name, entry)?,
            name if name == CHECKSUMS_FILE => {
                recorded = Some(io::read_to_string(entry.take(4096))?)
            }
            name if is_file && file_names().any(|known| known == name) => {
                // Only an error of the host has a kind of its own.
                let unpacked = entry.unpack(folder.join(&name));
                unpacked.map_err(|error| {
                    if error.kind() == io::ErrorKind::Other { cut_short() } else { error }
                })?;
                File::open(folder.join(name))?.sync_all()?;
            }
            _ => return Err(io::Error::other("it holds a file that no backup has")),
        }
    }
    if recorded.ok_or_else(cut_short)? != found + &checksums(folder)? {
        return Err(io::Error::other("it is damaged: its files do not match their checksums"));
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
    }

    #[test]
    fn a_backup_that_is_cut_short_or_has_a_changed_byte_is_refused() {
        let find =
            |text: &[u8]| FIXTURE.windows(text.len()).position(|bytes| bytes == text).unwrap();
        let error = |bytes: &[u8]| {
            unpack(bytes, tempfile::tempdir().unwrap().path()).unwrap_err().to_string()
        };
        for length in [find(b"files") + 2, find(b"disk0.qcow2"), find(b"SHA256SUMS")] {
            assert_eq!(error(&FIXTURE[..length]), "it is cut short");
        }
        for text in [&b"files"[..], b"web"] {
            let mut changed = FIXTURE.to_vec();
            changed[find(text)] ^= 1;
            assert!(error(&changed).contains("damaged"));
        }
    }
}
