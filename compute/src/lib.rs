//! Functions that run beside the data of a shared segment, so that only their results travel.
//!
//! A brick runs each [`Call`] in a process of its own, `brickvm-compute`. That process gives the
//! call to an [`Engine`], with the [`Data`] of the call's range.
//!
//! | Module | Job |
//! |---|---|
//! | `call` | What a client asks for, and what it gets back |
//! | `engine` | The traits for running a function, and for its data |
//! | `builtin` | Sum, search, checksum, fill and copy |
//! | `worker` | The messages between a brick and that process |
//!
//! The WebAssembly engine is in the crate of that process, so that no VMM links its runtime.

#![forbid(unsafe_code)]

mod builtin;
mod call;
mod engine;
pub mod worker;

pub use builtin::{Builtin, BuiltinEngine};
pub use call::{
    Call, Error, Function, MAX_ARGUMENT_SIZE, MAX_MODULE_SIZE, MAX_OUTPUT_SIZE, Output,
};
pub use engine::{Data, Engine};

type Result<T> = std::result::Result<T, Error>;
