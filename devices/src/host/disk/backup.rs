//! Point-in-time copies of a disk that is in use, as with QEMU's backup job.
//!
//! From its first backup on, a disk keeps a dirty bitmap of the clusters that have changed, so that
//! the next backup copies only those. While a backup runs, a cluster that it still needs is saved
//! in memory before the guest overwrites it. So the guest does not wait for the backup's target,
//! unless too much has been saved.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, MutexGuard};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

use super::{Disk, ZEROS};
use crate::HostError;

/// The unit of tracking and copying. It is also the cluster size of the images that are created.
const CLUSTER_SIZE: u64 = ZEROS.len() as u64;
/// The most clusters that are saved in memory: 32 MiB.
const MAX_SAVED_CLUSTERS: usize = 512;
/// How long a write waits for room among those, before the backup is given up.
const MAX_WAIT: Duration = Duration::from_secs(10);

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
    /// The clusters that the backup needs, and that have not changed since it began.
    pending: RoaringBitmap,
    /// The clusters that it needs, and that have changed, with their earlier contents.
    saved: Vec<(u32, Vec<u8>)>,
    /// Signalled when `saved` has room again.
    has_room: Arc<Condvar>,
    /// The first error. It fails the backup, and never the guest's request.
    result: Result<(), HostError>,
}

impl Job {
    /// Moves a pending `cluster` of `source` to the saved ones.
    fn save(&mut self, source: &Disk, cluster: u32) {
        self.pending.remove(cluster);
        let mut contents = vec![0; source.cluster_size(cluster)];
        match source.read(source.cluster_bytes(cluster).start, &mut contents) {
            Ok(()) => self.saved.push((cluster, contents)),
            Err(cause) => self.fail(HostError::disk(&source.path)(cause)),
        }
    }

    fn fail(&mut self, error: HostError) {
        self.result = Err(error);
        self.pending.clear();
        self.saved.clear();
    }
}

fn job(tracker: &mut Option<Tracker>) -> Option<&mut Job> {
    tracker.as_mut()?.job.as_deref_mut()
}

/// A backup that [`Disk::start_backup`] has begun. Dropping it unfinished makes the next one include
/// its changes.
pub struct Backup {
    source: Arc<Disk>,
    /// What had changed before this backup, or `None` if that was not known.
    earlier_changes: Option<RoaringBitmap>,
    /// Whether the target has no backing file, so that zeros need not be written to it.
    is_full: bool,
    has_room: Arc<Condvar>,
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

