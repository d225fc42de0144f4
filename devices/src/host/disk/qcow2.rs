//! A qcow2 image and its backing files, read and written through the `imago` crate. The header's
//! layout is that of QEMU's `docs/interop/qcow2.rst`.
//!
//! The image's tables are cached only while it is locked. Until then another process may be
//! changing them, as the source of a migration does.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use disk_path::DiskFormat;
use imago::qcow2::{Qcow2, Qcow2CreateBuilder};
use imago::raw::Raw;
use imago::{FormatAccess, FormatCreateBuilder, Mapping};
use parking_lot::RwLock;

use super::fail_stop::{FailStopFile, WriteFailure};
use super::image_file::ImageFile;
use super::storage::{Storage, is_transient, lost_writes};

pub(super) const MAGIC: [u8; 4] = *b"QFI\xfb";
const MAX_BACKING_FILES: usize = 32;

// Where the header's fields are. They are big-endian, so a field's lowest byte is its last.
const VERSION_LOW_BYTE: usize = 7;
const CRYPT_METHOD: Range<usize> = 32..36;
const INCOMPATIBLE_FEATURES_LOW_BYTE: usize = 79;

/// Why an image is refused, for each bit of `incompatible_features` from the lowest on.
const INCOMPATIBLE_FEATURE_ERRORS: [&str; 5] = [
    "was not closed cleanly; run `qemu-img check -r all` on it",
    "is marked as corrupt; run `qemu-img check -r all` on it",
    "has an external data file, which is not supported; use `qemu-img convert`",
    "is compressed with zstd, which is not supported; use `qemu-img convert`",
    "has extended L2 entries, which are not supported; use `qemu-img convert`",
];

type Image = FormatAccess<FailStopFile>;

/// A qcow2 image with its chain of backing files.
pub(super) struct Qcow2Chain {
    /// The files, from the image itself down to its last backing file.
    files: Vec<(ImageFile, DiskFormat)>,
    size: u64,
    read_only: bool,
    /// `imago`'s view of the chain, with its cached tables. `None` unless the files are locked.
    image: RwLock<Option<Image>>,
    /// While this is set, the tables in `image` may have entries that the file lacks.
    failure: Arc<WriteFailure>,
}

/// Returns whether `file` starts like a qcow2 image.
pub(super) fn has_magic(file: &ImageFile) -> bool {
    let mut found = [0; 4];
    file.read(0, &mut found).is_ok() && found == MAGIC
}

/// Makes the empty `file` an image of `size` bytes, with a `backing` file or none.
pub(super) fn create(
    file: &std::fs::File,
    size: u64,
    backing: Option<(&str, DiskFormat)>,
) -> io::Result<()> {
    let builder = Qcow2CreateBuilder::<FailStopFile>::new(FailStopFile::new(file, Arc::default())?);
    match backing {
        Some((name, format)) => {
            let format = if format == DiskFormat::Qcow2 { "qcow2" } else { "raw" };
            builder.size(size).backing(name.into(), format.into()).create()
        }
        None => builder.size(size).create(),
    }
}

/// Refuses features that `imago` lacks, and encryption, which it would ignore and so destroy. The
/// error completes a sentence whose subject is the file.
fn check_header(file: &ImageFile) -> Result<(), &'static str> {
    let mut header = [0; INCOMPATIBLE_FEATURES_LOW_BYTE + 1];
    if !has_magic(file) || file.read(0, &mut header).is_err() {
        return Err("is not a qcow2 image");
    }
    if header[CRYPT_METHOD] != [0; 4] {
        return Err("is encrypted, which is not supported; serve it with qemu-nbd");
    }
    let features =
        if header[VERSION_LOW_BYTE] > 2 { header[INCOMPATIBLE_FEATURES_LOW_BYTE] } else { 0 };
    match INCOMPATIBLE_FEATURE_ERRORS.get(features.trailing_zeros() as usize) {
        Some(cause) => Err(cause),
        None => Ok(()),
    }
}

/// Reads the header and the tables of one qcow2 file, without opening its backing file.
fn open_layer(
    file: &ImageFile,
    writable: bool,
    failure: Arc<WriteFailure>,
) -> io::Result<Qcow2<FailStopFile>> {
    Qcow2::open_image(FailStopFile::new(&file.file, failure)?, writable)
}

