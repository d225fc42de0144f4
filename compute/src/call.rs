//! [`Call`], which asks for a function to be run, and the [`Output`] or the [`Error`] that it gives.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Builtin, Result};

/// The largest WebAssembly module, in bytes.
pub const MAX_MODULE_SIZE: usize = 1 << 20;
/// The largest argument of a call, in bytes.
pub const MAX_ARGUMENT_SIZE: usize = 64 << 10;
/// The most bytes in an [`Output`].
pub const MAX_OUTPUT_SIZE: usize = 64 << 10;

/// What a call runs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Function {
    /// A function that every brick with `--compute` has.
    Builtin(Builtin),
    /// A WebAssembly module, in the binary or the text format.
    Module(#[serde(with = "serde_bytes")] Vec<u8>),
}

/// A request to run a function over a range of a shared segment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Call {
    /// The function to run.
    pub function: Function,
    /// The bytes of the segment that the function may read.
    pub range: Range<usize>,
    /// The function's own input.
    #[serde(with = "serde_bytes")]
    pub argument: Vec<u8>,
}

/// The result of a function.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Output {
    /// The number that the function has returned.
    pub value: u64,
    /// The bytes that a module has passed to `output`.
    #[serde(with = "serde_bytes")]
    pub bytes: Vec<u8>,
}

impl From<u64> for Output {
    fn from(value: u64) -> Self {
        Self { value, bytes: Vec::new() }
    }
}

/// Why a call has no output.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant")]
pub enum Error {
    #[error("{length} bytes at offset {offset} are not within the {size} bytes of the {what}")]
    OutOfRange { offset: usize, length: usize, size: usize, what: String },
    #[error("the {what} has more than {limit} bytes")]
    TooLarge { what: String, limit: usize },
    #[error("{0}")]
    Argument(String),
    #[error("the function writes, and the key is only for reading")]
    ReadOnly,
    #[error("the module is invalid: {0}")]
    Module(String),
    #[error("the function has trapped: {0}")]
    Trap(String),
    #[error("the function has used up its {0}")]
    Limit(String),
    #[error("{0}")]
    Other(String),
}

impl Error {
    /// Fails unless `length` bytes at `offset` are within the `size` bytes of `what`.
    pub fn check_range(offset: usize, length: usize, size: usize, what: &str) -> Result<()> {
        match offset.checked_add(length) {
            Some(end) if end <= size => Ok(()),
            _ => Err(Self::OutOfRange { offset, length, size, what: what.into() }),
        }
    }

    /// Fails if `what` has a `size` of more than `limit` bytes.
    pub fn check_size(size: usize, limit: usize, what: &str) -> Result<()> {
        if size > limit { Err(Self::TooLarge { what: what.into(), limit }) } else { Ok(()) }
    }
}

impl Call {
    /// Fails unless the call is within the limits, and within a segment of `size` bytes.
    pub fn validate(&self, size: usize) -> Result<()> {
        Error::check_range(self.range.start, self.range.len(), size, "segment")?;
        Error::check_size(self.argument.len(), MAX_ARGUMENT_SIZE, "argument")?;
        match &self.function {
            Function::Module(module) => Error::check_size(module.len(), MAX_MODULE_SIZE, "module"),
            Function::Builtin(builtin) => {
                builtin.check_argument(&self.argument)?;
                Error::check_range(self.target(), self.range.len(), size, "segment")
            }
        }
    }

    /// Returns where in the segment the function's writes start. Only `copy` writes outside of the
    /// range that it reads.
    pub fn target(&self) -> usize {
        match (&self.function, self.argument[..].try_into()) {
            (Function::Builtin(Builtin::Copy), Ok(target)) => usize::from_le_bytes(target),
            _ => self.range.start,
        }
    }

    /// Returns whether the function is known not to write, so that it can be run twice.
    pub fn is_pure(&self) -> bool {
        matches!(
            self.function,
            Function::Builtin(Builtin::Sum | Builtin::Search | Builtin::Checksum)
        )
    }
}
