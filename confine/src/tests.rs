//! Tests of the seccomp filters and the Landlock rules.

use std::fs::{self, File};
use std::net::{TcpListener, ToSocketAddrs};
use std::os::unix::fs::{OpenOptionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::{env, io, thread};

use super::*;

/// Runs `work` on a new thread. Seccomp and Landlock restrict only the calling thread and those
/// that it starts, so other tests are not affected.
fn on_a_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(work).join().unwrap())
}

#[test]
fn each_role_can_do_its_own_work_and_no_more() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let abilities = || {
        [
            Command::new("true").status().is_ok(),
            File::create(&file).is_ok(),
            TcpListener::bind("127.0.0.1:0").is_ok(),
            File::open(&file).is_ok(),
            ("localhost", 1).to_socket_addrs().is_ok(),
            on_a_thread(|| true),
        ]
    };
    assert_eq!(abilities(), [true; 6]);
    for (role, forbidden_count) in
        [(Role::Monitor, 1), (Role::Client, 3), (Role::Device, 5), (Role::FaultHandler, 5)]
    {
        let found = on_a_thread(|| {
            restrict_syscalls(ViolationAction::Refuse).unwrap();
            role.assume();
            abilities()
        });
        assert_eq!(found, std::array::from_fn(|index| index >= forbidden_count), "{role:?}");
    }
}

/// Runs `work` on a new thread that has the filter of `role`.
fn in_role<T: Send>(role: Role, work: impl FnOnce() -> T + Send) -> T {
    on_a_thread(|| {
        restrict_syscalls(ViolationAction::Refuse).unwrap();
        role.assume();
        work()
    })
}

#[test]
fn a_client_cannot_truncate_a_file_by_opening_it_for_reading() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let open = || File::options().read(true).custom_flags(libc::O_TRUNC).open(&file);
    assert!(in_role(Role::Client, open).is_err());
}

/// The allocator opens files on any thread, and a violation may end the process.
#[test]
fn opening_a_file_is_no_violation_in_a_role_that_cannot_open_any() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for role in [Role::Device, Role::FaultHandler] {
        let error = in_role(role, || File::open(&file)).unwrap_err();
        assert_eq!(error.raw_os_error(), Some(libc::ENOSYS), "{role:?}");
    }
}

#[test]
fn a_confined_thread_cannot_signal_another_process() {
    let mut child = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    let result = in_role(Role::Monitor, || child.kill());
    assert!(child.wait().unwrap().success() && result.is_err());
}

/// An agent tells that a VMM runs by the lock on its standard error.
#[test]
fn a_confined_thread_cannot_release_a_lock_that_it_has_inherited() {
    let log = tempfile::tempfile().unwrap();
    log.lock().unwrap();
    on_a_thread(|| {
        restrict_syscalls(ViolationAction::Refuse).unwrap();
        assert!(log.unlock().is_err());
    });
}

#[test]
fn a_forbidden_call_can_end_the_process_and_is_then_named() {
    const IS_CHILD: &str = "BRICKVM_IS_CHILD";
    if env::var_os(IS_CHILD).is_some() {
        restrict_syscalls(ViolationAction::Kill).unwrap();
        return drop(env::set_current_dir("/"));
    }
    let mut child = Command::new(env::current_exe().unwrap());
    let output = child
        .args(["--exact", thread::current().name().unwrap()])
        .env(IS_CHILD, "1")
        .output()
        .unwrap();
    assert_eq!(output.status.signal(), Some(libc::SIGABRT));
    assert!(
        String::from_utf8_lossy(&output.stderr)
            .contains(&format!("system call {}\n", libc::SYS_chdir))
    );
}

#[test]
fn only_what_is_allowed_can_be_reached_and_nothing_can_be_run() {
    let folders = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let files = folders.each_ref().map(|folder| folder.path().join("file"));
    for file in &files {
        fs::write(file, "").unwrap();
    }
    let named = AllowedPaths {
        socket_folders: Vec::new(),
        readable: vec![folders[1].path().into()],
        writable: vec![folders[2].path().into()],
    };
    for (allowed, expected) in [
        (AllowedPaths::default(), [(true, true); 3]),
        (named, [(false, false), (true, false), (true, true)]),
    ] {
        on_a_thread(|| {
            restrict_files(&allowed).unwrap();
            assert_eq!(
                files.each_ref().map(|file| (fs::read(file).is_ok(), fs::write(file, "").is_ok())),
                expected
            );
            assert!(symlink("/", folders[2].path().join("link")).is_err());
            let inner = tempfile::tempdir_in(&folders[2]).unwrap();
            let link =
                |index: usize| fs::hard_link(&files[index], inner.path().join(index.to_string()));
            assert_eq!(
                [0, 1, 2].map(|index| link(index).is_ok()),
                expected.map(|(_, writable)| writable)
            );
            assert!(Command::new("true").status().is_err());
        });
    }
    let missing = AllowedPaths {
        readable: vec![files[0].join("x")],
        writable: Vec::new(),
        ..AllowedPaths::default()
    };
    assert!(restrict_files(&missing).unwrap_err().to_string().contains("cannot allow"));
}

#[test]
fn a_folder_for_sockets_allows_making_them_and_nothing_else() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("file");
    fs::write(&file, "").unwrap();
    let allowed =
        AllowedPaths { socket_folders: vec![folder.path().into()], ..AllowedPaths::default() };
    on_a_thread(|| {
        restrict_files(&allowed).unwrap();
        UnixListener::bind(folder.path().join("socket")).unwrap();
        assert!(fs::read(&file).is_err() && fs::write(&file, "").is_err());
        assert!(fs::remove_file(&file).is_err());
    });
}

#[test]
fn an_allowed_kernel_can_be_read_at_each_boot_even_if_its_file_has_been_replaced() {
    let folder = tempfile::tempdir().unwrap();
    let [kernel, update] = ["kernel", "update"].map(|name| folder.path().join(name));
    fs::write(&kernel, "old").and(fs::write(&update, "new")).unwrap();
    let allowed = AllowedPaths { readable: vec![kernel.clone()], ..AllowedPaths::default() };
    let (sender, confined) = std::sync::mpsc::channel();
    thread::scope(|scope| {
        let replacer = scope.spawn(|| {
            { confined }.recv().unwrap();
            fs::rename(&update, &kernel).unwrap();
        });
        on_a_thread(|| {
            restrict_files(&allowed).unwrap();
            { sender }.send(()).unwrap();
            replacer.join().unwrap();
            for _twice in 0..2 {
                assert_eq!(io::read_to_string(open(&kernel, false).unwrap()).unwrap(), "old");
            }
        });
    });
}
