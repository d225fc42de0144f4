//! The allowlist of system calls for each kind of thread. The `seccomp` module compiles it to BPF.

#[allow(clippy::wildcard_imports, reason = "this is a table of its constants")]
use libc::*;

/// The kind of a thread, which selects its seccomp filter. No role can execute a program, or trace
/// or signal another process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// A control thread. It can do all that a VMM does, which includes opening the files that the
    /// user names.
    Monitor,
    /// A device that connects to a server, and may read the host's files to resolve its name.
    Client,
    /// A vCPU, or a device that needs no more than the descriptors that it was given.
    Device,
    /// A thread that serves userfaultfd page faults.
    FaultHandler,
    /// The process in which a brick runs a function. It compiles code, and opens nothing.
    Function,
}

/// Allows `call` if the low 32 bits of its argument at `index`, masked with `mask`, equal `value`.
#[derive(Clone, Copy)]
pub(crate) struct ArgumentRule {
    pub(crate) call: c_long,
    pub(crate) index: u8,
    pub(crate) mask: u64,
    pub(crate) value: u64,
}

/// The system calls that a role may make.
pub(crate) struct Allowlist {
    /// Calls that are allowed with any arguments.
    pub(crate) unconditional: Vec<c_long>,
    /// Calls that are allowed if any one of their rules matches.
    pub(crate) conditional: Vec<ArgumentRule>,
    /// Calls that fail with `ENOSYS` and are no violation, because libc tries them and can do
    /// without.
    pub(crate) unimplemented: &'static [c_long],
}

/// Memory, threads, signals and clocks, which every thread needs.
#[rustfmt::skip]
const RUNTIME: &[c_long] = &[
    SYS_brk, SYS_munmap, SYS_mremap, SYS_madvise, SYS_mincore, SYS_futex, SYS_set_robust_list, SYS_rseq,
    SYS_sched_yield, SYS_sched_getaffinity, SYS_getpid, SYS_gettid, SYS_exit, SYS_exit_group,
    SYS_rt_sigaction, SYS_rt_sigprocmask, SYS_rt_sigreturn, SYS_rt_sigpending, SYS_rt_sigtimedwait,
    SYS_sigaltstack, SYS_restart_syscall, SYS_clock_gettime, SYS_gettimeofday, SYS_time, SYS_clock_nanosleep,
    SYS_nanosleep, SYS_getrandom, SYS_getcwd, SYS_seccomp,
];
/// I/O on descriptors that are already open.
#[rustfmt::skip]
const DESCRIPTOR_IO: &[c_long] = &[
    SYS_read, SYS_readv, SYS_pread64, SYS_pwrite64, SYS_write, SYS_writev, SYS_close, SYS_fcntl, SYS_poll, SYS_ppoll,
    SYS_epoll_wait, SYS_epoll_pwait, SYS_epoll_ctl, SYS_timerfd_settime, SYS_timerfd_gettime, SYS_sendto,
    SYS_sendmsg, SYS_recvfrom, SYS_recvmsg, SYS_shutdown,
];
/// I/O on disk images.
#[rustfmt::skip]
const DISK_IO: &[c_long] = &[
    SYS_preadv, SYS_pwritev, SYS_lseek, SYS_fallocate, SYS_ftruncate, SYS_fsync, SYS_fdatasync,
    SYS_fadvise64, SYS_fstat, SYS_newfstatat, SYS_statx, SYS_fstatfs,
];
/// Making and accepting connections, and resolving names.
#[rustfmt::skip]
const SOCKETS: &[c_long] = &[
    SYS_connect, SYS_accept4, SYS_bind, SYS_getsockopt, SYS_setsockopt, SYS_getsockname, SYS_getpeername,
    SYS_sendmmsg, SYS_uname,
];
/// Opening files and creating descriptors, to build a VM. `flock` must not be added: an agent tells
/// that a VMM runs by the lock on its standard error.
#[rustfmt::skip]
const SETUP: &[c_long] = &[
    SYS_mmap, SYS_mprotect, SYS_openat, SYS_getdents64, SYS_readlink, SYS_readlinkat, SYS_access, SYS_faccessat,
    SYS_faccessat2, SYS_stat, SYS_lstat, SYS_statfs, SYS_fstatfs, SYS_unlink, SYS_unlinkat, SYS_rename,
    SYS_renameat, SYS_renameat2, SYS_fchmod, SYS_dup, SYS_dup2, SYS_dup3, SYS_pipe2, SYS_socketpair,
    SYS_listen, SYS_eventfd2, SYS_epoll_create1, SYS_timerfd_create, SYS_memfd_create, SYS_userfaultfd,
    SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid, SYS_getpgrp, SYS_sysinfo, SYS_capget, SYS_linkat,
    SYS_mkdir, SYS_rmdir,
];

// The type field that all ioctls of a driver share, under its name in Linux's headers.
const KVMIO: u8 = 0xae;
const VHOST_VIRTIO: u8 = 0xaf;
const UFFDIO: u8 = 0xaa;
const RDMA_IOCTL_MAGIC: u8 = 0x1b;

/// The position of the type field in an ioctl's request number.
const IOC_TYPESHIFT: u32 = 8;
const IOC_TYPEMASK: c_int = 0xff;

