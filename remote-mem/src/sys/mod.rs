//! userfaultfd and mappings, behind safe types.

#![allow(unsafe_code)]

mod region;
mod staging;
mod uffd;

pub use region::Region;
pub(crate) use staging::Staging;
pub(crate) use uffd::Uffd;
pub use uffd::UserfaultSupport;
