//! The VMM's REST API, tested with curl so that none of our own client code is involved.

use std::fs;
use std::process::Command;

use harness::VmmProcess;
use serde_json::{Value, json};
use tests::{TestResult, stdout_of, testbed};

/// Sends `request`, which is a method and a route, and returns the reply's status and body.
fn curl(vm: &VmmProcess, request: &str, body: &str) -> TestResult<(u16, Value)> {
    let (method, route) = request.split_once(' ').ok_or("no route")?;
    let mut curl = Command::new("curl");
    curl.args(["-sS", "-w", "%{http_code}", "-X", method, "--data-raw", body, "--unix-socket"])
        .arg(&vm.socket);
    let reply = stdout_of(curl.arg(format!("http://localhost{route}")).output()?)?;
    let (body, status) = reply.split_at(reply.len() - 3);
    Ok((status.parse()?, if body.is_empty() { Value::Null } else { serde_json::from_str(body)? }))
}

/// Asserts that `request` gets status 400, with a message that contains `cause`.
fn assert_bad_request(vm: &VmmProcess, request: &str, body: &str, cause: &str) -> TestResult {
    let (status, reply) = curl(vm, request, body)?;
    let names_cause =
        reply["fault_message"].as_str().is_some_and(|message| message.contains(cause));
    assert!(status == 400 && names_cause, "{request} {body:.99} gave {status} {reply}");
    Ok(())
}

