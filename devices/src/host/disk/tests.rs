//! Tests of the disk drivers, most of them against `qemu-img`, `qemu-io` and `qemu-nbd`.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::UnixListener;
use std::process::{Child, Command, Stdio};

use tempfile::TempDir;

use super::fake::Call;
use super::*;

const SIZE: usize = 4 << 20;
const TIMEOUT: Duration = Duration::from_secs(60);

/// A temporary folder of images, in which shell scripts run.
struct Folder(TempDir);

/// A `qemu-nbd`, which is killed when this is dropped.
struct QemuNbd(Child);

impl Drop for QemuNbd {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn succeeds(&self, script: &str) -> bool {
        let mut shell = Command::new("sh");
        shell
            .args(["-ec", script])
            .current_dir(&self.0)
            .stdout(Stdio::null())
            .status()
            .unwrap()
            .success()
    }

    fn run(&self, script: &str) {
        assert!(self.succeeds(script), "{script}");
    }

    /// Opens and locks the image called `name`.
    fn open(&self, name: &str, read_only: bool) -> Result<Disk, HostError> {
        let path = self.path(name);
        let disk = Disk::open(&path, DiskFormat::from_extension(&path), read_only, TIMEOUT)?;
        disk.lock().map(|()| disk)
    }

    /// Starts `qemu-nbd` on the image called `name`. Returns the server and the URL of its export.
    fn serve(&self, name: &str) -> (QemuNbd, PathBuf) {
        let _ = fs::remove_file(self.path("socket"));
        let mut command = Command::new("qemu-nbd");
        command.args([
            "--persistent",
            "--shared=0",
            "--discard=unmap",
            "-f",
            "qcow2",
            "-x",
            "a disk",
            "-k",
        ]);
        let server =
            QemuNbd(command.arg(self.path("socket")).arg(self.path(name)).spawn().unwrap());
        crate::testing::eventually(|| {
            std::os::unix::net::UnixStream::connect(self.path("socket")).is_ok()
        });
        (server, format!("nbd+unix:///a%20disk?socket={}", self.path("socket").display()).into())
    }

    /// Creates `top.qcow2` on a compressed `middle.qcow2` on a raw `base`, and returns the contents
    /// of the whole chain.
    fn create_chain(&self) -> Vec<u8> {
        let mut contents = vec![0; SIZE];
        fastrand::Rng::with_seed(1).fill(&mut contents);
        fs::write(self.path("base"), &contents).unwrap();
        self.run(
            "qemu-img create -q -f qcow2 -F raw -b base middle.qcow2
             qemu-io -c 'write -c -P 7 1M 128k' middle.qcow2
             qemu-img create -q -f qcow2 -F qcow2 -b middle.qcow2 top.qcow2",
        );
        contents[1 << 20..][..128 << 10].fill(7);
        contents
    }
}

/// Makes random requests from four threads, each in its own quarter of `disk`, and checks the
/// contents against `model`.
fn random_io(disk: &Disk, model: &mut [u8], seed: u64) {
    let worker = |start: usize, model: &mut [u8]| {
        let mut random = fastrand::Rng::with_seed(seed + start as u64);
        for _ in 0..150 {
            let first = random.usize(..model.len() / 512) * 512;
            let part = first..model.len().min(first + 512 * random.usize(1..400));
            let (bytes, model) =
                ((start + part.start) as u64..(start + part.end) as u64, &mut model[part]);
            match random.u8(..6) {
                0 => disk.write_zeroes(bytes.clone(), random.bool()).map(|()| model.fill(0)),
                1 => disk.discard(bytes.clone()).and_then(|()| disk.read(bytes.start, model)),
                2 => disk.flush(),
                3 => Ok(()),
                _ => {
                    random.fill(model);
                    disk.write(bytes.start, model)
                }
            }
            .unwrap();
            let mut found = vec![0; model.len()];
            disk.read(bytes.start, &mut found).unwrap();
            assert!(found == model, "at {bytes:?}");
        }
    };
    std::thread::scope(|scope| {
        for (index, part) in model.chunks_mut(SIZE / 4).enumerate() {
            scope.spawn(move || worker(index * SIZE / 4, part));
        }
    });
}

