//! The sandbox of a VMM: seccomp filters, Landlock and a chroot jail.
//!
//! A VMM calls [`restrict_files`] and [`restrict_syscalls`] before it starts a thread. Each thread
//! that handles a guest's input then adds the stricter filter of its [`Role`]. In a program that
//! has not called [`restrict_syscalls`], [`Role::assume`] does nothing.
//!
//! | Module | Job |
//! |---|---|
//! | `syscalls` | The allowlist of system calls for each role |
//! | `seccomp` | Compiles and installs an allowlist, and handles violations |
//! | `filesystem` | Restricts access to files with Landlock |
//! | `jail` | Changes to a private root and an unprivileged user |
//! | `preopened` | Keeps files open that the sandbox may put out of reach |
//! | `priority` | Leaves a process only the CPU time that is idle |
//! | `passed` | Keeps the descriptors that another process has opened for this one |

mod error;
mod filesystem;
mod jail;
mod passed;
mod preopened;
mod priority;
mod seccomp;
mod syscalls;
#[cfg(test)]
mod tests;

pub use error::Error;
pub use filesystem::{AllowedPaths, has_landlock, restrict_files};
pub use jail::jail;
pub use passed::{passed, receive_with_descriptors, register_passed, take_inherited, take_passed};
pub use preopened::open;
pub use priority::use_idle_time_only;
pub use seccomp::{ViolationAction, restrict_syscalls};
pub use syscalls::Role;