impl Qcow2Chain {
    /// Opens and checks the image at `path` and its backing files. If the format `is_probed` rather
    /// than given, an image with a backing file is refused.
    pub(super) fn open(path: &Path, read_only: bool, is_probed: bool) -> io::Result<Self> {
        let mut files = Vec::new();
        let mut next = Some((path.to_owned(), DiskFormat::Qcow2));
        let mut size = None;
        while let Some((path, format)) = next.take() {
            let name =
                if files.is_empty() { "it".into() } else { format!("its backing file {path:?}") };
            let refuse =
                |cause: &dyn std::fmt::Display| io::Error::other(format!("{name} {cause}"));
            if files.len() > MAX_BACKING_FILES {
                return Err(io::Error::other(format!(
                    "it has more than {MAX_BACKING_FILES} backing files"
                )));
            }
            let file = ImageFile::open(&path, read_only || !files.is_empty());
            let file = file.map_err(|cause| refuse(&format!("cannot be opened: {cause}")))?;
            if format == DiskFormat::Qcow2 {
                check_header(&file).map_err(|cause| refuse(&cause))?;
                let image = open_layer(&file, false, Arc::default())
                    .map_err(|cause| refuse(&format!("cannot be read: {cause}")))?;
                if let Some(backing) = image.implicit_backing_file() {
                    if is_probed {
                        return Err(refuse(&format!(
                            "looks like a qcow2 image with the backing file {backing:?}; if you trust \
                             it, name its format (--disk PATH,format=qcow2) or give it the extension .qcow2"
                        )));
                    }
                    let format = match image.implicit_backing_format().map(String::as_str) {
                        Some("raw") => DiskFormat::Raw,
                        Some("qcow2") => DiskFormat::Qcow2,
                        _ => {
                            return Err(refuse(
                                &"does not name its backing file's format as raw or qcow2; use `qemu-img rebase -u -F`",
                            ));
                        }
                    };
                    next = Some((path.parent().unwrap_or(&path).join(backing), format));
                }
                size = size.or(Some(Self::stack(image, None)?.size()));
            }
            files.push((file, format));
        }
        Ok(Self {
            files,
            size: size.expect("the first is qcow2"),
            read_only,
            image: None.into(),
            failure: Arc::default(),
        })
    }

    /// Puts `image` on top of `backing`, ready for I/O.
    fn stack(mut image: Qcow2<FailStopFile>, backing: Option<Image>) -> io::Result<Image> {
        // With both set, `imago` opens no file by itself.
        image.set_backing(backing);
        image.set_data_file(None);
        Ok(FormatAccess::new(image))
    }

    /// Reads the tables of all files anew, and stacks them. Fails if the disk's size has changed.
    fn load(&self) -> io::Result<Image> {
        let mut below = None;
        for (depth, (file, format)) in self.files.iter().enumerate().rev() {
            below = Some(match format {
                DiskFormat::Raw => FormatAccess::new(Raw::open_image(
                    FailStopFile::new(&file.file, Arc::default())?,
                    false,
                )?),
                DiskFormat::Qcow2 => {
                    check_header(file)
                        .map_err(|cause| io::Error::other(format!("a file of it {cause}")))?;
                    Self::stack(
                        open_layer(file, depth == 0 && !self.read_only, self.failure.clone())?,
                        below,
                    )?
                }
            });
        }
        let image = below.expect("there is a file");
        if image.size() != self.size {
            return Err(io::Error::other("its size has changed"));
        }
        Ok(image)
    }

    /// If a write has failed, writes out the tables that hold the earlier writes, and reads all tables
    /// anew. A table whose entry could not be written is left as a leaked cluster.
    fn recover(&self) -> io::Result<()> {
        if self.failure.check().is_ok() {
            return Ok(());
        }
        let mut image = self.image.write();
        if let Some(image) = image.as_mut().filter(|_| self.failure.check().is_err()) {
            self.failure.clear();
            let flushed = image.flush().and_then(|()| self.failure.check());
            let fresh = flushed.and_then(|()| self.load());
            *image = fresh.inspect_err(|error| self.failure.record(error))?;
        }
        Ok(())
    }

