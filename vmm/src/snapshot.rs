//! Snapshots: a paused machine saved to a state file and a memory file.
//!
//! The memory file is guest RAM without the 32-bit hole, and then each segment that is plugged; it is
//! sparse where those are zeros. The state file is a [`Snapshot`] in CBOR, in the frame of
//! `stored_format.rs`.
//!
//! Two files cannot be replaced at once. So a snapshot that overwrites another first publishes a state
//! file that holds both, then its memory file, and then a state file that holds only itself.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use net::{decode, encode};
use remote_mem::{PAGE_SIZE, PageBuf, SEGMENT_SIZE, is_zero};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::host::Host;
use crate::machine::{Machine, MachineState, Manifest};
use crate::pending_file::{PendingFile, require_regular_file};
use crate::ram::{Layout, RamRange};
use crate::stored_format::{FrameError, StoredFormat};
use crate::{Result, VmConfig};

const VERSION: u32 = 1;
const FORMAT: StoredFormat = StoredFormat { magic: *b"brickSNP", version: VERSION };
/// The most bytes that are read of a state file.
const MAX_STATE_BYTES: u64 = 8 << 20;
/// RAM is copied up to 2 MiB at a time.
const CHUNK_PAGES: usize = 512;

/// Why a snapshot cannot be made or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages say it")]
pub enum SnapshotError {
    #[error("cannot write the snapshot file {path:?}: {cause}")]
    Write { path: PathBuf, cause: io::Error },
    #[error("cannot read the snapshot file {path:?}: {cause}")]
    Read { path: PathBuf, cause: io::Error },
    #[error(
        "{0:?} is not the state file of a brickvm snapshot; those of other VMMs cannot be loaded"
    )]
    Foreign(PathBuf),
    #[error(
        "the snapshot has format version {0}, and this program knows {VERSION}; use a later brickvm"
    )]
    Version(u32),
    #[error("the snapshot file {path:?} is damaged or truncated: {cause}")]
    Damaged { path: PathBuf, cause: String },
}

fn damaged(path: &Path, cause: impl ToString) -> SnapshotError {
    SnapshotError::Damaged { path: path.to_owned(), cause: cause.to_string() }
}

fn write_error(path: &Path) -> impl Fn(io::Error) -> SnapshotError {
    |cause| SnapshotError::Write { path: path.to_owned(), cause }
}

fn read_error(path: &Path) -> impl Fn(io::Error) -> SnapshotError {
    |cause| SnapshotError::Read { path: path.to_owned(), cause }
}

/// The contents of a state file.
#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) manifest: Manifest,
    state: MachineState,
    memory_crc32: u32,
    /// Whether the writable disks are in the state file's folder, wherever that has been moved.
    #[serde(default)]
    has_own_disks: bool,
    /// The snapshot that this one is replacing, in CBOR, for as long as the memory file may be that one's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    replaced: Option<ByteBuf>,
}

impl Snapshot {
    /// Saves `machine`, which is paused. However that ends, the two paths hold either this snapshot
    /// or the one that they held before.
    pub(crate) fn create(
        machine: &Machine,
        config: VmConfig,
        state_path: &Path,
        memory_path: &Path,
    ) -> Result<()> {
        for file in Self::write(machine, config, state_path, memory_path)? {
            let path = file.target.clone();
            file.publish().map_err(write_error(&path))?;
        }
        Ok(())
    }

    /// Writes the files, and returns them in the order in which they must be published.
    fn write(
        machine: &Machine,
        config: VmConfig,
        state_path: &Path,
        memory_path: &Path,
    ) -> Result<Vec<PendingFile>> {
        let state_file = PendingFile::new(state_path, 0).map_err(write_error(state_path))?;
        let interim_file = PendingFile::new(state_path, 1).map_err(write_error(state_path))?;
        let memory_file = PendingFile::new(memory_path, 2).map_err(write_error(memory_path))?;
        if state_file.target == memory_file.target {
            return Err(write_error(memory_path)(io::Error::other(
                "state and memory need a file each",
            ))
            .into());
        }
        let boot = config.boot.iter().flat_map(|boot| boot.initrd.iter().chain([&boot.kernel]));
        let own_files = boot.chain(config.drives.iter().map(|drive| &drive.path));
        for path in own_files.filter_map(|path| path.canonicalize().ok()) {
            if path == state_file.target || path == memory_file.target {
                let cause = io::Error::other("it is the VM's kernel, initrd or disk");
                return Err(write_error(&path)(cause).into());
            }
        }
        // Saving waits for the last disk requests, so it comes before the disks are synced.
        let state = machine.save()?;
        machine.sync_disks()?;
        let memory_crc32 = write_memory(
            &machine.ram_pool.usable_ranges(),
            |first, pages| machine.ram.read(first, pages),
            &memory_file.file,
            memory_path,
        )?;
        // Where RAM lives is for the VMM that loads it to say.
        let manifest = machine.manifest(VmConfig { remote_memory: None, ..config });
        let mut snapshot =
            Self { manifest, state, memory_crc32, has_own_disks: false, replaced: None };
        snapshot.write_state(&state_file.file).map_err(write_error(state_path))?;
        let Ok(earlier) = Self::open(state_path, memory_path) else {
            return Ok(vec![state_file, memory_file]);
        };
        snapshot.replaced = Some(encode(&earlier).into());
        snapshot.write_state(&interim_file.file).map_err(write_error(state_path))?;
        Ok(vec![interim_file, memory_file, state_file])
    }

