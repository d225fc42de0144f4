//! The part of QEMU's object model that clients use: the list of devices, and the balloon's statistics.

use std::num::NonZeroU16;

use serde_json::{Map, Value, json};

use super::arguments::Arguments;
use super::error::{QmpError, QmpResult};
use super::monitor::Monitor;
use crate::qemu::STATISTICS_OFF;

/// The object whose children are the devices that have an id.
pub(super) const PERIPHERALS: &str = "/machine/peripheral";
const INTERVAL: &str = "guest-stats-polling-interval";
const STATISTICS: &str = "guest-stats";

/// Returns the properties of the device at `path`.
fn properties(monitor: &Monitor, path: &str) -> Result<&'static [&'static str], QmpError> {
    let id = path.strip_prefix(PERIPHERALS).and_then(|rest| rest.strip_prefix('/')).unwrap_or(path);
    match monitor.inventory.lock().peripherals.get(id) {
        Some(device) if device.driver.starts_with("virtio-balloon") => Ok(&[INTERVAL, STATISTICS]),
        Some(_) => Ok(&[]),
        None => Err(QmpError::new("DeviceNotFound", format!("Device '{path}' not found"))),
    }
}

/// Takes the arguments `path` and `property`, and returns the latter if the device has it.
fn take_property(monitor: &Monitor, arguments: &mut Arguments) -> Result<&'static str, QmpError> {
    let (path, name): (String, String) =
        (arguments.required("path")?, arguments.required("property")?);
    let found = properties(monitor, &path)?.iter().find(|known| **known == name);
    found.copied().ok_or_else(|| QmpError::generic(format!("Property '{name}' not found")))
}

/// Handles `qom-list`.
pub(super) fn list(monitor: &Monitor, mut arguments: Arguments) -> QmpResult {
    let path: String = arguments.required("path")?;
    if path != PERIPHERALS {
        return Ok(properties(monitor, &path)?
            .iter()
            .map(|name| json!({ "name": name, "type": "any" }))
            .collect());
    }
    let devices = &monitor.inventory.lock().peripherals;
    Ok(devices
        .iter()
        .map(|(id, device)| json!({ "name": id, "type": format!("child<{}>", device.driver) }))
        .collect())
}

/// Handles `qom-get`. A statistic that the guest has not reported is left out.
pub(super) fn get(monitor: &Monitor, mut arguments: Arguments) -> QmpResult {
    if take_property(monitor, &mut arguments)? == INTERVAL {
        let seconds =
            monitor.vmm.config().resizing.balloon.map(|balloon| balloon.statistics_interval_s);
        return Ok(seconds.filter(|seconds| *seconds != STATISTICS_OFF).unwrap_or(0).into());
    }
    let guest = monitor.vmm.balloon()?.statistics;
    let all = [
        ("swap-in", guest.swap_in),
        ("swap-out", guest.swap_out),
        ("major-faults", guest.major_faults),
        ("minor-faults", guest.minor_faults),
        ("free-memory", guest.free_memory),
        ("total-memory", guest.total_memory),
        ("available-memory", guest.available_memory),
        ("disk-caches", guest.disk_caches),
        ("htlb-pgalloc", guest.hugetlb_allocations),
        ("htlb-pgfail", guest.hugetlb_failures),
    ];
    let known = all
        .into_iter()
        .filter_map(|(name, value)| Some((format!("stat-{name}"), Value::from(value?))));
    Ok(json!({ "stats": Map::from_iter(known) }))
}

/// Handles `qom-set`.
pub(super) fn set(monitor: &Monitor, mut arguments: Arguments) -> Result<(), QmpError> {
    if take_property(monitor, &mut arguments)? != INTERVAL {
        return Err(QmpError::generic(format!("Property '{STATISTICS}' is not writable")));
    }
    let seconds = NonZeroU16::new(arguments.required("value")?);
    Ok(monitor.vmm.set_statistics_interval(seconds.map_or(STATISTICS_OFF, NonZeroU16::get))?)
}