    /// Records that `bytes` are about to change, and first saves what a backup needs of them.
    pub(super) fn before_change(&self, bytes: &Range<u64>) {
        let (mut tracker, clusters) = (self.tracker.lock(), clusters_of(bytes));
        let mut has_timed_out = false;
        while let Some(job) = job(&mut tracker)
            && let Some(cluster) = job.pending.range(clusters.clone()).next()
        {
            if job.saved.len() < MAX_SAVED_CLUSTERS {
                job.save(self, cluster);
            } else if has_timed_out {
                let cause = io::Error::other("its backup cannot be written fast enough");
                job.fail(HostError::disk(&self.path)(cause));
            } else {
                has_timed_out = job.has_room.clone().wait_for(&mut tracker, MAX_WAIT).timed_out();
            }
        }
        if let Some(tracker) = &mut *tracker {
            tracker.dirty.insert_range(clusters);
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

    /// Starts a backup of the disk's present contents. No request may be in flight, but any may follow.
    ///
    /// With `None`, the target must be all zeros. Otherwise it must differ from the disk's last backup
    /// only in the clusters given, and only those and the [changed](Self::changes) ones are copied.
    pub fn start_backup(self: &Arc<Self>, differing: Option<&Clusters>) -> Backup {
        let mut tracker = self.tracker.lock();
        let earlier_changes = tracker.take().map(|tracker| tracker.dirty);
        let all = clusters_of(&(0..self.size()));
        let mut pending = RoaringBitmap::new();
        match differing.zip(earlier_changes.as_ref()) {
            Some((Clusters(differing), changed)) => pending = differing | changed,
            None => _ = pending.insert_range(all.clone()),
        }
        pending.remove_range(all.end..);
        let has_room = Arc::new(Condvar::new());
        let job = Job { pending, saved: Vec::new(), has_room: has_room.clone(), result: Ok(()) };
        *tracker = Some(Tracker { dirty: RoaringBitmap::new(), job: Some(job.into()) });
        Backup {
            source: self.clone(),
            earlier_changes,
            is_full: differing.is_none(),
            has_room,
            is_finished: false,
        }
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
    /// Returns the next cluster to copy, with its contents. After the last, it ends the job.
    fn next_cluster(&self) -> Result<Option<(u32, Vec<u8>)>, HostError> {
        let source = &*self.source;
        let mut tracker = source.tracker.lock();
        loop {
            let job = job(&mut tracker).expect("only this value ends the job");
            if let Some(saved) = job.saved.pop() {
                self.has_room.notify_all();
                // The guest's writes wait for this lock.
                MutexGuard::unlock_fair(tracker);
                return Ok(Some(saved));
            }
            let Some(cluster) = job.pending.min() else {
                let ended = tracker.as_mut().and_then(|tracker| tracker.job.take());
                return ended.expect("it is there").result.map(|()| None);
            };
            match if self.is_full { source.next_used_cluster(cluster) } else { cluster } {
                used if used > cluster => _ = job.pending.remove_range(cluster..used),
                _ => job.save(source, cluster),
            }
        }
    }

    /// Copies the contents to `target`, which must be locked, and makes it durable. Returns the
    /// clusters that it has been given.
    pub fn finish(mut self, target: &Disk) -> Result<Clusters, HostError> {
        let mut copied = RoaringBitmap::new();
        while let Some((cluster, contents)) = self.next_cluster()? {
            let bytes = self.source.cluster_bytes(cluster);
            let result = match contents == ZEROS[..contents.len()] {
                true if self.is_full => continue,
                true => target.write_zeroes(bytes, true),
                false => target.write(bytes.start, &contents),
            };
            result.map_err(HostError::disk(&target.path))?;
            copied.insert(cluster);
        }
        target.sync()?;
        self.is_finished = true;
        Ok(Clusters(copied))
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
            self.has_room.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use disk_path::DiskFormat;

    use super::*;

    /// The last cluster is incomplete.
    const SIZE: usize = 20 * ZEROS.len() + 1024;

    fn create(path: &Path, format: DiskFormat, backing: Option<&str>) -> Disk {
        Disk::create(path, SIZE as u64, format, backing.map(|name| (name, DiskFormat::Qcow2)))
            .unwrap()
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
                let backup = disk.start_backup(last.as_ref().map(|_| Clusters::default()).as_ref());
                change(&disk, &mut rng);
                if round % 3 != 0 {
                    backup.finish(&target).unwrap();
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
        assert_eq!(disk.start_backup(None).finish(&layer("a", None)).unwrap().count(), 5);
        disk.write(2 * CLUSTER_SIZE - 512, &[2; 1024]).unwrap();
        let backup = disk.start_backup(Some(&Clusters::default()));
        assert_eq!(backup.finish(&layer("b", Some("a"))).unwrap().count(), 2);
        assert_eq!(disk.changes().unwrap().count(), 0);
    }

    #[test]
    fn a_write_that_exceeds_the_room_for_saved_clusters_waits_for_the_backup() {
        let (folder, size) = (tempfile::tempdir().unwrap(), 2 * MAX_SAVED_CLUSTERS * ZEROS.len());
        let [disk, target] = ["disk", "target"].map(|name| {
            Arc::new(
                Disk::create(&folder.path().join(name), size as u64, DiskFormat::Raw, None)
                    .unwrap(),
            )
        });
        disk.write(0, &vec![1; size]).unwrap();
        let backup = disk.start_backup(None);
        std::thread::scope(|scope| {
            scope.spawn(|| disk.write(0, &vec![2; size]).unwrap());
            while job(&mut disk.tracker.lock()).unwrap().saved.len() < MAX_SAVED_CLUSTERS {
                std::thread::yield_now();
            }
            backup.finish(&target).unwrap();
        });
        let mut copy = vec![0; size];
        target.read(0, &mut copy).unwrap();
        assert!(copy.iter().all(|byte| *byte == 1));
    }
}
