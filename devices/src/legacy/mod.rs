//! The devices that every PC has at fixed ports.

mod power;
mod rtc;
mod serial;

pub use power::{Power, ResetPort};
pub use rtc::Rtc;
pub use serial::{Console, Serial};
