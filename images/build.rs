//! Compiles the probe guest. It is freestanding, so the host's own target serves.

use std::env;
use std::path::Path;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=probe");
    let variable = |name| env::var_os(name).expect("cargo sets this for build scripts");

    // `cargo clippy` names its driver here, which gets the probe linted with the rest.
    let mut compiler =
        env::var_os("RUSTC_WORKSPACE_WRAPPER").into_iter().chain([variable("RUSTC")]);
    let status = Command::new(compiler.next().expect("the chain ends in rustc"))
        .args(compiler)
        .args(["probe/main.rs", "--edition=2024", "--crate-name=probe", "-Dwarnings"])
        .args(["-Copt-level=3", "-Cpanic=abort", "-Crelocation-model=static", "-Cno-redzone=yes"])
        .args(["-Cstrip=symbols", "-Clink-args=-nostartfiles -nostdlib -static -Tprobe/link.ld"])
        .args(["-Clink-arg=-Wl,--build-id=none,-z,norelro", "-o"])
        .arg(Path::new(&variable("OUT_DIR")).join("probe.elf"))
        .status()
        .expect("rustc can be run");
    assert!(status.success(), "the probe guest does not compile");
}