    /// Runs `access`, which writes, concurrently with other requests. Fails if any write has failed
    /// meanwhile, because `access` may have relied on that write.
    fn with_shared(&self, access: impl FnOnce(&Image) -> io::Result<()>) -> io::Result<()> {
        self.recover()?;
        let image = self.image.read();
        access(image.as_ref().ok_or(io::ErrorKind::NotConnected)?)?;
        self.failure.check()
    }

    /// Like [`Self::with_shared`], but excludes all other requests, so that clusters can be freed.
    fn with_exclusive(&self, access: impl FnOnce(&mut Image) -> io::Result<()>) -> io::Result<()> {
        self.recover()?;
        let mut image = self.image.write();
        // Zeroing can change a table without a write, so the file would not refuse it.
        self.failure.check()?;
        access(image.as_mut().ok_or(io::ErrorKind::NotConnected)?)?;
        self.failure.check()
    }

    fn unlock_files(&self) {
        for (file, _) in &self.files {
            file.unlock();
        }
    }
}

impl Storage for Qcow2Chain {
    fn size(&self) -> u64 {
        self.size
    }

    fn backing_depth(&self) -> usize {
        self.files.len() - 1
    }

    fn defers_write_errors(&self) -> bool {
        self.files[0].0.defers_write_errors()
    }

    fn file(&self) -> Option<&ImageFile> {
        Some(&self.files[0].0)
    }

    fn next_data(&self, mut offset: u64) -> u64 {
        let image = self.image.read();
        while let Some(image) = image.as_ref().filter(|_| offset < self.size)
            && let Ok((Mapping::Zero { .. }, length @ 1..)) =
                image.get_mapping(offset, self.size - offset)
        {
            offset += length;
        }
        offset
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let read = |buffer: &mut [u8]| {
            self.image.read().as_ref().ok_or(io::ErrorKind::NotConnected)?.read(buffer, offset)
        };
        // A failed write hinders only a read that must write a table back to make room in the cache.
        match read(buffer) {
            Err(error) if self.failure.check().is_err() => {
                self.recover()?;
                // The error may be NFS's only report of a lost write, so a caller that retries gets it.
                if is_transient(&error) { Err(error) } else { read(buffer) }
            }
            result => result,
        }
    }

    fn write(&self, offset: u64, buffer: &[u8]) -> io::Result<()> {
        self.with_shared(|image| image.write(buffer, offset))
    }

    fn write_zeroes(&self, bytes: Range<u64>, unmap: bool) -> io::Result<()> {
        let size = bytes.end - bytes.start;
        if unmap {
            self.with_exclusive(|image| image.discard_to_zero(bytes.start, size))
        } else {
            // `imago` may find that the rest of a cluster is zeros, and mark the whole cluster zero.
            self.with_exclusive(|image| image.write_zeroes(bytes.start, size))
        }
    }

    fn discard(&self, bytes: Range<u64>) -> io::Result<()> {
        self.with_exclusive(|image| image.discard_to_any(bytes.start, bytes.end - bytes.start))
    }

    fn flush(&self) -> io::Result<()> {
        self.with_shared(|image| image.flush().and_then(|()| image.sync().map_err(lost_writes)))
    }

    fn lock(&self) -> io::Result<()> {
        let mut image = self.image.write();
        if image.is_none() {
            let locked = self.files.iter().try_for_each(|(file, _)| file.lock());
            let opened = locked.and_then(|()| self.load());
            *image = Some(opened.inspect_err(|_| self.unlock_files())?);
        }
        Ok(())
    }

    fn unlock(&self) {
        let mut image = self.image.write();
        // Dropping the image flushes it, which an earlier failure must not prevent.
        self.failure.clear();
        *image = None;
        self.failure.clear();
        self.unlock_files();
    }

    fn bypass_cache(&mut self) -> io::Result<()> {
        self.files.iter_mut().try_for_each(|(file, _)| file.bypass_cache())
    }

    fn close(&self) {
        self.unlock();
    }

    fn invalidate_cache(&self) {
        // Only the top file is ever written.
        self.files[0].0.invalidate_cache();
    }
}

impl Drop for Qcow2Chain {
    fn drop(&mut self) {
        self.unlock();
    }
}
