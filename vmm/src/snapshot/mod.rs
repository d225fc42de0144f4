//! Snapshots: a paused machine saved to a state file and a memory file.
//!
//! The memory file is guest RAM without the 32-bit hole, and then each segment that is plugged; it is
//! sparse where those are zeros. The state file is a [`Snapshot`] in CBOR, in the frame of
//! `stored_format.rs`.
//!
//! Two files cannot be replaced at once. So a snapshot that overwrites another first publishes a state
//! file that holds both, then its memory file, and then a state file that holds only itself.
//!
//! | Module | Job |
//! |---|---|
//! | `memory_writer`, `memory_reader` | Write the memory file; read it, at once or as it is needed |
//! | `baseline` | Finds the pages that a diff snapshot must hold |
//! | `stream` | The same contents as one stream |

mod baseline;
mod error;
mod memory_reader;
mod memory_writer;
mod stream;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::Path;
use std::time::Duration;

use net::{decode, encode};
use remote_mem::{PAGE_SIZE, PageBuf, UserfaultSupport};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

pub(crate) use baseline::Baseline;
pub use error::SnapshotError;
use error::{damaged, frame_error, read_error, write_error};
pub(crate) use memory_reader::LazyLoad;
use memory_reader::MemoryReader;
use memory_writer::{CHUNK_PAGES, ChunkChecksums, write_memory};
pub(crate) use stream::Header as StreamHeader;

use crate::host::Host;
use crate::machine::{Machine, MachineState, Manifest};
use crate::pending_file::{PendingFile, require_regular_file};
use crate::ram::Layout;
use crate::stored_format::StoredFormat;
use crate::{Result, VmConfig};

const FORMAT: StoredFormat = StoredFormat { magic: *b"brickSNP", version: 1 };
/// The most bytes that are read of a state file. Two snapshots of the largest VM fit.
const MAX_STATE_BYTES: u64 = 32 << 20;

/// The contents of a state file.
#[derive(Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(crate) manifest: Manifest,
    state: MachineState,
    memory_crc32: u32,
    #[serde(default)]
    chunks: Option<ChunkChecksums>,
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
        is_diff: bool,
    ) -> Result<()> {
        machine.ram.wait_until_loaded()?;
        // A snapshot that fails leaves the baseline as it was.
        let mut baseline = config.track_dirty_pages.then(|| machine.baseline.lock().clone());
        for file in
            Self::write(machine, config, state_path, memory_path, baseline.as_mut(), is_diff)?
        {
            let path = file.target.clone();
            file.publish().map_err(write_error(&path))?;
        }
        *machine.baseline.lock() = baseline.unwrap_or_default();
        Ok(())
    }

    /// Writes the files, and returns them in the order in which they must be published.
    fn write(
        machine: &Machine,
        config: VmConfig,
        state_path: &Path,
        memory_path: &Path,
        baseline: Option<&mut Baseline>,
        is_diff: bool,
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
        let variables = config.firmware.iter().flat_map(|firmware| &firmware.variables);
        let own_files = config
            .boot_files()
            .chain(variables)
            .chain(config.drives.iter().map(|drive| &drive.path));
        for path in own_files.filter_map(|path| path.canonicalize().ok()) {
            if path == state_file.target || path == memory_file.target {
                let cause = io::Error::other("it is the VM's kernel, initrd, firmware or disk");
                return Err(write_error(&path)(cause).into());
            }
        }
        // Saving waits for the last disk requests, so it comes before the disks are synced.
        let mut state = machine.save()?;
        // As in Firecracker, so that one VM's secrets do not reach all of its copies.
        state.devices.remove(crate::board::METADATA);
        machine.sync_disks()?;
        let (memory_crc32, chunks) = write_memory(
            &machine.ram_pool.usable_ranges(),
            |first, pages| machine.ram.read(first, pages),
            &memory_file,
            baseline,
            is_diff,
        )?;
        // Where RAM lives is for the VMM that loads it to say.
        let manifest = machine.manifest(VmConfig { remote_memory: None, ..config });
        let mut snapshot = Self {
            manifest,
            state,
            memory_crc32,
            chunks: Some(chunks),
            has_own_disks: false,
            replaced: None,
        };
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
        mut state: MachineState,
        read: impl Fn(usize, &mut [PageBuf]) -> Result<()>,
        state_path: &Path,
        memory_path: &Path,
    ) -> Result<()> {
        manifest.config.validate()?;
        state.devices.remove(crate::board::METADATA);
        let ranges = Layout::of(&manifest.config).usable_ranges(&manifest.plugged);
        manifest.config.remote_memory = None;
        let memory_file = PendingFile::new(memory_path, 0).map_err(write_error(memory_path))?;
        let (memory_crc32, chunks) = write_memory(&ranges, read, &memory_file, None, false)?;
        memory_file.publish().map_err(write_error(memory_path))?;
        let snapshot = Self {
            manifest,
            state,
            memory_crc32,
            chunks: Some(chunks),
            has_own_disks: true,
            replaced: None,
        };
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
        let body = FORMAT.body(bytes).map_err(frame_error(path))?;
        decode(body).map_err(|cause| damaged(path, cause))
    }

    /// Builds a paused machine from this snapshot and the memory file at `path`, of which no byte is
    /// used unchecked. Local RAM is read as it is needed, if that is possible. With `stale_clocks`, the
    /// guest's clocks continue from where they were saved.
    pub(crate) fn restore(&self, path: &Path, stale_clocks: bool, host: &Host) -> Result<Machine> {
        let (config, machine) =
            (&self.manifest.config, Machine::rebuild(&self.manifest, None, false, host)?);
        let baseline = config.track_dirty_pages.then(|| machine.baseline.clone());
        let reader = MemoryReader::open(
            path,
            &machine.ram_pool.usable_ranges(),
            self.chunks.clone(),
            baseline,
        )?;
        let is_plain = config.remote_memory.is_none() && !config.huge_pages;
        let lazy = if self.chunks.is_some() && is_plain && UserfaultSupport::detect().is_ok() {
            let load = reader.read_lazily(&machine.ram, host.on_stop())?;
            Some(machine.ram.lazy_load.get_or_init(|| load))
        } else {
            reader.read_all(&machine.ram, self.memory_crc32)?;
            None
        };
        let max_advance = if stale_clocks { Duration::ZERO } else { Duration::MAX };
        let restored =
            machine.restore(&self.state, max_advance).and_then(|()| machine.begin_generation());
        lazy.map_or(Ok(()), LazyLoad::begin_use).and(restored).map(|()| machine)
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
            let files = Snapshot::write(&machine, rig.config.clone(), &state, &memory, None, false)
                .unwrap();
            let mut files = files.into_iter();
            files.by_ref().take(published).for_each(|file| file.publish().unwrap());
            // A process that is killed runs no destructor.
            files.for_each(std::mem::forget);

            on_disk = if published >= 2 { Some(memory_mib) } else { on_disk };
            let snapshot = Snapshot::open(&state, &memory).unwrap();
            snapshot.restore(&memory, false, &rig.host).unwrap().ram.wait_until_loaded().unwrap();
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
            Snapshot::create(&machine, rig.config.clone(), &state, &memory, false).unwrap();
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
