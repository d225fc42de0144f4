//! The Debian package.

use std::path::Path;
use std::process::Command;

use harness::{Site, Transport};
use tests::{Outcome, brickvm, site, text_of};
use vmm::Mode;

use crate::linux::sh;

#[test]
fn unpacked_elsewhere_it_has_its_manual_and_boots_migrates_and_measures() -> Outcome {
    let (built, checkout) = (site()?, Path::new(env!("CARGO_MANIFEST_DIR")).join(".."));
    let package = text_of(
        Command::new(checkout.join("scripts/package"))
            .arg(built.command().get_program())
            .output()?,
    )?;
    let root = built.path("root");
    text_of(
        Command::new("dpkg-deb")
            .arg("--extract")
            .arg(checkout.join(package.trim()))
            .arg(&root)
            .output()?,
    )?;
    sh(&format!(
        "cd {}; ls lib/systemd/system/brickvm-agent.service lib/udev/rules.d/60-brickvm.rules
         zgrep -q replicas usr/share/man/man1/brickvm-rack-create.1.gz
         bash -ec '. usr/share/bash-completion/completions/brickvm; complete -p brickvm'",
        root.display()
    ))?;

    let site = Site::new(root.join("usr/bin/brickvm"))?;
    let brick = site.brick(Transport::Tcp, 128)?;
    let (mut source, mut destination) = (site.probe_vm(32, &[&brick.url], 8)?, site.vmm()?);
    source.probe().fill()?;
    source.migrate(&destination.listen()?, Mode::Auto)?;
    destination.probe().verify()?;
    assert!(
        brickvm(&site, "bench faults --memory 64M --cache 8M --faults 1000")?.contains("floor")
    );
    Ok(())
}
