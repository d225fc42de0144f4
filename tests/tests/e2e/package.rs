//! The Debian package that `scripts/package` builds.

use std::path::Path;
use std::process::Command;

use harness::{Testbed, Transport};
use tests::{TestResult, brickvm, sh, stdout_of, testbed};
use vmm::Mode;

#[test]
fn the_unpacked_package_has_its_manual_and_boots_migrates_and_measures() -> TestResult {
    let (built, checkout) = (testbed()?, Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    let package = stdout_of(
        Command::new(checkout.join("scripts/package"))
            .arg(built.command().get_program())
            .output()?,
    )?;
    let root = built.unique_path("root");
    stdout_of(
        Command::new("dpkg-deb")
            .arg("--extract")
            .arg(checkout.join(package.trim()))
            .arg(&root)
            .output()?,
    )?;
    sh(&format!(
        "cd {}; ls usr/bin/brickvm-compute lib/systemd/system/brickvm-agent.service lib/udev/rules.d/60-brickvm.rules
         zgrep -q replicas usr/share/man/man1/brickvm-rack-create.1.gz
         bash -ec '. usr/share/bash-completion/completions/brickvm; complete -p brickvm'",
        root.display()
    ))?;

    let testbed = Testbed::new(root.join("usr/bin/brickvm"))?;
    let brick = testbed.spawn_brick(Transport::Tcp, 128)?;
    let (mut source, mut destination) =
        (testbed.spawn_probe_vm(32, &[&brick.url], 8)?, testbed.spawn_vmm()?);
    source.probe().fill()?;
    source.migrate(&destination.listen()?, Mode::Auto)?;
    destination.probe().verify()?;
    assert!(
        brickvm(&testbed, "bench faults --memory 64M --cache 8M --faults 1000")?.contains("floor")
    );
    Ok(())
}
