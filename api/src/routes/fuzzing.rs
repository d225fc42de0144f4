//! The fuzz target for the bodies of REST requests, and for `--config-file`.

#![allow(clippy::unwrap_used, reason = "a panic is how a fuzz target fails")]

use axum::extract::State;
use rest::parse_json;

use super::{
    devices, instance, log_and_metrics, machine, memory, migration, resizing, snapshot, vm_config,
};
use crate::fuzzing::idle_vmm;
use crate::handler::{JsonBody, SharedVmm};

/// Treats each line of `data` as a request to one VMM: a word that picks the route, a space, and a
/// body.
pub fn rest_body(data: &[u8]) {
    let vmm = State(idle_vmm());
    tokio::runtime::Builder::new_current_thread().build().unwrap().block_on(async {
        for line in data.split(|byte| *byte == b'\n') {
            let mut parts = line.splitn(2, |byte| *byte == b' ');
            if let (Some(route), Some(body)) = (parts.next(), parts.next()) {
                request(&vmm, route, body).await;
            }
        }
        serde_json::to_vec(&vm_config::export_config(vmm).await.0).unwrap();
    });
}

/// Parses `body`, and passes it to the handler of `route` unless it could name a file or a host.
async fn request(vmm: &SharedVmm, route: &[u8], body: &[u8]) {
    macro_rules! handle {
        ($handler:path) => {
            if let Ok(body) = parse_json(body) {
                let _ = $handler(vmm.clone(), JsonBody(body)).await;
            }
        };
    }
    macro_rules! parse {
        ($($body:ty),+) => {{ $(let _ = parse_json::<$body>(body);)+ }};
    }
    match route {
        b"put-machine" => handle!(machine::put_machine),
        b"patch-machine" => handle!(machine::patch_machine),
        b"put-cloud-init" => handle!(machine::put_cloud_init),
        b"put-entropy" => handle!(devices::put_entropy),
        b"put-elastic" => handle!(resizing::put_elastic),
        b"patch-elastic" => handle!(resizing::patch_elastic),
        b"put-balloon" => handle!(resizing::put_balloon),
        b"patch-balloon" => handle!(resizing::patch_balloon),
        b"patch-statistics" => handle!(resizing::patch_statistics),
        b"put-hotplug" => handle!(resizing::put_hotplug),
        b"patch-hotplug" => handle!(resizing::patch_hotplug),
        // The file holds the bodies of all other `PUT` routes that configure a VM.
        b"config-file" => parse!(vm_config::FullVmConfiguration),
        b"device" => parse!(devices::PartialDrive, devices::PartialNetworkInterface),
        b"instance" => parse!(instance::InstanceAction, instance::Vm, log_and_metrics::Metrics),
        b"memory" => parse!(vmm::RemoteMemoryChange, memory::Trace),
        b"migration" => parse!(vmm::MigrationRequest, migration::Reception, migration::Resolution),
        b"snapshot" => parse!(snapshot::SnapshotCreateParams, snapshot::SnapshotLoadParams),
        _ => {}
    }
}
