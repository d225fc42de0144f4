//! The transport under the brick and migration protocols: stream sockets, optional mutual TLS, and
//! framing. It also has the certificate authority that issues a rack's certificates.
//!
//! | Module | Job |
//! |---|---|
//! | `endpoint` | Parses URLs and connects to them |
//! | `listener`, `connection_limit` | Accept connections, up to a limit |
//! | `stream`, `tls_session` | One connection, and its TLS session |
//! | `tls`, `certificate`, `verifier` | Load certificates, parse them, and verify a peer's |
//! | `authority`, `delegation` | Issue certificates for hosts, and for VMs |
//! | `revocation` | Closes the connections of revoked hosts |
//! | `permission`, `local_user` | Authorize a peer, by its certificate or its user id |
//! | `frame` | The greeting, and length-prefixed CBOR frames |

#![forbid(unsafe_code)]

mod authority;
mod certificate;
mod connection_limit;
mod delegation;
mod endpoint;
mod frame;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod listener;
mod local_user;
mod permission;
mod revocation;
mod stream;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod tls;
mod tls_session;
mod verifier;

pub use authority::Authority;
pub use certificate::{Certificate, HostRole};
pub use endpoint::{Endpoint, EndpointError};
pub use frame::{Protocol, WireError, decode, encode, receive, send};
pub use listener::{ListenError, Listener};
pub use permission::{Permission, check_server_user};
pub use socket2::Socket;
pub use stream::Stream;
pub use tls::{Tls, TlsError};
