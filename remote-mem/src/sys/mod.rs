//! userfaultfd, mappings and RDMA verbs, behind safe types.

#![allow(unsafe_code)]

pub(crate) mod huge_pages;
mod region;
mod staging;
mod uffd;
pub(crate) mod verbs;

pub use region::{FilePages, Region};
pub(crate) use staging::Staging;
pub(crate) use uffd::Uffd;
pub use uffd::UserfaultSupport;
