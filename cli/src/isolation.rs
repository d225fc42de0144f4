//! `--pause-when-stalled`.
//!
//! A guest that is cut off from its bricks can run on in its cache. Pausing it lets a rack, which has
//! fenced it at those bricks, know that it has stopped without reaching its host.

use std::io;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use vmm::{MemoryState, RunState, Vmm};

const PERIOD: Duration = Duration::from_millis(100);

pub(crate) fn watch(vmm: Arc<Vmm>) -> io::Result<()> {
    let mut has_paused = false;
    let watch = move || {
        loop {
            thread::sleep(PERIOD);
            let is_stalled = matches!(vmm.memory_state(), MemoryState::Stalled | MemoryState::Lost);
            if is_stalled && vmm.state() == RunState::Running {
                // A migration has the turn, but gives that up without its bricks too.
                let _ = vmm.cancel_migration();
                has_paused |= vmm
                    .pause()
                    .inspect(|()| log::warn!("paused, until its memory is back"))
                    .is_ok();
            } else if has_paused && !is_stalled {
                has_paused = vmm.resume().is_err() && vmm.state() != RunState::Idle;
            }
        }
    };
    thread::Builder::new().name("isolation".into()).spawn(watch).map(drop)
}
