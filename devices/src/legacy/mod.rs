//! The devices that every PC has at fixed ports.

mod keyboard;
mod power;
mod rtc;
mod serial;

pub use keyboard::Keyboard;
pub use power::{Power, ResetPort};
pub use rtc::Rtc;
pub use serial::{Console, Serial};
