//! The errors with which the controller answers requests.

use crate::placement::Shortage;

/// The reason why a request has not been carried out. Each variant has its own HTTP status.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    #[error("{0}")]
    Invalid(String),
    #[error("send a valid token, as `Authorization: Bearer TOKEN`")]
    Unauthenticated,
    #[error("{0}")]
    Forbidden(String),
    #[error("{0}")]
    NotFound(String),
    #[error("{0}")]
    Conflict(String),
    /// This controller is not the leader, and has done nothing.
    #[error("this controller does not lead: {0}")]
    Standby(String),
    /// The store has failed during the commit.
    #[error("{0}; the change may or may not have been made")]
    Uncertain(crate::Error),
}

pub(super) type Result<T> = std::result::Result<T, RequestError>;

impl From<Shortage> for RequestError {
    fn from(shortage: Shortage) -> Self {
        Self::Conflict(shortage.to_string())
    }
}
