//! Slows a guest, by making its vCPUs sleep for a share of the time.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use super::VcpuThreads;
use crate::{Error, Result};

/// One run and one sleep together. It bounds the delay that the guest's interrupts see.
const PERIOD: Duration = Duration::from_millis(2);

/// The guest has its full speed again once this is dropped.
pub(crate) struct Throttle(Sender<f64>);

impl Throttle {
    /// Starts at full speed.
    pub(crate) fn start<'scope>(
        scope: &'scope Scope<'scope, '_>,
        vcpus: &'scope VcpuThreads,
    ) -> Result<Self> {
        let (sender, speeds) = mpsc::channel();
        let throttle = move || {
            let (mut speed, mut wake) = (speeds.recv().ok(), Instant::now());
            while let Some(share) = speed {
                let run_until = wake + PERIOD.mul_f64(share);
                match speeds.recv_timeout(run_until.saturating_duration_since(Instant::now())) {
                    Ok(new) => speed = Some(new),
                    Err(RecvTimeoutError::Disconnected) => speed = None,
                    Err(RecvTimeoutError::Timeout) => {
                        wake = Instant::now() + PERIOD.mul_f64(1.0 - share);
                        vcpus.sleep_until(wake);
                    }
                }
            }
        };
        let spawned = thread::Builder::new().name("throttle".into()).spawn_scoped(scope, throttle);
        spawned.map(|_| Self(sender)).map_err(Error::system("start a thread"))
    }

    /// Lets the guest run for this `share` of the time, which is below 1.
    pub(crate) fn set_speed(&self, share: f64) {
        let _ = self.0.send(share);
    }
}
