//! URLs, sockets, greetings and frames: what the brick and migration protocols share.

mod endpoint;
mod frame;
mod listener;

pub use endpoint::{Endpoint, EndpointError};
pub use frame::{Protocol, WireError, decode, encode, receive, send};
pub use listener::{ListenError, Listener};
pub use socket2::Socket;
