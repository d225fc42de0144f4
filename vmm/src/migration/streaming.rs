//! Saves a VM to a file or a pipe, and restores one from there. To QEMU's clients those are migrations,
//! so they are reported and cancelled as such. The format is in `snapshot/stream.rs`.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::os::fd::AsFd;
use std::time::Duration;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, poll};
use vm_types::Phase;

use super::Progress;
use crate::machine::Machine;
use crate::shared::OperationLock;
use crate::snapshot::StreamHeader;
use crate::{Error, Overrides, Result, VmConfig};

/// How often a wait for the other end of a pipe looks for a cancellation.
const CANCEL_POLL_PERIOD_MS: u8 = 50;

/// A file or a pipe whose reads and writes fail once the migration has been cancelled.
struct Cancellable<'a>(File, &'a Progress);

impl<'a> Cancellable<'a> {
    fn new(file: File, progress: &'a Progress) -> Result<Self> {
        let set = |flags| {
            fcntl(&file, FcntlArg::F_SETFL(OFlag::from_bits_retain(flags) | OFlag::O_NONBLOCK))
        };
        fcntl(&file, FcntlArg::F_GETFL)
            .and_then(set)
            .map_err(Error::system("use the descriptor"))?;
        Ok(Self(file, progress))
    }

    /// Repeats `transfer` until it does not have to wait for `event`.
    fn retry(
        &self,
        event: PollFlags,
        mut transfer: impl FnMut(&File) -> io::Result<usize>,
    ) -> io::Result<usize> {
        loop {
            self.1.enter_phase(Phase::Blackout).map_err(io::Error::other)?;
            match transfer(&self.0) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    _ = poll(&mut [PollFd::new(self.0.as_fd(), event)], CANCEL_POLL_PERIOD_MS)
                }
                result => return result,
            }
        }
    }
}

impl Read for Cancellable<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.retry(PollFlags::POLLIN, |mut file| file.read(buffer))
    }
}

impl Write for Cancellable<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.retry(PollFlags::POLLOUT, |mut file| file.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `work` on a new thread, as the VMM's migration.
fn start(
    operation: OperationLock,
    work: impl FnOnce(&OperationLock, &Progress) -> Result<()> + Send + 'static,
) -> Result<()> {
    let shared = operation.shared.clone();
    let progress = Progress::new(shared.host.observers.clone());
    let published = progress.clone();
    progress.notify_started();
    // Locked before the thread starts, so that the migration is recorded before it can end.
    let mut state = shared.state.lock();
    crate::spawn("migration", move || {
        progress.finish(&work(&operation, &progress).map_err(|error| progress.cancelled_or(error)))
    })?;
    state.migration = Some(published);
    Ok(())
}

/// Starts to write the VM to `output`. It is paused first, and resumed only after a failure.
pub(crate) fn save(operation: OperationLock, config: VmConfig, output: File) -> Result<()> {
    let machine = operation.shared.machine()?;
    start(operation, move |_, progress| {
        let was_running = machine.pause();
        let write = || {
            machine.ram.wait_until_loaded()?;
            let state = machine.save()?;
            machine.sync_disks()?;
            // Another VMM may be reading the stream, and needs the disks as soon as it ends.
            machine.backends.unlock_disks();
            let manifest = machine.manifest(VmConfig { remote_memory: None, ..config });
            let ranges = machine.ram_pool.usable_ranges();
            let size = ranges.iter().map(|range| range.size as u64).sum();
            progress.update(|report| report.bytes_remaining = size);
            let read = |first, pages: &mut _| machine.ram.read(first, pages);
            StreamHeader { manifest, state }.write(
                Cancellable::new(output, progress)?,
                &ranges,
                read,
                |moved, done| progress.count_delivered(moved, done),
            )
        };
        write().or_else(|error| machine.acquire_and_run(was_running).and(Err(error)))
    })
}

/// Starts to read a VM from `input`. Its RAM goes where this VMM's configuration says.
pub(crate) fn restore(operation: OperationLock, input: File, overrides: Overrides) -> Result<()> {
    start(operation, move |operation, progress| {
        let (shared, mut input) = (
            &operation.shared,
            BufReader::with_capacity(1 << 20, Cancellable::new(input, progress)?),
        );
        let mut header = StreamHeader::read(&mut input)?;
        let config = &mut header.manifest.config;
        config.remote_memory = shared.state.lock().config.remote_memory.clone();
        shared.host.settings.apply_defaults(config);
        config.check_savable().and(overrides.apply(config))?;
        let machine = Machine::rebuild(&header.manifest, None, false, &shared.host)?;
        header.read_ram(input, |first, pages| machine.ram.preload(first, pages))?;
        machine.restore(&header.state, Duration::MAX)?;
        machine.begin_generation()?;
        machine.acquire_and_run(!overrides.paused)?;
        operation.install(machine.into(), header.manifest.config);
        Ok(())
    })
}
