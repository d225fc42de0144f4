//! Guest images for the demo, the benchmarks and the tests, and the lab, which runs brickvm on hosts
//! that lack hardware virtualisation.
//!
//! | Module | Job |
//! |---|---|
//! | `probe` | Embeds the probe guest, whose source is in `probe/`, and sends it commands |
//! | `pattern`, `lru` | The probe's access patterns, and how often an exact LRU cache misses on them |
//! | `app`, `key_value_index` | The probe's benchmark programs, and the pages that its key-value store touches |
//! | `console` | Writes to a guest's serial console, and waits for its output |
//! | `guests` | The small busybox guest, the full Debian one, and a cloud image |
//! | `lab` | An emulated machine with AMD-V, for hosts without hardware virtualisation |
//! | `cache` | Builds each image once, and keeps it on disk |
//! | `debian` | Downloads and unpacks Debian's packages |
//! | `initramfs` | Builds an initramfs from busybox, kernel modules and an init script |
//! | `tool` | Runs the host's programs |

#![forbid(unsafe_code)]

mod app;
mod cache;
mod console;
mod debian;
mod guests;
mod initramfs;
#[path = "../probe/apps/key_value_index.rs"]
mod key_value_index;
mod lab;
mod lru;
#[path = "../probe/pattern.rs"]
mod pattern;
mod probe;
mod tool;

pub use app::{App, key_value_lru_misses};
pub use console::{Console, ConsoleError};
pub use guests::{DebianGuest, SHARED_TOOLS, SmallGuest, cloud_image};
pub use lab::{Lab, LabInput, LabKernel};
pub use pattern::{AccessSequence, Pattern};
pub use probe::{MemRequest, MemResponse, Probe, SharedCode, Sweep, Totals};

/// A failure to build an image, or to run the lab.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message describes it")]
pub enum Error {
    #[error("cannot run {program}: {cause}; scripts/setup installs the tools that images need")]
    MissingTool { program: String, cause: std::io::Error },
    #[error("{program} failed:\n{output}")]
    Tool { program: String, output: String },
    #[error("{0}; the images are made from the packages of Debian 12")]
    Package(String),
    #[error("the lab stopped before its command ended; its kernel's last words:\n{0}")]
    LabCrashed(String),
    #[error("the test failed in the lab")]
    FailedInLab,
    #[error("cannot write to the image cache: {0}; BRICKVM_CACHE names another folder")]
    Io(#[from] std::io::Error),
}

type Result<T> = std::result::Result<T, Error>;
