//! PyPI's clients of Firecracker, which `firecracker_clients.py` drives.

use std::path::Path;

use tests::{TestResult, in_sandbox, sh};

fn run(client: &str) -> TestResult {
    in_sandbox(|testbed| {
        let (tests, folder) =
            (Path::new(env!("CARGO_MANIFEST_DIR")).display(), testbed.unique_path("folder"));
        // The test is root already, so its `sudo` has nothing to do.
        let output = sh(&format!(
            "mkdir {folder}; cp {binary} {folder}/firecracker
            mount -t tmpfs tmpfs /usr/local/bin; mount -t tmpfs tmpfs /var/lib
            ln -s {folder}/firecracker /usr/local/bin; ln -s /usr/bin/env /usr/local/bin/sudo
            ip tuntap add eth0 mode tap; ip link set eth0 up; ip addr add 192.0.2.2/24 dev eth0
            ip route add default via 192.0.2.1
            PATH=/usr/local/bin:/usr/bin:/usr/sbin BRICKVM_SECCOMP=kill timeout 120 \
              {tests}/../target/venv/bin/python {tests}/firecracker_clients.py {client} {kernel} {folder}",
            folder = folder.display(),
            binary = testbed.command().get_program().display(),
            kernel = testbed.probe_kernel().display(),
        ))?;
        assert!(output.ends_with("done\n"), "{output}");
        Ok(())
    })
}

#[test]
fn firecracker_python_sets_metadata_and_restores_a_snapshot() -> TestResult {
    run("firecracker-python")
}

#[test]
fn pyrecracker_restores_a_diff_snapshot() -> TestResult {
    run("pyrecracker")
}
