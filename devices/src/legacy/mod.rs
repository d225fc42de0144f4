//! The devices that a PC has at fixed addresses.

mod acpi_pm;
mod acpi_timer;
mod flash;
mod fw_cfg;
mod i8042;
mod reset_port;
mod rtc;
mod serial;

pub use acpi_pm::AcpiPm;
pub use acpi_timer::AcpiTimer;
pub use flash::{Flash, FlashWindow};
pub use fw_cfg::FwCfg;
pub use i8042::I8042;
pub use reset_port::{ResetControl, ResetPort};
pub use rtc::Rtc;
pub use serial::{Console, Serial};
