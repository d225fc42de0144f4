//! Point-in-time copies of a disk that is in use, as with QEMU's backup job.
//!
//! From its first backup on, a disk keeps a dirty bitmap of the clusters that have changed, so that
//! the next backup copies only those. While a backup runs, a cluster that it still needs is copied
//! before the guest overwrites it.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::MutexGuard;
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{Disk, ZEROS};
use crate::HostError;

/// The unit of tracking and copying. It is also the cluster size of the images that are created.
const CLUSTER_SIZE: u64 = ZEROS.len() as u64;

/// A set of a disk's 64 KiB clusters.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Clusters(RoaringBitmap);

impl Clusters {
    /// Returns the number of clusters in the set.
    pub fn count(&self) -> u64 {
        self.0.len()
    }

    /// Adds the clusters of `other`.
    pub fn add(&mut self, other: &Self) {
        self.0 |= &other.0;
    }
}

/// Returns the clusters that `bytes` overlap.
fn clusters_of(bytes: &Range<u64>) -> Range<u32> {
    let number = |cluster: u64| u32::try_from(cluster).unwrap_or(u32::MAX);
    number(bytes.start / CLUSTER_SIZE)..number(bytes.end.div_ceil(CLUSTER_SIZE))
}

/// What a disk knows of its changes since the last backup began.
pub(super) struct Tracker {
    dirty: RoaringBitmap,
    job: Option<Box<Job>>,
}

/// A backup in progress.
struct Job {
    target: Disk,
    /// Whether the target has no backing file, so that zeros need not be written to it.
    is_full: bool,
    pending: RoaringBitmap,
    /// The clusters that the target has.
    copied: RoaringBitmap,
    /// The first error. It fails the backup, and never the guest's request.
    result: Result<(), HostError>,
    buffer: Vec<u8>,
}

impl Job {
    /// Copies a pending `cluster` of `source`.
    fn copy(&mut self, source: &Disk, cluster: u32) {
        self.pending.remove(cluster);
        let bytes = source.cluster_bytes(cluster);
        let buffer = &mut self.buffer[..source.cluster_size(cluster)];
        let read = source.read(bytes.start, buffer).map_err(HostError::disk(&source.path));
        let is_zero = *buffer == ZEROS[..buffer.len()];
        if read.is_ok() && is_zero && self.is_full {
            return;
        }
        self.copied.insert(cluster);
        let written = read.and_then(|()| {
            let target = &self.target;
            let result = if is_zero {
                target.write_zeroes(bytes, true)
            } else {
                target.write(bytes.start, buffer)
            };
            result.map_err(HostError::disk(&target.path))
        });
        if written.is_err() {
            self.result = written;
            self.pending.clear();
        }
    }
}

/// A backup that [`Disk::start_backup`] has begun. Dropping it unfinished makes the next one include
/// its changes.
pub struct Backup {
    source: Arc<Disk>,
    /// What had changed before this backup, or `None` if that was not known.
    earlier_changes: Option<RoaringBitmap>,
    is_finished: bool,
}

impl Disk {
    fn cluster_bytes(&self, cluster: u32) -> Range<u64> {
        let start = u64::from(cluster) * CLUSTER_SIZE;
        start..self.size().min(start + CLUSTER_SIZE)
    }

    fn cluster_size(&self, cluster: u32) -> usize {
        let bytes = self.cluster_bytes(cluster);
        usize::try_from(bytes.end - bytes.start).expect("a cluster is small")
    }

    /// Returns the first cluster from `cluster` on that may have anything but zeros.
    fn next_used_cluster(&self, cluster: u32) -> u32 {
        let offset = self.storage.next_data(u64::from(cluster) * CLUSTER_SIZE);
        let all = clusters_of(&(0..self.size())).end;
        if offset >= self.size() { all } else { clusters_of(&(offset..offset)).start }
    }