#[test]
fn a_qcow2_chain_stays_consistent_while_it_passes_from_one_user_to_the_next() {
    let folder = Folder::new();
    let (mut model, below) = (folder.create_chain(), "md5sum base middle.qcow2");
    folder.run(&format!("{below} >sums"));
    let mut disk = folder.open("top.qcow2", false).unwrap();
    for seed in 0..3 {
        // As in a migration, the next user opens the image while the last one still writes.
        let next =
            Disk::open(&folder.path("top.qcow2"), Some(DiskFormat::Qcow2), false, TIMEOUT).unwrap();
        random_io(&disk, &mut model, seed);
        disk.unlock();
        fs::write(folder.path("model"), &model).unwrap();
        folder.run(
            "qemu-img check top.qcow2; qemu-img compare -F raw top.qcow2 model; md5sum -c sums",
        );
        next.lock().unwrap();
        disk = next;
    }
    assert_eq!(disk.backing_depth(), 2);
}

#[test]
fn a_raw_image_frees_what_is_discarded() {
    let folder = Folder::new();
    let mut model = folder.create_chain();
    model[..].copy_from_slice(&fs::read(folder.path("base")).unwrap());
    let disk = folder.open("base", false).unwrap();
    random_io(&disk, &mut model, 0);
    assert!(fs::read(folder.path("base")).unwrap() == model);
    disk.discard(0..SIZE as u64).unwrap();
    folder.run("[ $(du -k base | cut -f1) -lt 64 ]");
}

#[test]
fn an_export_survives_a_server_restart_and_reports_writes_that_may_be_lost() {
    let folder = Folder::new();
    let (mut model, (server, url)) = (folder.create_chain(), folder.serve("top.qcow2"));
    let open = |url: &Path| Disk::open(url, None, false, TIMEOUT);
    let disk = open(&url).unwrap();
    random_io(&disk, &mut model, 0);
    disk.flush().unwrap();
    drop(server);
    let (server, _) = folder.serve("top.qcow2");
    random_io(&disk, &mut model, 1);

    disk.write(0, &[1; 512]).unwrap();
    drop(server);
    let _server = folder.serve("top.qcow2");
    // The VMM's flush leaves the error for the guest, and fails only once itself.
    assert!(disk.sync().is_err() && disk.sync().is_ok());
    assert!(disk.flush().unwrap_err().to_string().contains("may have been lost"));
    disk.flush().unwrap();
    let other = url.to_string_lossy().replace("a%20disk", "other");
    assert!(open(Path::new(&other)).err().unwrap().to_string().contains("not present"));
}

#[test]
fn a_write_that_timed_out_blocks_later_writes_until_it_is_answered() {
    let folder = Folder::new();
    let (_, (server, url)) = (folder.create_chain(), folder.serve("top.qcow2"));
    let disk = Disk::open(&url, None, false, Duration::from_secs(1)).unwrap();
    let (pid, mut found) = (server.0.id(), [0; 512]);
    folder.run(&format!(
        "kill -STOP {pid}; while grep -q '^State:.[RSD]' /proc/{pid}/task/*/status; do :; done"
    ));
    assert!(disk.write(0, &[1; 512]).is_err() && disk.write(0, &[2; 512]).is_err());
    folder.run(&format!("kill -CONT {pid}"));
    crate::testing::eventually(|| disk.read(0, &mut found).is_ok());
    assert_eq!(found, [1; 512]);
}

#[test]
fn zeroing_part_of_a_cluster_preserves_a_concurrent_write_to_the_rest() {
    let folder = Folder::new();
    folder.run("qemu-img create -q -f qcow2 empty.qcow2 64M");
    let (disk, mut found) = (folder.open("empty.qcow2", false).unwrap(), [0; 4096]);
    for start in (0..64 << 20).step_by(64 << 10) {
        std::thread::scope(|scope| {
            scope.spawn(|| disk.write_zeroes(start + 4096..start + 8192, false).unwrap());
            scope.spawn(|| disk.write(start, &[1; 4096]).unwrap());
        });
        disk.read(start, &mut found).unwrap();
        assert!(found == [1; 4096], "at {start}");
    }
}