    /// Writes a snapshot of a machine that does not run here, to files that do not exist yet. `read`
    /// copies its RAM from a page number on. Its writable disks must be beside the state file.
    pub(crate) fn export(
        mut manifest: Manifest,
        state: MachineState,
        read: impl Fn(usize, &mut [PageBuf]) -> Result<()>,
        state_path: &Path,
        memory_path: &Path,
    ) -> Result<()> {
        manifest.config.validate()?;
        let ranges = Layout::of(&manifest.config).usable_ranges(&manifest.plugged);
        manifest.config.remote_memory = None;
        let memory_file = PendingFile::new(memory_path, 0).map_err(write_error(memory_path))?;
        let memory_crc32 = write_memory(&ranges, read, &memory_file.file, memory_path)?;
        memory_file.publish().map_err(write_error(memory_path))?;
        let snapshot = Self { manifest, state, memory_crc32, has_own_disks: true, replaced: None };
        let written = PendingFile::new(state_path, 0).and_then(|pending| {
            snapshot.write_state(&pending.file).and_then(|()| pending.publish())
        });
        Ok(written.map_err(write_error(state_path))?)
    }

    fn write_state(&self, mut file: &File) -> io::Result<()> {
        file.write_all(&frame_state(&encode(self))).and_then(|()| file.sync_all())
    }

    /// Reads the state file. If the file holds two snapshots, returns the one whose checksum the
    /// memory file has.
    pub(crate) fn open(state: &Path, memory: &Path) -> std::result::Result<Self, SnapshotError> {
        let mut snapshot = Self::read_state(state)?;
        let drives = snapshot.manifest.config.drives.iter_mut();
        for drive in drives.filter(|drive| snapshot.has_own_disks && !drive.read_only) {
            drive.path = state.with_file_name(drive.path.file_name().unwrap_or_default());
        }
        match snapshot.replaced.take() {
            Some(earlier)
                if file_crc32(memory).map_err(read_error(memory))? != snapshot.memory_crc32 =>
            {
                decode(&earlier).map_err(|cause| damaged(state, cause))
            }
            _ => Ok(snapshot),
        }
    }

    /// Reads and decodes a state file.
    fn read_state(path: &Path) -> std::result::Result<Self, SnapshotError> {
        let mut bytes = Vec::new();
        let read = require_regular_file(path)
            .and_then(File::open)
            .and_then(|file| file.take(MAX_STATE_BYTES).read_to_end(&mut bytes));
        read.map_err(read_error(path))?;
        Self::parse_state(&bytes, path)
    }

    /// Decodes the `bytes` of a state file, after checking its magic number, checksum and version.
    /// `path` is only for error messages.
    pub(crate) fn parse_state(
        bytes: &[u8],
        path: &Path,
    ) -> std::result::Result<Self, SnapshotError> {
        let body = FORMAT.body(bytes).map_err(|error| match error {
            FrameError::Foreign => SnapshotError::Foreign(path.to_owned()),
            FrameError::Checksum => damaged(path, "its checksum is wrong"),
            FrameError::Version(version) => SnapshotError::Version(version),
        })?;
        decode(body).map_err(|cause| damaged(path, cause))
    }

