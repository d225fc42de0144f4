//! A VMM's front ends: Firecracker's REST API, QEMU's command line, and QMP. Each one only
//! translates into the configuration and the commands of a [`vmm::Vmm`].
//!
//! | Module | Job |
//! |---|---|
//! | `server` | Binds the REST socket, and builds the router and its OpenAPI document |
//! | `routes` | The handlers and their bodies, in one module for each group of routes |
//! | `handler` | The extractors, results and checks that all handlers share |
//! | `metrics` | Prometheus metrics, for a VMM and for a brick |
//! | `logging`, `metrics_file` | Firecracker's logger and its JSON metrics |
//! | `nonblocking` | Output to files, pipes and standard error that never blocks |
//! | [`qemu`], `qmp` | QEMU's command line, and the QEMU Machine Protocol |

#![forbid(unsafe_code)]

#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzzing;
mod handler;
mod logging;
mod metrics;
mod metrics_file;
mod nonblocking;
mod port_forward;
pub mod qemu;
mod qmp;
mod routes;
mod server;

pub use logging::Logger;
pub use metrics_file::{record_startup_us, write_metrics_to};
pub use port_forward::{PortForward, user_network_name};
pub use qmp::QmpServer;
pub use routes::{change_metadata, configure_from_file};
pub use server::{Server, ServerError};