#[test]
fn our_locks_and_those_of_qemu_exclude_each_other_but_readers_share() {
    let folder = Folder::new();
    folder.create_chain();
    let disk = folder.open("top.qcow2", false).unwrap();
    assert!(!folder.succeeds("qemu-io -r -c 'read 0 512' top.qcow2 2>&1"));
    assert!(!folder.succeeds("qemu-io -f raw -c 'write 0 512' base 2>&1"));
    folder.run("qemu-io -r -c 'read 0 512' middle.qcow2");
    assert!(matches!(folder.open("base", false), Err(HostError::Locked(_))));
    folder.open("middle.qcow2", true).unwrap();
    disk.unlock();

    let (_server, url) = folder.serve("top.qcow2");
    Disk::open(&url, None, true, TIMEOUT).unwrap();
    for read_only in [true, false] {
        assert!(matches!(folder.open("top.qcow2", read_only), Err(HostError::Locked(_))));
    }
    folder.open("base", true).unwrap();
}

#[test]
fn images_that_would_be_misread_are_refused_and_left_as_they_are() {
    let folder = Folder::new();
    folder.run(
        "make() { name=$1; shift; qemu-img create -q -f qcow2 \"$@\" $name 4M; }
         make aes.qcow2 --object secret,id=s,data=x -o encrypt.format=aes,encrypt.key-secret=s
         make on-aes.qcow2 -u -F qcow2 -b aes.qcow2
         make zstd.qcow2 -o compression_type=zstd
         make extended.qcow2 -o extended_l2=on
         make split.qcow2 -o data_file=data
         make noose.qcow2 -u -F qcow2 -b loop.qcow2; mv noose.qcow2 loop.qcow2
         make orphan.qcow2 -u -F raw -b gone
         make on-vmdk.qcow2 -u -F vmdk -b data
         make disguised.img -u -F raw -b data
         cp data raw.qcow2
         md5sum * >.sums",
    );
    for (name, cause) in [
        ("aes.qcow2", "it is encrypted"),
        ("on-aes.qcow2", "aes.qcow2\" is encrypted"),
        ("zstd.qcow2", "zstd"),
        ("extended.qcow2", "extended L2"),
        ("split.qcow2", "external data file"),
        ("loop.qcow2", "more than 32"),
        ("orphan.qcow2", "gone\" cannot be opened"),
        ("on-vmdk.qcow2", "raw or qcow2"),
        ("disguised.img", "name its format"),
        ("raw.qcow2", "not a qcow2 image"),
    ] {
        let error = folder.open(name, false).err().unwrap().to_string();
        assert!(error.contains(cause), "{error}");
    }
    folder.run("md5sum -c .sums");
}

#[test]
fn a_format_is_recognised_by_the_contents_and_no_guest_can_change_it() {
    let folder = Folder::new();
    folder.run("qemu-img create -q -f qcow2 cloud.img 4M; truncate -s 1M raw.img");
    let cloud = folder.open("cloud.img", false).unwrap();
    assert_eq!((cloud.format(), cloud.size()), (DiskFormat::Qcow2, SIZE as u64));

    let header = &fs::read(folder.path("cloud.img")).unwrap()[..512];
    let raw = folder.open("raw.img", false).unwrap();
    assert!(raw.write(0, header).unwrap_err().to_string().contains("name its format as raw"));
    raw.write(512, header).unwrap();
    let named = Disk::open(&folder.path("raw.img"), Some(DiskFormat::Raw), false, TIMEOUT);
    named.unwrap().write(0, header).unwrap();
}

#[test]
fn a_raw_image_that_ends_within_a_sector_keeps_its_tail() {
    let folder = Folder::new();
    fs::write(folder.path("odd"), [7; 600]).unwrap();
    let (disk, mut found) = (folder.open("odd", false).unwrap(), [1; 1024]);
    assert_eq!(disk.size(), 1024);
    disk.read(0, &mut found).unwrap();
    assert!(found[..600] == [7; 600] && found[600..] == [0; 424]);
    disk.write(512, &[9; 512]).unwrap();
    disk.read(0, &mut found).unwrap();
    assert!(found[512..] == [9; 512]);
}