    /// Records that `bytes` are about to change, and first copies what a backup needs of them.
    pub(super) fn before_change(&self, bytes: &Range<u64>) {
        let Some(Tracker { dirty, job }) = &mut *self.tracker.lock() else { return };
        let clusters = clusters_of(bytes);
        dirty.insert_range(clusters.clone());
        if let Some(job) = job {
            while let Some(cluster) = job.pending.range(clusters.clone()).next() {
                job.copy(self, cluster);
            }
        }
    }

    /// Returns the clusters that have changed since the last backup began, or `None` if that is not
    /// known.
    pub fn changes(&self) -> Option<Clusters> {
        self.tracker.lock().as_ref().map(|tracker| Clusters(tracker.dirty.clone()))
    }

    /// Starts to track changes, for a disk that differs from its last backup only by `changes`.
    pub fn track_changes(&self, Clusters(dirty): Clusters) {
        *self.tracker.lock() = Some(Tracker { dirty, job: None });
    }

    /// Starts to copy the disk's present contents to `target`, which must be locked. No request may
    /// be in flight, but any may follow.
    ///
    /// With `None`, the target must be all zeros. Otherwise it must differ from the disk's last backup
    /// only in the clusters given, and only those and the [changed](Self::changes) ones are copied.
    pub fn start_backup(self: &Arc<Self>, target: Self, differing: Option<&Clusters>) -> Backup {
        let mut tracker = self.tracker.lock();
        let earlier_changes = tracker.take().map(|tracker| tracker.dirty);
        let all = clusters_of(&(0..self.size()));
        let mut pending = RoaringBitmap::new();
        match differing.zip(earlier_changes.as_ref()) {
            Some((Clusters(differing), changed)) => pending = differing | changed,
            None => _ = pending.insert_range(all.clone()),
        }
        pending.remove_range(all.end..);
        let job = Job {
            target,
            is_full: differing.is_none(),
            pending,
            copied: RoaringBitmap::new(),
            result: Ok(()),
            buffer: ZEROS.to_vec(),
        };
        *tracker = Some(Tracker { dirty: RoaringBitmap::new(), job: Some(job.into()) });
        Backup { source: self.clone(), earlier_changes, is_finished: false }
    }

    /// Makes this disk's contents those of `source`, which has the same size, by writing only the
    /// clusters that differ. Both must be locked.
    pub fn restore_from(&self, source: &Self) -> Result<(), HostError> {
        if self.size() != source.size() {
            let cause =
                format!("it has {} bytes, and the guest's disk {}", self.size(), source.size());
            return Err(HostError::disk(&self.path)(io::Error::other(cause)));
        }
        let (mut wanted, mut found) = (ZEROS.to_vec(), ZEROS.to_vec());
        let (mut cluster, end) = (0, clusters_of(&(0..self.size())).end);
        while cluster < end {
            cluster = self.next_used_cluster(cluster).min(source.next_used_cluster(cluster));
            if cluster == end {
                break;
            }
            let (bytes, size) = (self.cluster_bytes(cluster), self.cluster_size(cluster));
            let (wanted, found) = (&mut wanted[..size], &mut found[..size]);
            source.read(bytes.start, wanted).map_err(HostError::disk(&source.path))?;
            let restored = self.read(bytes.start, found).and_then(|()| match () {
                () if wanted == found => Ok(()),
                () if *wanted == ZEROS[..size] => self.write_zeroes(bytes, false),
                () => self.write(bytes.start, wanted),
            });
            restored.map_err(HostError::disk(&self.path))?;
            cluster += 1;
        }
        self.sync()
    }
}

impl Backup {
    /// Copies the rest, and makes the target durable. Returns the clusters that it has been given.
    pub fn finish(mut self) -> Result<Clusters, HostError> {
        let source = &*self.source;
        let job = loop {
            let mut guard = source.tracker.lock();
            let slot = &mut guard.as_mut().expect("the disk has a backup").job;
            let job = slot.as_mut().expect("only this value ends the job");
            let Some(cluster) = job.pending.min() else { break slot.take().expect("it is there") };
            let used = if job.is_full { source.next_used_cluster(cluster) } else { cluster };
            if used > cluster {
                job.pending.remove_range(cluster..used);
            } else {
                job.copy(source, cluster);
            }
            // The guest's writes wait for this lock.
            MutexGuard::unlock_fair(guard);
        };
        job.result.and_then(|()| job.target.sync())?;
        self.is_finished = true;
        Ok(Clusters(job.copied))
    }
}