    /// Builds a paused machine from this snapshot and the memory file at `path`, all of which is
    /// checked before any is used. With `stale_clocks`, the guest's clocks continue from where they
    /// were saved.
    pub(crate) fn restore(&self, path: &Path, stale_clocks: bool, host: &Host) -> Result<Machine> {
        let mut file = require_regular_file(path).and_then(File::open).map_err(read_error(path))?;
        let size = self.manifest.config.memory_size() + self.manifest.plugged.len() * SEGMENT_SIZE;
        let found = file.metadata().map_err(read_error(path))?.len();
        if found != size as u64 {
            return Err(
                damaged(path, format!("it has {found} bytes, and the guest has {size}")).into()
            );
        }
        let machine = Machine::rebuild(&self.manifest, None, false, host)?;
        let (mut checksum, mut pages) =
            (crc32fast::Hasher::new(), vec![[0; PAGE_SIZE]; CHUNK_PAGES]);
        for chunk in chunks(&machine.ram_pool.usable_ranges()) {
            let pages = &mut pages[..chunk.len()];
            file.read_exact(pages.as_flattened_mut()).map_err(read_error(path))?;
            checksum.update(pages.as_flattened());
            machine.ram.preload(chunk.start, pages)?;
        }
        if checksum.finalize() != self.memory_crc32 {
            return Err(damaged(path, "its checksum is not the one in the state file").into());
        }
        let max_advance = if stale_clocks { Duration::ZERO } else { Duration::MAX };
        machine.restore(&self.state, max_advance)?;
        machine.begin_generation().map(|()| machine)
    }
}

/// Returns the bytes of a state file: `body` between the header and the checksum.
pub(crate) fn frame_state(body: &[u8]) -> Vec<u8> {
    FORMAT.frame(body)
}

/// Returns the CRC-32 of a whole file.
fn file_crc32(path: &Path) -> io::Result<u32> {
    let mut file =
        BufReader::with_capacity(CHUNK_PAGES * PAGE_SIZE, File::open(require_regular_file(path)?)?);
    let mut hasher = crc32fast::Hasher::new();
    while !file.fill_buf()?.is_empty() {
        hasher.update(file.buffer());
        file.consume(file.buffer().len());
    }
    Ok(hasher.finalize())
}

/// Returns the pages of each chunk of `ranges`, in the order of the memory file.
fn chunks(ranges: &[RamRange]) -> impl Iterator<Item = Range<usize>> {
    ranges.iter().map(RamRange::pages).flat_map(|pages| {
        pages
            .clone()
            .step_by(CHUNK_PAGES)
            .map(move |first| first..pages.end.min(first + CHUNK_PAGES))
    })
}

