//! The messages between a brick and its worker, the process that runs one call.
//!
//! The worker's standard input is the segment's file, which it can only read. Its standard output is
//! a socket, on which it gets one [`Job`], and sends [`Report`]s as CBOR frames. The brick confirms
//! each write with a frame of `()`. It trusts nothing that the worker sends.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Call, Error, MAX_ARGUMENT_SIZE, MAX_MODULE_SIZE, Output};

/// The name of the worker's program, which is installed beside `brickvm`.
pub const PROGRAM: &str = "brickvm-compute";
/// The most bytes in one [`Report::Write`].
pub const MAX_WRITE_SIZE: usize = 1 << 20;
/// The largest frame in either direction, in bytes. A frame with a [`Call`] is the largest.
pub const MAX_FRAME_SIZE: usize = MAX_MODULE_SIZE + 2 * MAX_ARGUMENT_SIZE;

/// What one call may use.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    /// The CPU time, which includes compiling a module.
    pub time: Duration,
    /// The bytes of a module's linear memory.
    pub memory: usize,
}

/// What a brick tells its worker.
#[derive(Serialize, Deserialize)]
#[allow(missing_docs, reason = "the types say it")]
pub struct Job {
    pub call: Call,
    pub limits: Limits,
}

/// What a worker tells its brick.
#[derive(Serialize, Deserialize)]
pub enum Report {
    /// The function writes these bytes, at this offset from the call's [target](Call::target).
    Write(usize, #[serde(with = "serde_bytes")] Vec<u8>),
    /// The function has ended.
    Done(Result<Output, Error>),
}