#[test]
fn what_is_cached_while_another_host_has_the_disk_is_dropped_when_it_is_locked() {
    // tmpfs, which may hold the usual temporary folder, cannot drop its pages.
    let folder =
        Folder(tempfile::tempdir_in(std::env::current_exe().unwrap().parent().unwrap()).unwrap());
    folder.run("head -c 64k /dev/urandom >shared; sync shared");
    let is_cached = || folder.succeeds("[ $(fincore -no PAGES shared) -gt 0 ]");
    let disk = Disk::open(&folder.path("shared"), None, false, TIMEOUT).unwrap();
    disk.invalidate_cache();
    folder.run("cat shared");
    assert!(is_cached());
    disk.lock().unwrap();
    assert!(!is_cached());
}

#[test]
fn an_export_has_one_writer_on_a_host_however_its_url_is_spelled() {
    let folder = Folder::new();
    let (_, (_server, url)) = (folder.create_chain(), folder.serve("top.qcow2"));
    folder.run("ln -s socket link");
    let alias = format!("nbd+unix:///%61%20disk?socket={}", folder.path("link").display());
    let open = |url: &Path, read_only| Disk::open(url, None, read_only, TIMEOUT).unwrap();
    let (first, second) = (open(&url, false), open(alias.as_ref(), false));
    first.lock().and_then(|()| first.lock()).unwrap();
    assert!(matches!(second.lock(), Err(HostError::Locked(_))));
    open(&url, true).lock().unwrap();
    first.unlock();
    // A child that another test is starting holds a copy of the lock for a moment.
    crate::testing::eventually(|| second.lock().is_ok());
}

#[test]
fn no_write_is_reported_lost_when_a_server_freezes_and_resumes() {
    let folder = Folder::new();
    let (_, (server, url)) = (folder.create_chain(), folder.serve("top.qcow2"));
    let disk = Disk::open(&url, None, false, Duration::from_secs(1)).unwrap();
    let pid = server.0.id();
    crate::testing::eventually(|| disk.write(0, &[1; 512]).is_ok());
    folder.run(&format!(
        "kill -STOP {pid}; while grep -q '^State:.[RSD]' /proc/{pid}/task/*/status; do :; done"
    ));
    assert!(is_transient(&disk.read(0, &mut [0; 512]).unwrap_err()));
    assert!(disk.sync().is_err());
    folder.run(&format!("kill -CONT {pid}"));
    crate::testing::eventually(|| {
        disk.flush().inspect_err(|error| assert!(is_transient(error), "{error}")).is_ok()
    });
}

/// Returns a server's side of the handshake, for an export of one sector: the greeting, an
/// `NBD_REP_INFO` and an `NBD_REP_ACK`.
fn greeting() -> Vec<u8> {
    let reply = |kind: u8, data: &[u8]| {
        let size = u8::try_from(data.len()).unwrap();
        [
            &0x0003_e889_0455_65a9_u64.to_be_bytes()[..],
            &[0, 0, 0, 7, 0, 0, 0, kind, 0, 0, 0, size],
            data,
        ]
        .concat()
    };
    [
        &b"NBDMAGICIHAVEOPT\0\x01"[..],
        &reply(3, &[0, 0, 0, 0, 0, 0, 0, 0, 2, 0, 0, 5]),
        &reply(1, &[]),
    ]
    .concat()
}

/// Returns the header of the reply to a connection's first request.
fn reply(error: u32) -> Vec<u8> {
    [0x6744_6698, error, 0, 1].map(u32::to_be_bytes).concat()
}

/// Reads a sector from a server that gives each of its connections `greeting`, and one of `replies`.
fn read_from(greeting: &[u8], replies: &[Vec<u8>], timeout: Duration) -> Option<[u8; 512]> {
    let folder = Folder::new();
    let url = format!("nbd+unix:///?socket={}", folder.path("socket").display());
    let (listener, mut found) = (UnixListener::bind(folder.path("socket")).unwrap(), [0; 512]);
    let (greeting, replies) = (greeting.to_vec(), replies.to_vec());
    std::thread::spawn(move || {
        let serve = |reply: &Vec<u8>| {
            let (mut client, _) = listener.accept()?;
            client.write_all(&greeting)?;
            // The client's part of the handshake, and its request.
            client.read_exact(&mut [0; 26 + 28])?;
            client.write_all(reply)?;
            client.read_to_end(&mut Vec::new()).map(drop)
        };
        replies.iter().try_for_each(serve)
    });
    let disk = Disk::open(Path::new(&url), None, true, timeout).ok()?;
    disk.read(0, &mut found).ok().map(|()| found)
}

