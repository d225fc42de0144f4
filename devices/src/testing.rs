//! Fixtures for the crate's unit tests.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use vmm_sys_util::eventfd::EventFd;

use crate::{BusDevice, Chipset, PowerRequest};

/// A chipset that records what devices ask of it.
#[derive(Default)]
pub(crate) struct FakeChipset {
    pub(crate) irqs: Mutex<Vec<(u32, bool)>>,
    /// The data word of each MSI.
    pub(crate) messages: Mutex<Vec<u32>>,
    pub(crate) doorbells: Mutex<Vec<(u64, bool)>>,
}

impl FakeChipset {
    pub(crate) fn new() -> Arc<Self> {
        Arc::default()
    }
}

impl Chipset for FakeChipset {
    fn set_irq(&self, line: u32, raised: bool) {
        self.irqs.lock().push((line, raised));
    }

    fn send_msi(&self, _: u64, data: u32) {
        self.messages.lock().push(data);
    }

    fn set_ioeventfd(&self, address: u64, _: &EventFd, attached: bool) {
        self.doorbells.lock().push((address, attached));
    }

    fn request_power(&self, _: PowerRequest) {}
}

/// Reads `N` bytes of the registers of `device`, as the bus would.
pub(crate) fn read<const N: usize>(device: &dyn BusDevice, offset: u64) -> [u8; N] {
    let mut data = [0xff; N];
    device.read(offset, &mut data);
    data
}

/// Spins until `condition` holds, and panics after a minute.
pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < Duration::from_secs(60), "it never happened");
        std::thread::yield_now();
    }
}
