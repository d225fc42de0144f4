//! A single PCI bus. Its devices each have one function and one BAR of registers, and interrupt by MSI-X or INTx.
//!
//! Registers are named as in Linux's `include/uapi/linux/pci_regs.h`.

mod bridges;
mod bus;
mod config;
mod hotplug;
mod intx;
mod msix;

pub use bridges::HostBridge;
pub use bus::{PciBus, PciFunction, PciWindow};
pub(crate) use config::{ConfigSpace, Identity};
pub use hotplug::PciHotplug;
pub use intx::{IntxLines, IntxPin};
pub(crate) use msix::Msix;
