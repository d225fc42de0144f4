//! The interface between a function and whatever runs it.

use crate::{Call, Output, Result};

/// The range of a segment that a call covers. Offsets count from the start of that range, and an
/// access beyond its end fails.
pub trait Data: Send {
    /// Fills `bytes` from `offset` on.
    fn read(&mut self, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Writes `bytes` at `offset` from the call's [target](Call::target), on all replicas.
    fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()>;
}

/// Something that runs functions: the brick's own code, a WebAssembly runtime, or an accelerator.
///
/// An accelerator would implement this trait, and come before the others in the list of engines in
/// `brickvm-compute`. None has been tested.
pub trait Engine {
    /// Returns whether the engine can run `call`.
    fn accepts(&self, call: &Call) -> bool;

    /// Runs a `call` that the engine accepts, and that has been [validated](Call::validate).
    fn run(&self, call: &Call, data: Box<dyn Data>) -> Result<Output>;
}
