//! Safe wrappers around KVM: the VM, its vCPU threads, its dirty log, and vCPU throttling. All of
//! this crate's `unsafe` code is here.

#![allow(unsafe_code)]

mod dirty_log;
mod throttle;
mod vcpu;
mod vm;

use std::path::Path;

use kvm_ioctls::Kvm;

pub(crate) use dirty_log::DirtyLog;
pub(crate) use throttle::Throttle;
pub(crate) use vcpu::{Buses, Vcpu, VcpuThreads};
pub(crate) use vm::{DeviceMemory, Rom, StopReason, Vm};

use crate::{Error, Result};

/// Opens `/dev/kvm`.
pub(crate) fn open() -> Result<Kvm> {
    Kvm::new().map_err(|error| Error::NoKvm(error.into()))
}

/// Checks that this process can make a VM.
pub fn check_kvm() -> Result<()> {
    open()?.create_vm().map(drop).map_err(Error::system("create a VM"))
}

/// Checks that KVM runs on VT-x or AMD-V, without which stock Linux does not boot.
pub fn check_hardware_virtualisation() -> std::result::Result<(), &'static str> {
    let is_loaded = |module| Path::new("/sys/module").join(module).exists();
    // A jail may have no /sys, and then nothing is known against the host.
    if is_loaded("kvm_intel") || is_loaded("kvm_amd") || !is_loaded("") {
        return Ok(());
    }
    Err("there is no kvm_intel or kvm_amd, so stock Linux will not boot; turn on VT-x, AMD-V or \
         nested virtualisation, or use `brickvm lab`")
}

/// Returns EAX, EBX, ECX and EDX of a CPUID leaf, from the processor itself and not from KVM.
#[allow(unused_unsafe, reason = "`__cpuid` is unsafe in the oldest Rust that is supported")]
pub(crate) fn native_cpuid(function: u32) -> [u32; 4] {
    // SAFETY: every x86-64 processor has CPUID, which faults for no leaf.
    let registers = unsafe { std::arch::x86_64::__cpuid(function) };
    [registers.eax, registers.ebx, registers.ecx, registers.edx]
}

/// Converts the return value of a raw ioctl, which `kvm-ioctls` does not wrap, to a `Result`.
fn check_ioctl(result: i32) -> std::io::Result<()> {
    Ok(nix::errno::Errno::result(result).map(drop)?)
}
