//! Feeds random and damaged requests to the QMP session of a real VM.

use std::fs::File;
use std::io::{Seek, Write};

use fuzz_support::mutator::{self, Rng, damage, edge};
use serde_json::{Value, json};
use vmm::{Balloon, BootSource, Console, RunState, Settings};

use super::*;

fn random_value(random: &mut Rng) -> Value {
    match random.u8(..8) {
        0 => random.bool().into(),
        1 => {
            json!([{ "capability": random.choice(["events", "postcopy-ram", ""]), "state": random_value(random) }])
        }
        2 => "unix:/nonexistent/socket".into(),
        3 => edge(random).cast_signed().into(),
        _ => edge(random).into(),
    }
}

fn random_request(random: &mut Rng) -> Vec<u8> {
    let name = random.choice(Vec::from_iter(commands::names().filter(|name| *name != "quit")));
    let mut request = json!({ "execute": name, "id": random_value(random), "arguments": {} });
    let keys = [
        "value",
        "uri",
        "detach",
        "downtime-limit",
        "max-bandwidth",
        "capabilities",
        "enable",
        "id",
        "driver",
        "node-name",
        "path",
        "typename",
        "fdname",
    ];
    (0..random.u8(..3)).for_each(|_| {
        request["arguments"][keys[random.usize(..keys.len())]] = random_value(random)
    });
    let text = format!("{request}\n").into_bytes();
    if random.u8(..4) == 0 { damage(random, &text) } else { text }
}

#[test]
fn no_request_makes_a_session_panic_or_ends_the_vm() {
    let folder = tempfile::tempdir().unwrap();
    let null = || File::options().read(true).write(true).open("/dev/null").unwrap();
    let vmm = Arc::new(Vmm::new(Settings::default(), Console::new(null(), null()).unwrap()));
    let mut boot = BootSource::default();
    boot.kernel = images::Probe::install(folder.path()).unwrap();
    vmm.configure(|config| {
        config.boot = Some(boot);
        config.memory_mib = 16;
        config.resizing.balloon = Some(Balloon::default());
    })
    .unwrap();
    vmm.start_paused().unwrap();
    let monitor = Monitor::new(vmm.clone(), None, Inventory::default()).unwrap();
    mutator::rounds(200, |random| {
        let mut input = tempfile::tempfile().unwrap();
        input.write_all(br#"{"execute":"qmp_capabilities"}"#).unwrap();
        (0..20).for_each(|_| input.write_all(&random_request(random)).unwrap());
        input.rewind().unwrap();
        session::run(&monitor, input, null());
        assert_ne!(vmm.state(), RunState::Idle);
    });
}
