//! Packs busybox, kernel modules and an init script.

use std::fs::{self, File};
use std::io::{BufWriter, Cursor, Write};
use std::path::{Path, PathBuf};

use cpio::NewcBuilder;

use crate::debian::{self, Kernel};
use crate::{Result, cache};

const EXECUTABLE: u32 = 0o100_755;

const PROLOGUE: &str = r#"#!/busybox sh
/busybox mkdir -p /bin /dev /proc /sys /tmp
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
for module in /*.ko; do insmod "$module" && rm "$module"; done
"#;

/// An initramfs that mounts the kernel's file systems, loads `modules` and goes on with `script`.
/// The `programs` are in its root.
pub(crate) fn build(
    name: &str,
    kernel: &Kernel,
    modules: &[&str],
    programs: &[(&str, &[u8])],
    script: &str,
) -> Result<PathBuf> {
    let busybox = debian::busybox()?;
    let write = |folder: &Path| {
        let mut files = vec![
            ("init".to_owned(), [PROLOGUE, script].concat().into_bytes()),
            ("busybox".to_owned(), fs::read(busybox)?),
        ];
        files.extend(programs.iter().map(|&(name, bytes)| (name.to_owned(), bytes.to_vec())));
        let numbered = kernel.modules(modules)?.into_iter().enumerate();
        files.extend(numbered.map(|(index, module)| (format!("{index:03}.ko"), module)));
        let entries = files
            .into_iter()
            .map(|(name, data)| (NewcBuilder::new(&name).mode(EXECUTABLE), Cursor::new(data)));
        let archive = BufWriter::new(File::create(folder.join("initrd"))?);
        Ok(cpio::write_cpio(entries, archive)?.flush()?)
    };
    Ok(cache::entry(name, (kernel.bzimage(), modules, programs, PROLOGUE, script), write)?
        .join("initrd"))
}
