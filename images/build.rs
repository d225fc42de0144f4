//! Compiles the probe guest, and the programs of the small Linux guest. The probe is freestanding,
//! so the host's own target serves for all.

use std::env;
use std::path::Path;
use std::process::Command;

fn compile(source: &str, name: &str, options: &[&str]) {
    let variable = |name| env::var_os(name).expect("cargo sets this for build scripts");
    // `cargo clippy` names its driver here, which gets these linted with the rest.
    let mut compiler =
        env::var_os("RUSTC_WORKSPACE_WRAPPER").into_iter().chain([variable("RUSTC")]);
    let status = Command::new(compiler.next().expect("the chain ends in rustc"))
        .args(compiler)
        .args([source, "--edition=2024", "--crate-name", name, "-Dwarnings"])
        .args(["-Copt-level=3", "-Cpanic=abort", "-Crelocation-model=static", "-Cstrip=symbols"])
        .args(options)
        .arg("-o")
        .arg(Path::new(&variable("OUT_DIR")).join(format!("{name}.elf")))
        .status()
        .expect("rustc can be run");
    assert!(status.success(), "{source} does not compile");
}

fn main() {
    println!("cargo::rerun-if-changed=probe");
    println!("cargo::rerun-if-changed=programs");
    let freestanding = [
        "-Cno-redzone=yes",
        "-Clink-args=-nostartfiles -nostdlib -static -Tprobe/link.ld",
        "-Clink-arg=-Wl,--build-id=none,-z,norelro",
    ];
    compile("probe/main.rs", "probe", &freestanding);
    for name in ["hog", "vsock"] {
        compile(&format!("programs/{name}.rs"), name, &["-Ctarget-feature=+crt-static"]);
    }
}
