//! The queries on disks. vhost-user drives are left out, because their back ends own the images.

use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};
use vmm::{DeviceId, Drive, Vmm};

use super::arguments::Arguments;
use super::error::QmpResult;
use super::monitor::Monitor;
use super::objects::PERIPHERALS;
use crate::qemu::device_user;

/// The unit of `st_blocks`; see `stat(2)`.
const STAT_BLOCK_SIZE: u64 = 512;

/// A drive, with the names that the client has given to its parts.
struct NamedDrive {
    drive: Drive,
    qdev: String,
    /// The node that the device uses.
    node: String,
    /// The node of the file below that.
    file_node: Option<String>,
}

fn drives(Monitor { vmm, inventory, .. }: &Monitor) -> Vec<NamedDrive> {
    let (config, inventory) = (vmm.config(), inventory.lock());
    let name = |drive: Drive| {
        let id = inventory.id_of(&DeviceId::Drive(drive.id.clone())).unwrap_or(&drive.id);
        let user = device_user(id);
        let node =
            inventory.nodes.used_by(&user).next().map_or(&drive.id, |(name, _)| name).clone();
        let file_node = inventory
            .nodes
            .used_by(&node)
            .find(|(_, node)| node.is_protocol)
            .map(|(name, _)| name.clone());
        NamedDrive { qdev: format!("{PERIPHERALS}/{id}/virtio-backend"), node, file_node, drive }
    };
    config.drives.into_iter().filter(|drive| !drive.vhost_user).map(name).collect()
}

/// Describes the `node` of `drive` as QEMU's `BlockDeviceInfo`.
fn node_info(vmm: &Vmm, drive: &Drive, node: &str) -> Value {
    let per_second = |bucket: vmm::TokenBucket| {
        bucket.size.saturating_mul(1000).checked_div(bucket.refill_ms).unwrap_or(0)
    };
    let file = drive.path.to_string_lossy();
    let format = vmm.drive_format(&drive.id).or(drive.format).unwrap_or_default();
    let image = json!({
        "filename": file,
        "format": format,
        "virtual-size": vmm.drive_size(&drive.id).unwrap_or(0),
        "actual-size": drive.path.metadata().map_or(0, |metadata| metadata.blocks() * STAT_BLOCK_SIZE),
        "dirty-flag": false,
    });
    json!({
        "file": file, "drv": format, "node-name": node, "ro": drive.read_only, "image": image,
        "bps": per_second(drive.limit.bandwidth), "iops": per_second(drive.limit.operations),
        "bps_rd": 0, "bps_wr": 0, "iops_rd": 0, "iops_wr": 0, "write_threshold": 0,
        "backing_file_depth": vmm.backing_depth(&drive.id), "encrypted": false, "detect_zeroes": "off",
        "cache": { "writeback": true, "direct": drive.direct, "no-flush": drive.no_flush },
    })
}

/// Handles `query-block`.
pub(super) fn query(monitor: &Monitor) -> QmpResult {
    let describe = |NamedDrive { drive, qdev, node, .. }| {
        let stall = monitor.vmm.stalled_drives().into_iter().find(|(id, _)| *id == drive.id);
        let io_status =
            stall.map_or("ok", |(_, stall)| if stall.no_space { "nospace" } else { "failed" });
        json!({
            "device": drive.id, "qdev": qdev, "type": "unknown", "io-status": io_status, "locked": false,
            "removable": false, "inserted": node_info(&monitor.vmm, &drive, &node),
        })
    };
    Ok(drives(monitor).into_iter().map(describe).collect())
}

/// Handles `query-named-block-nodes`, for the nodes that devices use.
pub(super) fn query_nodes(monitor: &Monitor, _: Arguments) -> QmpResult {
    let mut nodes = Vec::new();
    for NamedDrive { drive, node, file_node, .. } in drives(monitor) {
        nodes.push(node_info(&monitor.vmm, &drive, &node));
        nodes.extend(file_node.map(|name| {
            let mut file = node_info(&monitor.vmm, &drive, &name);
            (file["drv"], file["image"]["format"]) = (json!("file"), json!("file"));
            file["image"]["virtual-size"] =
                drive.path.metadata().map_or(0, |metadata| metadata.len()).into();
            file
        }));
    }
    Ok(nodes.into())
}

/// Handles `query-blockstats`.
pub(super) fn query_statistics(monitor: &Monitor, _: Arguments) -> QmpResult {
    let describe = |NamedDrive { drive, qdev, node, .. }| {
        let (counters, mut stats) = (monitor.vmm.drive_counters(&drive.id), json!({}));
        for (kind, counters) in
            [("rd", counters.reads), ("wr", counters.writes), ("flush", counters.flushes)]
        {
            stats[format!("{kind}_operations")] = counters.operations.into();
            stats[format!("{kind}_total_time_ns")] =
                u64::try_from(counters.time.as_nanos()).unwrap_or(u64::MAX).into();
        }
        (stats["rd_bytes"], stats["wr_bytes"]) =
            (counters.reads.bytes.into(), counters.writes.bytes.into());
        json!({ "device": drive.id, "qdev": qdev, "node-name": node, "stats": stats })
    };
    Ok(drives(monitor).into_iter().map(describe).collect())
}
