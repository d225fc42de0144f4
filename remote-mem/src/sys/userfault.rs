//! Opens a region's userfaultfd, and decides whether eviction may use `UFFDIO_MOVE` on this kernel.

use std::fs;
use std::ops::{Deref, Range};

use uffd::Userfaultfd;

use crate::{Error, Result};

/// The way of evicting pages that this host's userfaultfd supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UserfaultSupport {
    /// Pages are evicted with `UFFDIO_MOVE`. This needs Linux 6.16.2, or a 6.12 release from
    /// 6.12.43 on.
    Move,
    /// Pages are write-protected, copied and then discarded, which is slower.
    WriteProtect,
}

/// Whether `UFFDIO_MOVE` may be used on the kernel of this `release`, as `uname -r` prints it.
///
/// Linux has had the call since 6.8, but it could crash the host on a huge page that the kernel is
/// migrating (CVE-2025-38686), or on a page in the swap cache. Both are fixed in 6.12.43, 6.16.2 and
/// 6.17-rc2. A release does not show what a distribution has backported, so that does not count.
fn is_move_safe(release: &str) -> bool {
    match parse_release(release) {
        ([6, 12, patch], _) => patch >= 43,
        ([6, 17, 0], suffix) => !suffix.contains("rc0") && !suffix.contains("rc1"),
        (version, _) => version >= [6, 16, 2],
    }
}

/// Whether the kernel of this `release` may drop the write protection of zero pages when it splits
/// a huge page, as it can at any time. That began in Linux 6.12, and is fixed in 6.12.54 and 6.18
/// (commit 9658d698a8a8).
fn can_lose_protection(release: &str) -> bool {
    let (version, _) = parse_release(release);
    ([6, 12, 0]..[6, 12, 54]).contains(&version) || ([6, 13, 0]..[6, 18, 0]).contains(&version)
}

/// Splits a kernel's `release` into its three numbers and the rest.
fn parse_release(release: &str) -> ([u32; 3], &str) {
    let end = release.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(release.len());
    let (version, suffix) = release.split_at(end);
    let mut numbers = version.split('.').map(|number| number.parse().unwrap_or(0));
    (std::array::from_fn(|_| numbers.next().unwrap_or(0)), suffix)
}

fn kernel_release() -> String {
    fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default()
}

impl UserfaultSupport {
    /// Opens a userfaultfd to find out what the kernel supports. Fails if this process cannot open
    /// one.
    pub fn detect() -> Result<Self> {
        Uffd::open().map(|uffd| uffd.support)
    }

    /// Like [`Self::detect`], for a caller that knows already whether the kernel has `UFFDIO_MOVE`.
    pub fn for_kernel(has_move: bool) -> Self {
        if has_move && is_move_safe(&kernel_release()) { Self::Move } else { Self::WriteProtect }
    }
}

/// A userfaultfd, and how pages are evicted with it.
#[derive(Debug)]
pub(crate) struct Uffd {
    descriptor: Userfaultfd,
    pub(crate) support: UserfaultSupport,
    /// Whether write protection must be checked, and not trusted: see [`can_lose_protection`].
    pub(crate) can_lose_protection: bool,
}

impl Uffd {
    pub(crate) fn open() -> Result<Self> {
        let descriptor = Userfaultfd::open().map_err(Error::NoUserfaultfd)?;
        Ok(Self {
            support: UserfaultSupport::for_kernel(descriptor.has_move()),
            can_lose_protection: can_lose_protection(&kernel_release()),
            descriptor,
        })
    }

    /// Behaves as on a kernel without `UFFDIO_MOVE`.
    #[cfg(test)]
    pub(crate) fn without_move(self) -> Self {
        Self { support: UserfaultSupport::WriteProtect, ..self }
    }

    /// Registers `range` for missing-page faults, and for write protection too if eviction needs
    /// that.
    pub(super) fn register(&self, range: Range<usize>) -> nix::Result<()> {
        self.descriptor.register(range, self.support != UserfaultSupport::Move)
    }
}

impl Deref for Uffd {
    type Target = Userfaultfd;

    fn deref(&self) -> &Userfaultfd {
        &self.descriptor
    }
}

#[cfg(test)]
mod tests {
    use images::{Lab, LabKernel};

    use super::*;

    #[test]
    fn pages_are_moved_only_on_kernels_where_that_cannot_crash_the_host() {
        let affected = "6.8.0-31-generic 6.11.11 6.12.0-55.el10 6.12-55 6.12.9+bpo-amd64 6.12.42 \
            6.13.43 6.14.0-37-generic 6.15.11 6.16-amd64 6.16.1 6.17.0-rc1 6.17.0-0.rc1.17.fc43 unknown";
        for release in affected.split(' ').chain([""]) {
            assert!(!is_move_safe(release), "{release}");
        }
        let fixed = "6.12.43 6.12.57+deb12-cloud-amd64 6.12.122+deb12-amd64 6.16.2\n 6.17.0-rc2 \
            6.17.0-5-generic 6.17.0-arch1-1 6.17-amd64 6.18.0-rc1 6.100 7.0.1";
        for release in fixed.split(' ') {
            assert!(is_move_safe(release), "{release}");
        }
    }

    #[test]
    fn write_protection_is_checked_only_on_kernels_that_can_lose_it() {
        for release in ["6.12.0-55.el10", "6.12.53", "6.13", "6.14.0-37-generic", "6.17.13"] {
            assert!(can_lose_protection(release), "{release}");
        }
        for release in ["6.1.0-40-amd64", "6.11.11", "6.12.54", "6.12.122+deb12", "6.18.0", "7.0"] {
            assert!(!can_lose_protection(release), "{release}");
        }
    }

    /// If the lab's kernel lacked `UFFDIO_MOVE`, no test would run a Linux guest on pages that are moved.
    #[test]
    fn the_lab_s_default_kernel_moves_pages() {
        if !Lab::is_inside() {
            return Lab::get(LabKernel::Current).unwrap().rerun_current_test(&[]).unwrap();
        }
        let support = UserfaultSupport::detect().unwrap();
        assert_eq!(
            support,
            UserfaultSupport::Move,
            "delete the cache of images for a later kernel"
        );
    }
}
