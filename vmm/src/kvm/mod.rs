//! KVM's VM and vCPUs, behind safe types.

#![allow(unsafe_code)]

mod dirty_log;
mod throttle;
mod vcpu;
mod vm;

use kvm_ioctls::Kvm;

pub(crate) use dirty_log::DirtyLog;
pub(crate) use throttle::Throttle;
pub(crate) use vcpu::{Buses, Vcpu, VcpuThreads};
pub(crate) use vm::{Stop, Vm};

use crate::{Error, Result};

pub(crate) fn open() -> Result<Kvm> {
    Kvm::new().map_err(|error| Error::NoKvm(error.into()))
}

/// Checks that this process can make a VM.
pub fn check_kvm() -> Result<()> {
    open()?.create_vm().map(drop).map_err(Error::system("create a VM"))
}

/// EAX, EBX, ECX and EDX of a CPUID leaf, from the processor itself and not from KVM.
#[allow(unused_unsafe, reason = "`__cpuid` is unsafe in the oldest Rust that is supported")]
pub(crate) fn native_cpuid(function: u32) -> [u32; 4] {
    // SAFETY: every x86-64 processor has CPUID, which faults for no leaf.
    let answer = unsafe { std::arch::x86_64::__cpuid(function) };
    [answer.eax, answer.ebx, answer.ecx, answer.edx]
}

/// The result of an ioctl that `kvm-ioctls` does not wrap.
fn checked(result: i32) -> std::io::Result<()> {
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
