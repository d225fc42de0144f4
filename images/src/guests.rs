//! The Linux guests. All use Debian's kernels, unmodified.

use std::path::PathBuf;

use crate::debian::Kernel;
use crate::tool::{host_command, run};
use crate::{Result, cache, initramfs};

const VSOCK_ELF: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/vsock.elf"));
const HOG_ELF: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/hog.elf"));

static SHARED_ELF: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/brickvm-shared.elf"));
static QUEUE_ELF: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/queue.elf"));

/// The names and the contents of what a guest needs for shared segments: a static command, the library, and
/// examples.
pub static SHARED_TOOLS: [(&str, &[u8]); 7] = [
    ("brickvm-shared", SHARED_ELF),
    ("queue", QUEUE_ELF),
    ("brickvm-shared.h", include_bytes!("../../guest/brickvm-shared.h")),
    ("brickvm-shared.c", include_bytes!("../../guest/brickvm-shared.c")),
    ("queue.c", include_bytes!("../../guest/queue.c")),
    ("sum.wat", include_bytes!("../../guest/functions/sum.wat")),
    ("search.wat", include_bytes!("../../guest/functions/search.wat")),
];

const BOOT_DISK_SCRIPT: &str = include_str!("boot-disk.sh");

/// The kernel modules that the small guest loads.
const SMALL_GUEST_MODULES: &[&str] = &[
    "virtio_pci",
    "virtio_blk",
    "virtio_net",
    "virtio-rng",
    "virtio_balloon",
    "virtio_mem",
    "virtio_mmio",
    "vmw_vsock_virtio_transport",
    "virtiofs",
    "uio_pci_generic",
    "button",
    "evdev",
    "efivarfs",
    "vfat",
    "nls_cp437",
    "nls_ascii",
];

/// A guest that needs no disk: Debian's cloud kernel, and an initramfs with a busybox shell.
#[derive(Debug)]
#[non_exhaustive]
pub struct SmallGuest {
    /// The kernel as it is packaged.
    pub bzimage: PathBuf,
    /// The uncompressed kernel, which has a PVH entry point and boots faster.
    pub vmlinux: PathBuf,
    /// The initramfs, with busybox, the virtio drivers, `/hog`, `/vsock`, `/brickvm-shared` and `/queue`.
    pub initrd: PathBuf,
}

impl SmallGuest {
    /// The prompt of the guest's shell.
    pub const PROMPT: &str = "guest# ";

    /// Returns the cached guest, and first builds it if necessary.
    pub fn get() -> Result<Self> {
        // Debian 12's default cloud kernel, Linux 6.1, lacks the driver for the VM generation ID.
        Self::with_kernel("linux-image-6.12-cloud-amd64")
    }

    /// Like [`Self::get`], but with the kernel for real hardware, which also reads MP tables.
    pub fn with_generic_kernel() -> Result<Self> {
        Self::with_kernel("linux-image-6.12-amd64")
    }

    fn with_kernel(package: &str) -> Result<Self> {
        let kernel = Kernel::fetch(package)?;
        let bzimage = kernel.bzimage();
        let elf = cache::get_or_build("vmlinux", &bzimage, |folder| {
            kernel.extract_elf(&folder.join("vmlinux"))
        })?;
        let init = include_str!("small-init.sh");
        let initrd = initramfs::build(
            "small-guest",
            &kernel,
            SMALL_GUEST_MODULES,
            &[
                ("hog", HOG_ELF),
                ("vsock", VSOCK_ELF),
                ("brickvm-shared", SHARED_ELF),
                ("queue", QUEUE_ELF),
            ],
            init,
        )?;
        Ok(Self { bzimage, vmlinux: elf.join("vmlinux"), initrd })
    }

    /// Returns a raw disk from which UEFI or a BIOS boots this guest. It is the cached original.
    pub fn boot_disk(&self) -> Result<PathBuf> {
        let script = format!(
            "mkdir -p root/boot/grub; cp \"$1\" root/vmlinuz; cp \"$2\" root/initrd.img
            printf '%s\\n' 'linux /vmlinuz console=ttyS0 quiet' 'initrd /initrd.img' boot >root/boot/grub/grub.cfg
            mke2fs -q -t ext4 -L root -d root root.img 48M; rm -r root
            {BOOT_DISK_SCRIPT}"
        );
        let folder = cache::get_or_build("small-disk", (&script, &self.initrd), |folder| {
            let mut sh = host_command("sh");
            run(sh
                .args(["-ec", &script, "sh"])
                .args([&self.bzimage, &self.initrd])
                .current_dir(folder))
            .map(drop)
        })?;
        Ok(folder.join("disk.img"))
    }
}

/// Debian 12 with systemd and Redis. Root is logged in on the console.
#[derive(Debug)]
#[non_exhaustive]
pub struct DebianGuest {
    /// The kernel from the disk's `/boot`.
    pub bzimage: PathBuf,
    /// The initrd that Debian built for that kernel.
    pub initrd: PathBuf,
    /// The root disk, a raw ext4 image. This is the cached original, so boot a copy of it.
    pub disk: PathBuf,
}

impl DebianGuest {
    /// The prompt of the guest's shell.
    pub const PROMPT: &str = "root@brickvm:~# ";

    /// Returns the cached guest, and first builds it if necessary, which takes minutes.
    pub fn get() -> Result<Self> {
        let script = include_str!("debian-disk.sh");
        let folder = cache::get_or_build("debian-guest", script, |folder| {
            run(host_command("sh").args(["-c", script]).current_dir(folder)).map(drop)
        })?;
        Ok(Self {
            bzimage: folder.join("vmlinuz"),
            initrd: folder.join("initrd.img"),
            disk: folder.join("root.img"),
        })
    }
}

/// Returns the raw disk of a cloud image: Debian 12 with cloud-init, which UEFI or a BIOS boots. It is
/// the cached original, and is first built if necessary, which takes minutes.
pub fn cloud_image() -> Result<PathBuf> {
    let script = [include_str!("cloud-root.sh"), BOOT_DISK_SCRIPT].concat();
    let folder = cache::get_or_build("cloud-image", &script, |folder| {
        run(host_command("sh").args(["-c", &script]).current_dir(folder)).map(drop)
    })?;
    Ok(folder.join("disk.img"))
}
