//! What the brick and migration protocols share.
//!
//! | Module | Job |
//! |---|---|
//! | `endpoint` | URLs |
//! | `listener`, `door` | Taking connections, and not too many |
//! | `stream`, `cipher` | One connection, and its TLS session |
//! | `tls`, `authority` | Using certificates, and making them |
//! | `frame` | Greetings and frames |

mod authority;
mod cipher;
mod door;
mod endpoint;
mod frame;
mod listener;
mod stream;
#[cfg(test)]
pub(crate) mod tests;
mod tls;

pub use authority::Authority;
pub use endpoint::{Endpoint, EndpointError};
pub use frame::{Protocol, WireError, decode, encode, receive, send};
pub use listener::{ListenError, Listener};
pub use socket2::Socket;
pub use stream::Stream;
pub use tls::{Tls, TlsError};
