//! The interface through which devices reach the rest of the machine. The VMM implements it on KVM.

use vmm_sys_util::eventfd::EventFd;

/// A change of power state that the guest asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PowerRequest {
    /// Power the machine off.
    Off,
    /// Reset the machine.
    Reset,
}

/// The interrupt controllers and the power control of a machine.
pub trait Chipset: Send + Sync {
    /// Raises or lowers an interrupt line.
    fn set_irq(&self, line: u32, raised: bool);

    /// Delivers a message-signalled interrupt.
    fn send_msi(&self, address: u64, data: u32);

    /// Attaches or detaches an ioeventfd, so that the guest's MMIO writes at `address` signal
    /// `doorbell` without an exit to the VMM. This is only an optimisation: if it fails, the writes
    /// reach the bus.
    fn set_ioeventfd(&self, address: u64, doorbell: &EventFd, attached: bool);

    /// Passes the guest's request for a power-off or a reset on to the VMM.
    fn request_power(&self, request: PowerRequest);

    /// Signals an edge on an interrupt line.
    fn pulse_irq(&self, line: u32) {
        self.set_irq(line, true);
        self.set_irq(line, false);
    }
}