#[test]
fn a_request_that_a_server_refuses_as_it_shuts_down_goes_to_the_next_one() {
    let (data, [failure, shutdown]) = ([reply(0), vec![7; 512]].concat(), [5, 108].map(reply));
    assert_eq!(read_from(&greeting(), &[shutdown, data.clone()], TIMEOUT), Some([7; 512]));
    assert_eq!(read_from(&greeting(), &[failure, data], TIMEOUT), None);
}

#[test]
fn locking_a_disk_that_is_locked_already_does_not_touch_its_file_system() {
    let (sender, calls) = std::sync::mpsc::channel();
    let disk = Disk::fake(move |call| sender.send(call).map_err(io::Error::other));
    calls.try_iter().for_each(drop);
    for _ in 0..2 {
        disk.lock().and_then(|()| disk.lock()).unwrap();
        assert_eq!(Vec::from_iter(calls.try_iter()), [Call::Lock]);
        disk.unlock();
    }
}

/// Returns a fake disk and a flag. Setting the flag makes the disk's next call fail for lack of
/// space.
fn disk_with_full_flag(is_nfs: bool) -> (Disk, std::sync::Arc<AtomicBool>) {
    let is_full = std::sync::Arc::new(AtomicBool::new(false));
    let flag = is_full.clone();
    let disk = Disk::fake(move |call| match call {
        Call::IsLocal if is_nfs => Err(io::ErrorKind::Unsupported.into()),
        _ if is_full.swap(false, Ordering::SeqCst) => Err(io::ErrorKind::StorageFull.into()),
        _ => Ok(()),
    });
    (disk, flag)
}

#[test]
fn on_nfs_a_lack_of_space_fails_the_next_flush_if_earlier_writes_were_not_flushed() {
    // With qcow2, each of these may write to the file.
    let requests: [fn(&Disk) -> io::Result<()>; _] = [
        |disk| disk.write(0, &[1; 512]),
        |disk| disk.write_zeroes(0..512, false),
        |disk| disk.read(0, &mut [0; 512]),
        Disk::flush,
    ];
    for (request, is_nfs) in
        requests.into_iter().flat_map(|request| [(request, true), (request, false)])
    {
        let (disk, is_full) = disk_with_full_flag(is_nfs);
        disk.write(512, &[1; 512]).unwrap();
        is_full.store(true, Ordering::SeqCst);
        assert!(is_transient(&request(&disk).unwrap_err()));
        assert_eq!(disk.flush().is_err_and(|error| !is_transient(&error)), is_nfs);
        disk.flush().unwrap();

        // Nothing is at risk now, however often a write is retried.
        for _ in 0..2 {
            is_full.store(true, Ordering::SeqCst);
            disk.write(0, &[1; 512]).unwrap_err();
        }
        disk.write(0, &[1; 512]).and_then(|()| disk.flush()).unwrap();
    }
}

#[test]
fn an_export_has_one_writer_on_a_host_even_if_its_name_leads_to_several_addresses() {
    let servers = [(); 2].map(|()| std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let addresses = servers.each_ref().map(|server| server.local_addr().unwrap());
    let lock = |host: &str, address| {
        let url = format!("nbd://{host}:{}/vm", addresses[0].port()).parse().unwrap();
        let connection = std::net::TcpStream::connect(address).unwrap().into();
        export_lock::ExportLock::new(&url, &connection).unwrap()
    };
    let (first, second) = (lock("store", addresses[0]), lock("STORE.", addresses[1]));
    first.lock().unwrap();
    assert_eq!(second.lock().unwrap_err().kind(), io::ErrorKind::WouldBlock);
    // The writer that was refused has kept no lock on its address.
    crate::testing::eventually(|| lock("other", addresses[1]).lock().is_ok());
}
