//! Firecracker's microVM metadata service (MMDS): a JSON document that the host sets, and that the
//! guest reads over HTTP at a link-local address, as on EC2. The guest's NIC answers for that address
//! itself, so no packet of it reaches the host's network.
//!
//! | Module | Job |
//! |---|---|
//! | `store` | The document, and the session tokens of version 2 |
//! | `http` | Answers one request |
//! | `stack` | ARP, and TCP by `smoltcp` |

mod http;
mod stack;
mod store;
#[cfg(test)]
mod tests;

use std::net::Ipv4Addr;

use serde::{Deserialize, Serialize};

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use http::respond;
pub use stack::Mmds;
pub use store::MmdsStore;

/// How the guest reaches the metadata service.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MmdsSettings {
    /// The ids of the NICs that answer for it.
    pub interfaces: Vec<String>,
    /// Its address.
    pub address: Ipv4Addr,
    /// Whether each request needs a session token, as in version 2.
    pub needs_token: bool,
    /// Whether responses are in EC2's text format even if JSON is asked for.
    pub imds_compat: bool,
}
