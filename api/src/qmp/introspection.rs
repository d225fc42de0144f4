//! The commands by which a client such as libvirt finds out what brickvm can do. Their answers come from
//! the tables that parse commands, options and devices.

use serde_json::{Value, json};

use super::arguments::Arguments;
use super::error::{QmpError, QmpResult};
use super::monitor::Monitor;
use super::{commands, events};
use crate::qemu::{Driver, GLOBALS, MACHINES, MEMORY_BACKENDS, OPTIONS_WITH_VALUES};

/// The types that are not devices, processors or memory back ends.
const OTHER_TYPES: [&str; 3] = ["kvm-accel", "rng-random", "rng-builtin"];
const CPU_TYPES: [&str; 2] = ["host-x86_64-cpu", "max-x86_64-cpu"];

/// Handles `query-qmp-schema`. It names each command's arguments, but leaves their types open.
pub(super) fn schema(_: &Monitor) -> QmpResult {
    let mut entries = vec![json!({ "name": "any", "meta-type": "builtin", "json-type": "value" })];
    for (name, arguments) in commands::signatures() {
        let members = Vec::from_iter(
            arguments.iter().map(|name| json!({ "name": name, "type": "any", "default": null })),
        );
        let arguments = format!("{name} arguments");
        entries.push(json!({ "name": arguments, "meta-type": "object", "members": members }));
        entries.push(json!({ "name": name, "meta-type": "command", "arg-type": arguments, "ret-type": "any" }));
    }
    entries.extend(
        events::NAMES.map(|name| json!({ "name": name, "meta-type": "event", "arg-type": "any" })),
    );
    Ok(entries.into())
}

/// Handles `query-machines`.
pub(super) fn machines(_: &Monitor) -> QmpResult {
    let describe = |(name, alias)| {
        json!({
            "name": name, "alias": alias, "is-default": alias == "q35", "cpu-max": vmm::MAX_VCPUS,
            "hotpluggable-cpus": false, "numa-mem-supported": false, "deprecated": false, "default-ram-id": "pc.ram",
        })
    };
    Ok(MACHINES.into_iter().map(describe).collect())
}

/// Handles `query-cpu-definitions`. Without an answer, libvirt 9.0 crashes on a domain with a named model.
pub(super) fn cpu_models(_: &Monitor) -> QmpResult {
    let describe = |kind: &str| json!({ "name": kind.split('-').next(), "typename": kind, "static": false, "deprecated": false });
    Ok(CPU_TYPES.into_iter().map(describe).collect())
}

/// Handles `query-command-line-options`.
pub(super) fn options(_: &Monitor) -> QmpResult {
    let describe = |option: &&str| {
        let parameters = if *option == "chardev" {
            json!([{ "name": "fd", "type": "string" }])
        } else {
            json!([])
        };
        json!({ "option": option, "parameters": parameters })
    };
    Ok(OPTIONS_WITH_VALUES.iter().map(describe).collect())
}

/// Returns every type, with its properties.
fn types() -> impl Iterator<Item = (String, Vec<&'static str>)> {
    let globals = GLOBALS
        .into_iter()
        .map(|(name, properties)| (name.into(), properties.iter().map(|(key, _)| *key).collect()));
    let others =
        MEMORY_BACKENDS.into_iter().chain(OTHER_TYPES).map(|name| (name.into(), Vec::new()));
    Driver::all()
        .map(|driver| (driver.name, driver.properties))
        .chain(globals)
        .chain(CPU_TYPES.map(|name| (name.into(), vec!["migratable"])))
        .chain(others)
}

/// Handles `qom-list-types`.
pub(super) fn list_types(_: &Monitor) -> QmpResult {
    Ok(types().map(|(name, _)| json!({ "name": name })).collect())
}

/// Handles `qom-list-properties`. Any type is taken to exist, because libvirt 9.0 crashes otherwise.
pub(super) fn list_object_properties(_: &Monitor, mut arguments: Arguments) -> QmpResult {
    let name: String = arguments.required("typename")?;
    Ok(properties_of(&name).unwrap_or(json!([])))
}

fn properties_of(kind: &str) -> Option<Value> {
    let (_, properties) = types().find(|(known, _)| known == kind)?;
    Some(properties.into_iter().map(|name| json!({ "name": name, "type": "str" })).collect())
}

/// Handles `device-list-properties`.
pub(super) fn list_properties(_: &Monitor, mut arguments: Arguments) -> QmpResult {
    let name: String = arguments.required("typename")?;
    properties_of(&name)
        .ok_or_else(|| QmpError::new("DeviceNotFound", format!("Device '{name}' not found")))
}