/// Writes the `ranges` of RAM to `file`, with holes for pages of zeros, and returns their CRC-32.
/// `read` copies RAM from a page number on.
fn write_memory(
    ranges: &[RamRange],
    read: impl Fn(usize, &mut [PageBuf]) -> Result<()>,
    file: &File,
    path: &Path,
) -> Result<u32> {
    let (mut checksum, mut pages) = (crc32fast::Hasher::new(), vec![[0; PAGE_SIZE]; CHUNK_PAGES]);
    let mut offset = 0;
    for chunk in chunks(ranges) {
        let pages = &mut pages[..chunk.len()];
        read(chunk.start, pages)?;
        checksum.update(pages.as_flattened());
        for run in pages.chunk_by(|a: &PageBuf, b| is_zero(a) == is_zero(b)) {
            if !is_zero(&run[0]) {
                file.write_all_at(run.as_flattened(), offset).map_err(write_error(path))?;
            }
            offset += size_of_val(run) as u64;
        }
    }
    file.set_len(offset).and_then(|()| file.sync_all()).map_err(write_error(path))?;
    Ok(checksum.finalize())
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::process::Command;

    use fuzz_support::mutator;
    use images::Probe;

    use super::*;
    use crate::Error;
    use crate::testing::Rig;

    /// The MSRs that are not zero in the fixture, and that a host may lack.
    const OPTIONAL_MSRS: [u32; 2] = [
        // IA32_ARCH_CAPABILITIES, which later kernels no longer emulate on AMD's processors.
        0x10a,
        // Particular to the software KVM that saved the fixture. Mainline Linux has no such register.
        0x4b56_4d10,
    ];

    /// The value of an MSR of vCPU `id`. One that the host lacks counts as 0, as it does in a restore.
    fn msr(state: &MachineState, id: usize, index: u32) -> u64 {
        state.kvm.vcpus[id].msrs.iter().find(|msr| msr.0 == index).map_or(0, |msr| msr.1)
    }

    /// Whether `machine`, which has not run, can be given `value` in an MSR.
    fn takes_msr(machine: &Machine, index: u32, value: u64) -> bool {
        let mut state = machine.save().unwrap();
        state.kvm.vcpus[0].msrs = vec![(index, value)];
        machine.restore(&state, Duration::ZERO).is_ok()
            && msr(&machine.save().unwrap(), 0, index) == value
    }

    /// The fixture is the probe with 2 vCPUs of 227 MSRs and 8 MiB, after `write 6`. It never changes.
    #[test]
    fn a_snapshot_of_format_1_loads_and_runs() {
        let (mut rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
        let [state, memory] = ["v1.state", "v1.memory"].map(|name| {
            let (packed, path) = (format!("fixtures/{name}.xz"), folder.path().join(name));
            let mut xz = Command::new("xz");
            xz.args(["-dc", &packed]).stdout(File::create(&path).unwrap());
            assert!(xz.status().unwrap().success());
            path
        });
        let mut snapshot = Snapshot::open(&state, &memory).unwrap();
        let build = |manifest: &Manifest| Machine::rebuild(manifest, None, false, &rig.host);
        // The fixture's processor is an AMD EPYC. Only a host that cannot stand in for it uses its own.
        if let Err(Error::Cpu(cause)) = build(&snapshot.manifest) {
            println!("using this host's CPU model: {cause}");
            let here = Machine::boot(&rig.config, &rig.host).unwrap();
            snapshot.manifest.cpu = here.manifest(rig.config.clone()).cpu;
            // The fixture has PKRU, which the probe does not use.
            snapshot.state.kvm.clear_extended_state();
        }
        let scratch = build(&snapshot.manifest).unwrap();
        for vcpu in &mut snapshot.state.kvm.vcpus {
            vcpu.msrs.retain(|&(index, value)| {
                let is_kept = value == 0 || takes_msr(&scratch, index, value);
                assert!(
                    is_kept || OPTIONAL_MSRS.contains(&index),
                    "MSR {index:#x} is not restored"
                );
                is_kept
            });
        }

        let machine = snapshot.restore(&memory, false, &rig.host).unwrap();
        let restored = machine.save().unwrap();
        assert_eq!(restored.kvm.vcpus.len(), 2);
        for (id, saved) in snapshot.state.kvm.vcpus.iter().enumerate() {
            assert!(saved.msrs.len() >= 227 - OPTIONAL_MSRS.len());
            for &(index, value) in &saved.msrs {
                assert_eq!(msr(&restored, id, index), value, "MSR {index:#x} of vCPU {id}");
            }
        }
        machine.resume().unwrap();
        Probe(&mut rig.console).verify().unwrap();
    }

    #[test]
    fn a_vmm_that_dies_while_it_overwrites_a_snapshot_leaves_one_that_loads_and_no_other_file() {
        let (mut rig, folder) = (Rig::new(), tempfile::tempdir().unwrap());
        let [state, memory] = ["state", "memory"].map(|name| folder.path().join(name));
        let mut on_disk = None;
        // Snapshots are told apart by their sizes. Each attempt meets what the last has left.
        for (memory_mib, published) in (8..).zip([2, 0, 1, 1, 2, 1, 2, 2, 3]) {
            rig.config.memory_mib = memory_mib;
            let machine = Machine::boot(&rig.config, &rig.host).unwrap();
            let files = Snapshot::write(&machine, rig.config.clone(), &state, &memory).unwrap();
            let mut files = files.into_iter();
            files.by_ref().take(published).for_each(|file| file.publish().unwrap());
            // A process that is killed runs no destructor.
            files.for_each(std::mem::forget);

            on_disk = if published >= 2 { Some(memory_mib) } else { on_disk };
            let snapshot = Snapshot::open(&state, &memory).unwrap();
            snapshot.restore(&memory, false, &rig.host).unwrap();
            assert_eq!(Some(snapshot.manifest.config.memory_mib), on_disk);
            assert_eq!(fs::read_dir(&folder).unwrap().count(), 2);
        }
        assert!(Snapshot::read_state(&state).unwrap().replaced.is_none());
    }

    #[test]
    fn no_damaged_state_makes_loading_panic() {
        Rig::in_lab(|rig| {
            let folder = tempfile::tempdir().unwrap();
            let [state, memory] = ["state", "memory"].map(|name| folder.path().join(name));
            let machine = Machine::boot(&rig.config, &rig.host).unwrap();
            Snapshot::create(&machine, rig.config.clone(), &state, &memory).unwrap();
            let valid = encode(&Snapshot::open(&state, &memory).unwrap());
            mutator::rounds(30, |random| {
                let damage =
                    if random.u8(..4) == 0 { mutator::damage } else { mutator::damage_cbor };
                fs::write(&state, frame_state(&damage(random, &valid))).unwrap();
                let restored = Snapshot::open(&state, &memory)
                    .ok()
                    .and_then(|snapshot| snapshot.restore(&memory, false, &rig.host).ok());
                let _ = restored.map(|machine| machine.resume());
            });
        });
    }
}
