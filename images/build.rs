//! Compiles the probe guest and the programs of the small Linux guest into `OUT_DIR`, from where the
//! library embeds them. The probe is freestanding, so the host's own target serves for all of them.

use std::env;
use std::path::Path;
use std::process::Command;

/// Compiles `source` to `OUT_DIR/<name>.elf`, with extra `flags` for rustc. Panics on failure.
fn compile(source: &str, name: &str, flags: &[&str]) {
    let cargo_env = |name| env::var_os(name).expect("cargo sets this for build scripts");
    // `cargo clippy` sets the wrapper to its driver, so the guests are linted with the workspace.
    let mut command = match env::var_os("RUSTC_WORKSPACE_WRAPPER") {
        Some(wrapper) => {
            let mut command = Command::new(wrapper);
            command.arg(cargo_env("RUSTC"));
            command
        }
        None => Command::new(cargo_env("RUSTC")),
    };
    let status = command
        .args([source, "--edition=2024", "--crate-name", name, "-Dwarnings"])
        .args(["-Copt-level=3", "-Cpanic=abort", "-Crelocation-model=static", "-Cstrip=symbols"])
        .args(flags)
        .arg("-o")
        .arg(Path::new(&cargo_env("OUT_DIR")).join(format!("{name}.elf")))
        .status()
        .expect("rustc can be run");
    assert!(status.success(), "{source} does not compile");
}

/// Compiles `source` from `guest/` with the guest library, to the static program `OUT_DIR/<name>.elf`.
fn compile_c(source: &str, name: &str) {
    let output =
        Path::new(&env::var_os("OUT_DIR").expect("cargo sets it")).join(format!("{name}.elf"));
    let status = Command::new("cc")
        .args(["-O2", "-static", "-s", "-Wall", "-Wextra", "-Wshadow", "-Wl,--gc-sections"])
        .args(
            env::var_os("RUSTC_WORKSPACE_WRAPPER")
                .map(|_| ["-Werror", "-fanalyzer"])
                .into_iter()
                .flatten(),
        )
        .args([source, "brickvm-shared.c", "-o"])
        .arg(output)
        .current_dir("../guest")
        .status()
        .expect("cc can be run");
    assert!(status.success(), "{source} does not compile");
}

fn main() {
    println!("cargo::rerun-if-changed=../guest");
    compile_c("command.c", "brickvm-shared");
    compile_c("queue.c", "queue");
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
