//! Records a paged guest's faults in a CSV file.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use remote_mem::{Fault, PAGE_SIZE, Pager};

use super::Ram;
use crate::{Error, Result, x86};

/// Faults that may wait to be written. Further ones are left out.
const BACKLOG: usize = 16_384;

pub(super) struct Trace {
    path: PathBuf,
    writer: JoinHandle<io::Result<()>>,
}

fn write(file: File, faults: &Receiver<Fault>, start: Instant) -> io::Result<()> {
    let mut file = BufWriter::new(file);
    writeln!(file, "fault,time_ns,address,latency_ns")?;
    loop {
        // Polled, so that no fault pays for waking this thread.
        match faults.try_recv() {
            Ok(Fault { number, page, seen, took, .. }) => {
                let (time, address) =
                    (seen.saturating_duration_since(start), x86::address(page.index() * PAGE_SIZE));
                writeln!(file, "{number},{},{address:#x},{}", time.as_nanos(), took.as_nanos())?;
            }
            Err(TryRecvError::Empty) => {
                file.flush().map(|()| thread::sleep(Duration::from_millis(20)))?
            }
            Err(TryRecvError::Disconnected) => return file.flush(),
        }
    }
}

impl Ram {
    /// Starts to record the faults of its `pager` in a new file.
    pub(crate) fn begin_trace(&self, pager: &Pager, path: &Path) -> Result<()> {
        let failed = |cause| Error::Trace { path: path.to_owned(), cause };
        let file =
            File::options().write(true).create_new(true).mode(0o600).open(path).map_err(failed)?;
        let earlier = self.end_trace();
        let ((sender, faults), start) = (mpsc::sync_channel(BACKLOG), Instant::now());
        let writer =
            thread::Builder::new().name("trace".into()).spawn(move || write(file, &faults, start));
        *self.trace.lock() = Some(Trace { path: path.to_owned(), writer: writer.map_err(failed)? });
        pager.set_trace(Some(sender));
        earlier
    }

    /// Completes the file, if there is one. It fails if any of it could not be written.
    pub(crate) fn end_trace(&self) -> Result<()> {
        let Some(Trace { path, writer }) = self.trace.lock().take() else { return Ok(()) };
        self.pager().iter().for_each(|pager| pager.set_trace(None));
        writer.join().expect("it does not panic").map_err(|cause| Error::Trace { path, cause })
    }
}
