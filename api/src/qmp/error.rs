//! The error of a failed QMP command, and the result that commands return.

use serde::Serialize;

/// The `error` member of the reply to a failed command.
#[derive(Debug, Serialize)]
pub(super) struct QmpError {
    /// One of QEMU's `ErrorClass` names.
    class: &'static str,
    desc: String,
}

impl QmpError {
    pub(super) fn new(class: &'static str, cause: impl ToString) -> Self {
        Self { class, desc: cause.to_string() }
    }

    /// Creates a `GenericError`, the class that QEMU uses for most failures.
    pub(super) fn generic(cause: impl ToString) -> Self {
        Self::new("GenericError", cause)
    }
}

impl From<vmm::Error> for QmpError {
    fn from(error: vmm::Error) -> Self {
        Self::generic(error)
    }
}

impl From<crate::qemu::ArgumentError> for QmpError {
    fn from(error: crate::qemu::ArgumentError) -> Self {
        Self::generic(error)
    }
}

/// A command's result, which becomes the reply's `return` or `error` member.
pub(super) type QmpResult = Result<serde_json::Value, QmpError>;
