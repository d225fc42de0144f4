//! The REST socket, which only translates into the commands of a [`vmm::Vmm`], and its client.
//!
//! | Module | Job |
//! |---|---|
//! | `server` | Listens, and puts the routes and their specification together |
//! | `exchange` | Reads bodies, runs commands, and reports errors as Firecracker does |
//! | `routes` | One module for each group of routes, with its bodies |
//! | `metrics` | `GET /metrics`, of a VMM and of a brick |
//! | `client` | Calls the routes |

#![forbid(unsafe_code)]

mod client;
mod exchange;
mod metrics;
mod routes;
mod server;

pub use client::{Client, ClientError};
pub use server::{Server, ServerError};