#[test]
fn a_vm_is_set_up_and_started_as_firecracker_s_clients_do_it() -> TestResult {
    let testbed = testbed()?;
    let (mut vm, disk) = (
        testbed.spawn_vmm_with(testbed.command().args(["--id", "one"]))?,
        testbed.unique_path("a \"disk\", é"),
    );
    fs::write(&disk, [0; 4096])?;
    let instance = |state| json!({ "app_name": "brickvm", "id": "one", "state": state, "vmm_version": "0.1.0" });
    assert_eq!(curl(&vm, "GET /", "")?, (200, instance("Not started")));
    let drive = json!({ "drive_id": "rootfs", "path_on_host": disk, "is_root_device": true, "rate_limiter": {} });
    for (request, body) in [
        (
            "PUT /boot-source",
            json!({ "kernel_image_path": testbed.probe_kernel(), "initrd_path": null }).to_string(),
        ),
        (
            "PUT /machine-config",
            "\u{feff}{ \"vcpu_count\": 2,\r\n \"mem_size_mib\": 64, \"smt\": false }\r\n".into(),
        ),
        ("PATCH /machine-config", r#"{ "mem_size_mib": 16 }"#.into()),
        ("PUT /drives/rootfs", drive.to_string()),
        ("PUT /drives/rootfs", drive.to_string()),
        ("PUT /entropy", "{}".into()),
        ("PUT /actions", r#"{ "action_type": "InstanceStart" }"#.into()),
    ] {
        assert_eq!(curl(&vm, request, &body)?, (204, Value::Null), "{request}");
    }
    vm.console.expect("unknown command: root=/dev/vda")?;
    assert_eq!(curl(&vm, "GET /", "")?, (200, instance("Running")));
    let (_, config) = curl(&vm, "GET /vm/config", "")?;
    assert_eq!(config["machine-config"], curl(&vm, "GET /machine-config", "")?.1);
    assert_eq!(
        [&config["machine-config"]["vcpu_count"], &config["machine-config"]["mem_size_mib"]],
        [2, 16]
    );
    assert_eq!(config["drives"].as_array().map(Vec::len), Some(1));
    assert_eq!(config["drives"][0]["path_on_host"], json!(disk));

    assert_bad_request(&vm, "PUT /entropy", "{}", "after the VM has started")?;
    assert_bad_request(
        &vm,
        "PUT /actions",
        r#"{ "action_type": "InstanceStart" }"#,
        "after the VM has started",
    )?;
    assert_bad_request(
        &vm,
        "PUT /migration/receive",
        r#"{ "listen": "tcp://127.0.0.1:0" }"#,
        "after the VM has started",
    )
}

#[test]
fn a_bad_request_gets_400_and_its_cause_and_changes_nothing() -> TestResult {
    let testbed = testbed()?;
    let vm = testbed.spawn_vmm()?;
    let before = curl(&vm, "GET /vm/config", "")?;
    let (deep, large) = (format!("{{\"unknown\":{}", "[".repeat(20_000)), " ".repeat(60_000));
    for (request, body, cause) in [
        ("GET /pmem", "", "not supported"),
        ("POST /actions", "{}", "not supported"),
        ("PUT /actions", "", "EOF"),
        ("PUT /actions", r#"{"action_type":"InstanceStart"}"#, "set the boot source"),
        ("PUT /actions", r#"{"action_type":"Dance"}"#, "unknown variant `Dance`"),
        ("PUT /entropy", &deep, "unknown field `unknown`"),
        ("PUT /entropy", &large, "51200 bytes"),
        ("PUT /entropy", "{} {}", "trailing"),
        ("PUT /entropy", r#"{"rate_limiter":{"ops":{"size":1}}}"#, "missing field `refill_time`"),
        ("PUT /machine-config", r#"{"vcpu_count":1}"#, "needs both"),
        ("PATCH /machine-config", r#"{"vcpu_count":33}"#, "from 1 to 32"),
        ("PATCH /machine-config", r#"{"mem_size_mib":"1G"}"#, "mem_size_mib: invalid type"),
        ("PATCH /machine-config", r#"{"mem_size_mib":18446744073709551615}"#, "to 4 TiB"),
        ("PATCH /machine-config", r#"{"vcpus":2}"#, "unknown field `vcpus`"),
        ("PATCH /machine-config", r#"{"smt":true,"vcpu_count":3}"#, "1 or even"),
        ("PUT /boot-source", r#"{"kernel_image_path":"."}"#, "not a file"),
        (
            "PUT /drives/a",
            r#"{"drive_id":"b","path_on_host":"x","is_root_device":false}"#,
            "id in the path",
        ),
        ("PUT /drives/%ff", "{}", "UTF-8"),
        (
            "PUT /network-interfaces/a",
            r#"{"iface_id":"a","host_dev_name":"t","guest_mac":"1:2"}"#,
            "MAC address",
        ),
        ("PUT /remote-memory", r#"{"bricks":[],"cache_mib":64}"#, "no brick"),
        ("PUT /remote-memory", r#"{"bricks":["b"],"cache_mib":64}"#, "bricks[0]"),
        ("PUT /remote-memory", r#"{"bricks":["unix:b"],"cache_mib":0}"#, "too small"),
        ("GET /remote-memory", "", "no VM"),
        ("PATCH /vm", r#"{"state":"Paused"}"#, "no VM yet"),
        ("PUT /migration/send", r#"{"destination":"unix:d"}"#, "no VM yet"),
        ("DELETE /migration", "", "no migration"),
    ] {
        assert_bad_request(&vm, request, body, cause)?;
    }
    assert_eq!(curl(&vm, "GET /vm/config", "")?, before);
    Ok(())
}

#[test]
fn the_specification_defines_all_that_it_refers_to() -> TestResult {
    let testbed = testbed()?;
    let (_, specification) = curl(&testbed.spawn_vmm()?, "GET /openapi.json", "")?;
    assert!(specification["paths"]["/migration/send"]["put"]["responses"]["400"].is_object());
    let text = specification.to_string();
    let references: Vec<_> =
        text.split("\"$ref\":\"#").skip(1).filter_map(|rest| rest.split('"').next()).collect();
    assert!(references.len() > 20);
    for reference in references {
        assert!(specification.pointer(reference).is_some(), "{reference}");
    }
    Ok(())
}
