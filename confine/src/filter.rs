//! Seccomp filters, and what becomes of a call that they forbid.

use std::collections::BTreeMap;
use std::io::Write;
use std::sync::OnceLock;

use libc::{c_int, c_long, c_void, siginfo_t};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter,
    SeccompRule, TargetArch, sock_filter,
};

use crate::calls::{Calls, Only};
use crate::{Error, Role};

static PENALTY: OnceLock<Penalty> = OnceLock::new();

/// What becomes of a forbidden call.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Penalty {
    /// It fails with `EPERM`, so a call that some version of a library adds costs no guest its life.
    #[default]
    Refuse,
    /// The process names it, and aborts.
    Kill,
}

/// Keeps this thread, and all that it starts, to the calls of [`Role::Monitor`].
pub fn limit_calls(penalty: Penalty) -> Result<(), Error> {
    if penalty == Penalty::Kill {
        vmm_sys_util::signal::register_signal_handler(libc::SIGSYS, abort)
            .map_err(|cause| Error::Seccomp(cause.to_string()))?;
    }
    install(Role::Monitor, *PENALTY.get_or_init(|| penalty))
        .map_err(|cause| Error::Seccomp(cause.to_string()))
}

impl Role {
    /// Keeps this thread, and all that it starts, to this role, if the process has had [`limit_calls`].
    pub fn assume(self) {
        if let Some(penalty) = PENALTY.get().filter(|_| self != Self::Monitor) {
            install(self, *penalty).expect("the kernel has taken a filter before");
        }
    }
}

#[allow(unsafe_code)]
extern "C" fn abort(_: c_int, about: *mut siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a whole `siginfo_t`, in which `si_syscall` is the seventh `int`. The
    // `libc` crate has no name for it.
    let call = unsafe { about.cast::<c_int>().add(6).read() };
    let mut line = std::io::Cursor::new([0; 80]);
    let _ = writeln!(line, "brickvm: a thread has made the forbidden system call {call}");
    let size = line.position().try_into().unwrap_or(0);
    // SAFETY: so many bytes of `line` have been written.
    unsafe { libc::write(libc::STDERR_FILENO, line.get_ref().as_ptr().cast(), size) };
    std::process::abort();
}

fn install(role: Role, penalty: Penalty) -> seccompiler::Result<()> {
    let Calls { free, limited, absent } = role.calls();
    let mut rules = BTreeMap::<_, Vec<_>>::new();
    for Only { call, index, mask, value } in limited {
        let condition = SeccompCondition::new(
            index,
            SeccompCmpArgLen::Dword,
            SeccompCmpOp::MaskedEq(mask),
            value,
        )?;
        rules.entry(call).or_default().push(SeccompRule::new(vec![condition])?);
    }
    rules.extend(free.into_iter().map(|call| (call, Vec::new())));
    let otherwise = match penalty {
        Penalty::Refuse => SeccompAction::Errno(libc::EPERM.cast_unsigned()),
        Penalty::Kill => SeccompAction::Trap,
    };
    let filter = SeccompFilter::new(rules, otherwise, SeccompAction::Allow, TargetArch::x86_64)?;
    let program = absent.iter().flat_map(|call| fail(*call)).chain(BpfProgram::try_from(filter)?);
    seccompiler::apply_filter(&Vec::from_iter(program))
}

/// Instructions that make `call` fail with `ENOSYS`. A [`SeccompFilter`] has only two outcomes, and a second
/// filter would cost each thread as much time again.
fn fail(call: c_long) -> [sock_filter; 3] {
    let step = |code: u32, k, jf| sock_filter {
        code: code.try_into().expect("it is small"),
        jt: 0,
        jf,
        k,
    };
    [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call.try_into().expect("it is small"), 1),
        step(
            libc::BPF_RET | libc::BPF_K,
            SeccompAction::Errno(libc::ENOSYS.cast_unsigned()).into(),
            0,
        ),
    ]
}
