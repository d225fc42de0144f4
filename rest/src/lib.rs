//! The HTTP and JSON code that the REST APIs of a VMM, a brick and a rack share. This crate knows
//! none of their routes.
//!
//! | Module | Job |
//! |---|---|
//! | [`http`] | Accepts and serves connections, with limits on their number and their headers |
//! | `json` | Parses JSON strictly, and names the field that is wrong |
//! | [`metrics`] | Collects metrics, and writes them for Prometheus |
//! | `fault` | The body of an error response |
//! | `client` | A blocking client for a VMM's Unix socket |

#![forbid(unsafe_code)]

mod client;
mod fault;
pub mod http;
mod json;
pub mod metrics;

pub use client::{Client, ClientError};
pub use fault::Fault;
pub use json::parse_json;