// The indices of the arguments that rules check.
const IOCTL_REQUEST: u8 = 1;
const CLONE_FLAGS: u8 = 0;
/// `prot`, of both `mmap` and `mprotect`.
const MMAP_PROT: u8 = 2;
const OPENAT_FLAGS: u8 = 2;
const KILL_PID: u8 = 0;
const KILL_SIGNAL: u8 = 1;
const TGKILL_TGID: u8 = 0;
const PRCTL_OPTION: u8 = 0;
const PRLIMIT_PID: u8 = 0;
const SOCKET_FAMILY: u8 = 0;

/// `_IOWR('f', 16, struct pm_scan_arg)`, which asks `/proc/self/pagemap` which pages are huge.
const PAGEMAP_SCAN: Ioctl = 0xc060_6610;
/// `_IOR(0x12, 114, size_t)`, which asks a block device for its size.
const BLKGETSIZE64: Ioctl = 0x8008_1272;

fn masked_eq(call: c_long, index: u8, mask: c_int, value: c_int) -> ArgumentRule {
    ArgumentRule {
        call,
        index,
        mask: mask.cast_unsigned().into(),
        value: value.cast_unsigned().into(),
    }
}

fn arg_eq(call: c_long, index: u8, value: c_int) -> ArgumentRule {
    masked_eq(call, index, !0, value)
}

/// Allows every ioctl whose type field is `magic`.
fn ioctl_type(magic: u8) -> ArgumentRule {
    masked_eq(
        SYS_ioctl,
        IOCTL_REQUEST,
        IOC_TYPEMASK << IOC_TYPESHIFT,
        c_int::from(magic) << IOC_TYPESHIFT,
    )
}

/// Allows one ioctl.
fn ioctl_request(value: Ioctl) -> ArgumentRule {
    ArgumentRule { value, ..arg_eq(SYS_ioctl, IOCTL_REQUEST, 0) }
}

impl Role {
    pub(crate) fn allowlist(self) -> Allowlist {
        let mut unconditional = [RUNTIME, DESCRIPTOR_IO].concat();
        let pid = std::process::id().cast_signed();
        let mut conditional = vec![
            masked_eq(SYS_clone, CLONE_FLAGS, CLONE_THREAD, CLONE_THREAD),
            arg_eq(SYS_tgkill, TGKILL_TGID, pid),
        ];
        conditional.extend(
            [PR_SET_NAME, PR_SET_NO_NEW_PRIVS]
                .map(|option| arg_eq(SYS_prctl, PRCTL_OPTION, option)),
        );
        let devices = [
            ioctl_type(KVMIO),
            ioctl_type(VHOST_VIRTIO),
            ioctl_request(TUNSETOFFLOAD),
            ioctl_request(TUNSETQUEUE),
        ];
        let paging =
            [ioctl_type(UFFDIO), ioctl_type(RDMA_IOCTL_MAGIC), ioctl_request(PAGEMAP_SCAN)];
        if matches!(self, Self::Monitor | Self::Client) {
            unconditional.extend([DISK_IO, SOCKETS].concat());
            conditional.extend(
                [AF_UNIX, AF_INET, AF_INET6, AF_NETLINK]
                    .map(|family| arg_eq(SYS_socket, SOCKET_FAMILY, family)),
            );
            conditional.extend([FIONBIO, FIONREAD, BLKGETSIZE64, BLKSSZGET].map(ioctl_request));
        }
        if !matches!(self, Self::Monitor | Self::Function) {
            conditional.extend(
                [SYS_mmap, SYS_mprotect].map(|call| masked_eq(call, MMAP_PROT, PROT_EXEC, 0)),
            );
        }
        match self {
            Self::Monitor => {
                unconditional.extend(SETUP);
                conditional.extend(devices.into_iter().chain(paging));
                conditional.extend(
                    [TUNSETIFF, TUNGETIFF, TUNSETVNETHDRSZ, SIOCGIFINDEX, FIOCLEX]
                        .map(ioctl_request),
                );
                conditional
                    .extend([TCGETS, TCSETS, TCGETS2, TCSETS2, TIOCGPGRP].map(ioctl_request));
                // Probe whether a process is alive, signal this process, and access its own limits.
                conditional.extend([
                    arg_eq(SYS_kill, KILL_SIGNAL, 0),
                    arg_eq(SYS_kill, KILL_PID, pid),
                    arg_eq(SYS_prlimit64, PRLIMIT_PID, 0),
                ]);
            }
            Self::Client => {
                conditional.extend(devices);
                conditional.push(masked_eq(
                    SYS_openat,
                    OPENAT_FLAGS,
                    O_ACCMODE | O_CREAT | O_TRUNC,
                    O_RDONLY,
                ));
            }
            Self::Device => conditional.extend(devices),
            Self::FaultHandler => conditional.extend(paging),
            Self::Function => {
                unconditional.extend([SYS_mmap, SYS_mprotect]);
                // With `F_SETOWN`, it could send a signal to its brick.
                unconditional.retain(|call| *call != SYS_fcntl);
            }
        }
        // A filter cannot see the flags of `clone3`, and libc falls back to `clone`. The allocator
        // opens files to learn about the host, and does without if it cannot.
        let unimplemented: &[_] = match self {
            Self::Monitor | Self::Client => &[SYS_clone3],
            Self::Device | Self::FaultHandler | Self::Function => &[SYS_clone3, SYS_openat],
        };
        Allowlist { unconditional, conditional, unimplemented }
    }
}