impl Drop for Backup {
    fn drop(&mut self) {
        if !self.is_finished {
            let mut tracker = self.source.tracker.lock();
            let later = tracker.take().map(|tracker| tracker.dirty).unwrap_or_default();
            *tracker = self
                .earlier_changes
                .take()
                .map(|earlier| Tracker { dirty: earlier | later, job: None });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;
    use std::time::Duration;

    use disk_path::DiskFormat;

    use super::*;

    /// The last cluster is incomplete.
    const SIZE: usize = 20 * ZEROS.len() + 1024;

    fn create(path: &Path, format: DiskFormat, backing: Option<&str>) -> Disk {
        Disk::create(path, SIZE as u64, format, backing).unwrap()
    }

    fn contents(disk: &Disk) -> Vec<u8> {
        let mut bytes = vec![0; SIZE];
        disk.read(0, &mut bytes).unwrap();
        bytes
    }

    /// Writes, zeroes and discards a few random ranges.
    fn change(disk: &Disk, rng: &mut fastrand::Rng) {
        for _ in 0..rng.usize(..4) {
            let start = rng.usize(..SIZE / 512) * 512;
            let end = SIZE.min(start + rng.usize(1..300) * 512);
            let bytes = start as u64..end as u64;
            match rng.u8(..4) {
                0 => disk.write_zeroes(bytes, rng.bool()),
                1 => disk.discard(bytes),
                _ => disk.write(bytes.start, &vec![rng.u8(1..); end - start]),
            }
            .unwrap();
        }
    }

    #[test]
    fn each_backup_has_the_contents_at_its_start_whatever_is_written_or_abandoned_meanwhile() {
        for (seed, format) in [(1, DiskFormat::Raw), (2, DiskFormat::Qcow2)] {
            let (folder, mut rng) = (tempfile::tempdir().unwrap(), fastrand::Rng::with_seed(seed));
            let disk = Arc::new(create(&folder.path().join("disk"), format, None));
            let (mut last, mut saved) = (None::<String>, Vec::new());
            for round in 0..24 {
                change(&disk, &mut rng);
                let (name, expected) = (round.to_string(), contents(&disk));
                let target = create(&folder.path().join(&name), DiskFormat::Qcow2, last.as_deref());
                let backup =
                    disk.start_backup(target, last.as_ref().map(|_| Clusters::default()).as_ref());
                change(&disk, &mut rng);
                if round % 3 != 0 {
                    backup.finish().unwrap();
                    saved.push((last.insert(name).clone(), expected));
                }
            }
            for (name, expected) in saved {
                let path = folder.path().join(&name);
                let layer =
                    Disk::open(&path, Some(DiskFormat::Qcow2), true, Duration::ZERO).unwrap();
                layer.lock().unwrap();
                assert!(contents(&layer) == expected, "backup {name} of {format:?}");
                disk.restore_from(&layer).unwrap();
                assert!(contents(&disk) == expected, "{format:?} restored from {name}");
            }
        }
    }

    #[test]
    fn a_later_backup_copies_only_the_clusters_that_have_changed() {
        let folder = tempfile::tempdir().unwrap();
        let layer = |name, backing| create(&folder.path().join(name), DiskFormat::Qcow2, backing);
        let disk = Arc::new(create(&folder.path().join("disk"), DiskFormat::Raw, None));
        disk.write(CLUSTER_SIZE, &[1; 5 << 16]).unwrap();
        assert!(disk.changes().is_none());
        assert_eq!(disk.start_backup(layer("a", None), None).finish().unwrap().count(), 5);
        disk.write(2 * CLUSTER_SIZE - 512, &[2; 1024]).unwrap();
        let backup = disk.start_backup(layer("b", Some("a")), Some(&Clusters::default()));
        assert_eq!(backup.finish().unwrap().count(), 2);
        assert_eq!(disk.changes().unwrap().count(), 0);
    }
}
