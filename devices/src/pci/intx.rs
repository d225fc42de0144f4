//! INTx: level-triggered interrupts on lines that PCI devices share. Drivers without MSI-X need it.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::Chipset;

/// The interrupt lines of a PCI bus. Each is raised for as long as any of its slots asserts it.
pub struct IntxLines {
    chipset: Arc<dyn Chipset>,
    /// One bit for each slot whose pin is asserted.
    asserted: Mutex<u32>,
}

impl IntxLines {
    /// Creates the lines, all of them low.
    pub fn new(chipset: Arc<dyn Chipset>) -> Arc<Self> {
        Arc::new(Self { chipset, asserted: Mutex::default() })
    }

    /// Returns the line to which pin INTA of `slot` is wired. OVMF and SeaBIOS set a PIIX3 up for this
    /// very routing, so it need not be programmable.
    pub fn line(slot: u8) -> u8 {
        [11, 10, 10, 11][usize::from(slot % 4)]
    }

    /// Returns the pin of the device in `slot`, which is below 32.
    pub fn pin(self: &Arc<Self>, slot: u8) -> IntxPin {
        IntxPin { lines: self.clone(), slot }
    }
}

/// The interrupt pin of one device. Dropping it deasserts it.
pub struct IntxPin {
    lines: Arc<IntxLines>,
    slot: u8,
}

impl IntxPin {
    pub(crate) fn line(&self) -> u8 {
        IntxLines::line(self.slot)
    }

    pub(crate) fn set(&self, is_asserted: bool) {
        let mut asserted = self.lines.asserted.lock();
        if (*asserted >> self.slot & 1 != 0) != is_asserted {
            *asserted ^= 1 << self.slot;
            let raises = |slot| *asserted >> slot & 1 != 0 && IntxLines::line(slot) == self.line();
            self.lines.chipset.set_irq(self.line().into(), (0..32).any(raises));
        }
    }
}

impl Drop for IntxPin {
    fn drop(&mut self) {
        self.set(false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::FakeChipset;

    #[test]
    fn a_shared_line_stays_raised_until_its_last_device_lets_go() {
        let chipset = FakeChipset::new();
        let lines = IntxLines::new(chipset.clone());
        let [first, second, other] = [1, 2, 3].map(|slot| lines.pin(slot));
        [&first, &second, &other].into_iter().for_each(|pin| pin.set(true));
        first.set(false);
        assert_eq!(chipset.irqs.lock().last(), Some(&(10, true)));
        drop(second);
        assert_eq!(chipset.irqs.lock().last(), Some(&(10, false)));
    }
}
