//! Compatibility with Firecracker: its arguments, its configuration file, and the client library
//! `fctools`.

use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use fctools::process_spawner::DirectProcessSpawner;
use fctools::runtime::tokio::TokioRuntime;
use fctools::vm::Vm;
use fctools::vm::api::VmApi;
use fctools::vm::configuration::{InitMethod, VmConfiguration, VmConfigurationData};
use fctools::vm::models::{
    BalloonDevice, BootSource, CreateSnapshot, Drive, EntropyDevice, LoggerSystem,
    MachineConfiguration, MetricsSystem, NetworkInterface, RateLimiter, TokenBucket,
    UpdateBalloonDevice, UpdateDrive, UpdateNetworkInterface, VsockDevice,
};
use fctools::vm::shutdown::{VmShutdownAction, VmShutdownMethod};
use fctools::vm::snapshot::PrepareVmFromSnapshotOptions;
use fctools::vmm::arguments::{VmmApiSocket, VmmArguments};
use fctools::vmm::executor::unrestricted::UnrestrictedVmmExecutor;
use fctools::vmm::installation::VmmInstallation;
use fctools::vmm::ownership::VmmOwnershipModel;
use fctools::vmm::resource::system::ResourceSystem;
use fctools::vmm::resource::{CreatedResourceType, MovedResourceType, ResourceType};
use harness::{Testbed, Transport};
use images::{Console, SmallGuest};
use serde_json::{Value, json};
use tests::{TestResult, assert_refused, brickvm, eventually, in_default_lab, sh, testbed};

const TIMEOUT: Duration = Duration::from_secs(300);

#[test]
fn a_configuration_file_starts_a_vm_whose_memory_comes_from_the_environment() -> TestResult {
    let testbed = testbed()?;
    let [file, log, metrics, disk, serial] =
        ["vm.json", "log", "metrics", "disk", "serial"].map(|name| testbed.unique_path(name));
    let brick = testbed.spawn_brick(Transport::Tcp, 128)?;
    fs::write(&disk, [0; 4096])?;
    let config = json!({
        "boot-source": { "kernel_image_path": testbed.probe_kernel(), "boot_args": "", "initrd_path": null },
        "drives": [{ "drive_id": "d", "path_on_host": disk, "is_root_device": false, "partuuid": null, "cache_type": "Unsafe",
            "is_read_only": false, "io_engine": "Async", "rate_limiter": { "ops": { "size": 9, "refill_time": 100 } }, "socket": null }],
        "machine-config": { "vcpu_count": 1, "mem_size_mib": 64, "smt": false, "track_dirty_pages": false, "huge_pages": "None" },
        "cpu-config": null, "balloon": null, "network-interfaces": [], "vsock": null, "logger": null, "metrics": null,
        "mmds-config": null, "entropy": null, "pmem": [], "memory-hotplug": null,
    });
    fs::write(&file, format!("\u{feff}{config:#}").replace('\n', "\r\n"))?;
    let mut command = testbed.command();
    command
        .env("BRICKVM_BRICKS", brick.url.to_string())
        .args("--id seven --no-seccomp --level debug --show-level".split(' '));
    let mut vm = testbed.spawn_vmm_with(
        command
            .arg("--config-file")
            .arg(&file)
            .arg("--log-path")
            .arg(&log)
            .arg("--metrics-path")
            .arg(&metrics),
    )?;
    vm.probe().wait_until_ready()?;
    vm.probe().fill()?;
    vm.put_action("FlushMetrics")?;
    let line: Value = serde_json::from_str(&fs::read_to_string(&metrics)?)?;
    assert!(
        line["remote_memory"]["cache_mib"] == 16
            && line["remote_memory"]["pages_evicted"].as_u64() > Some(0),
        "{line}"
    );
    assert!(fs::read_to_string(&log)?.contains("[seven:main:INFO]") && vm.process.log().is_empty());
    for (route, body) in [
        ("/logger", json!({})),
        ("/serial", json!({})),
        ("/vsock", json!({ "guest_cid": 3, "uds_path": "v" })),
    ] {
        assert_refused(vm.api.put(route, body), &["after the VM has started"]);
    }

    // The exported configuration starts the same VM again.
    let mut exported: Value = vm.api.get("/vm/config")?;
    assert_eq!(exported["drives"][0]["rate_limiter"]["ops"]["size"], 9);
    assert!(vm.process.terminate()?.success());
    exported["serial-config"] = json!({ "serial_out_path": serial });
    exported["boot-source"]["boot_args"] = "fill; verify; reboot".into();
    fs::write(&file, exported.to_string())?;
    assert_eq!(brickvm(&testbed, &format!("--no-api --config-file {}", file.display()))?, "");
    assert_eq!(fs::read_to_string(serial)?.matches("ok ").count(), 2);

    for (key, value, cause) in [
        ("mmds-config", json!({ "network_interfaces": ["gone"] }), "gone"),
        ("drivers", json!([]), "unknown field `drivers`"),
        ("drives", json!([{}]), "drives[0]"),
    ] {
        let mut wrong = config.clone();
        wrong[key] = value;
        fs::write(&file, wrong.to_string())?;
        assert_refused(
            brickvm(&testbed, &format!("--no-api --config-file {}", file.display())),
            &["vm.json", cause],
        );
    }
    for option in ["--boot-timer", "--seccomp-filter=f"] {
        assert_refused(
            brickvm(&testbed, option),
            &["exit status: 2", &option[..9], "not supported"],
        );
    }
    Ok(())
}

#[test]
fn fuzzing_by_a_guest_of_its_devices_harms_nothing_else() -> TestResult {
    let (testbed, disk) = (testbed()?, tempfile::NamedTempFile::new()?);
    disk.as_file().set_len(1 << 20)?;
    let mut vm = testbed.spawn_vmm()?;
    vm.api.put(
        "/drives/d",
        json!({ "drive_id": "d", "path_on_host": disk.path(), "is_root_device": false }),
    )?;
    vm.api.put("/entropy", json!({}))?;
    vm.api.put("/vsock", json!({ "guest_cid": 3, "uds_path": testbed.unique_path("vsock") }))?;
    vm.api.put("/elastic-memory", json!({ "guaranteed_mib": 16, "max_mib": 512 }))?;
    vm.boot_probe(&testbed, 16, &[], 0)?;
    vm.probe().fill()?;
    fuzz_support::mutator::rounds(tests::size(3, 100), |random| {
        vm.probe().garble(random.u32(..).into(), 500).unwrap();
        let next = testbed.spawn_vmm().unwrap();
        vm.migrate(&next.listen().unwrap(), vmm::Mode::Auto).unwrap();
        assert!(
            vm.process.log().lines().count() < 30
                && vm.process.log().contains("stops until the guest resets it")
        );
        vm = next;
        vm.probe().verify().unwrap();
    });
    assert_eq!(disk.as_file().metadata()?.len(), 1 << 20);
    Ok(())
}

/// Writes a script for `fctools` to run in Firecracker's place. Returns its path, and the console
/// of whichever VMM it has started.
fn firecracker_wrapper(testbed: &Testbed) -> TestResult<(PathBuf, Console)> {
    let [program, input, output] =
        ["firecracker", "input", "output"].map(|name| testbed.unique_path(name));
    let [binary, input, output] = [Path::new(testbed.command().get_program()), &input, &output]
        .map(|path| path.display().to_string());
    sh(&format!("mkfifo {input} {output}"))?;
    fs::write(
        &program,
        format!(
            "#!/bin/sh\nBRICKVM_CACHE_SIZE=96M exec {binary} \"$@\" --timeout 2min <{input} >{output}\n"
        ),
    )?;
    fs::set_permissions(&program, Permissions::from_mode(0o755))?;
    let open = |path| File::options().read(true).write(true).open(path);
    Ok((program, Console::new(open(input)?, open(output)?)))
}

/// Connects to the guest's vsock `port` through the Unix socket at `path`, with Firecracker's
/// `CONNECT` handshake.
fn connect_vsock(path: &Path, port: u32) -> TestResult<UnixStream> {
    let (mut stream, mut line) = (UnixStream::connect(path)?, Vec::new());
    stream.set_read_timeout(Some(TIMEOUT))?;
    writeln!(stream, "CONNECT {port}")?;
    while !line.ends_with(b"\n") {
        let mut byte = [0];
        stream.read_exact(&mut byte)?;
        line.extend(byte);
    }
    assert!(line.starts_with(b"OK "));
    Ok(stream)
}

/// Asserts that the guest echoes 1 MiB, which is more than either side's vsock credit.
fn assert_echoes(mut stream: &UnixStream) -> TestResult {
    let (mut sent, mut echo, mut sender) = (vec![0; 1 << 20], vec![0; 1 << 20], stream);
    fastrand::Rng::with_seed(1).fill(&mut sent);
    thread::scope(|scope| {
        scope.spawn(|| sender.write_all(&sent));
        stream.read_exact(&mut echo)
    })?;
    assert!(echo == sent);
    Ok(())
}

/// Returns a rate limiter that allows `operations` in an hour, or any number if that is 0.
fn limiter(operations: u64) -> Option<RateLimiter> {
    let bucket = |size| TokenBucket { size, one_time_burst: None, refill_time: 3_600_000 };
    Some(RateLimiter { bandwidth: bucket(0), ops: bucket(operations) })
}

/// Boots Linux through `fctools`, uses each device, restores a snapshot, and shuts down.
async fn drive_with_fctools(testbed: Testbed) -> TestResult {
    let (guest, (program, mut console)) = (SmallGuest::get()?, firecracker_wrapper(&testbed)?);
    let [disk, vsock, metrics] = ["disk", "vsock", "metrics"].map(|name| testbed.unique_path(name));
    sh(&format!(
        "truncate -s 1M {}; ip tuntap add tap0 mode tap; ip addr add 10.0.0.1/24 dev tap0; ip link set tap0 up",
        disk.display()
    ))?;
    let mut resources =
        ResourceSystem::new(DirectProcessSpawner, TokioRuntime, VmmOwnershipModel::Shared);
    let (given, created) = (
        ResourceType::Moved(MovedResourceType::Copied),
        ResourceType::Created(CreatedResourceType::File),
    );
    let block = resources.create_resource(&disk, given)?;
    let data = VmConfigurationData {
        boot_source: BootSource {
            kernel_image: resources.create_resource(guest.vmlinux, given)?,
            initrd: Some(resources.create_resource(guest.initrd, given)?),
            boot_args: Some("console=ttyS0 quiet noapic reboot=k panic=1 pci=off i8042.noaux i8042.nomux i8042.dumbkbd".into()),
        },
        drives: vec![Drive {
            drive_id: "d".into(), is_root_device: false, cache_type: None, partuuid: None, is_read_only: None,
            block: Some(block.clone()), rate_limiter: None, io_engine: None, socket: None,
        }],
        pmem_devices: Vec::new(),
        machine_configuration: MachineConfiguration { vcpu_count: 1, mem_size_mib: 160, smt: None, track_dirty_pages: None, huge_pages: None },
        cpu_template: None,
        network_interfaces: vec![NetworkInterface {
            iface_id: "e".into(), host_dev_name: "tap0".into(), guest_mac: None, rx_rate_limiter: None, tx_rate_limiter: None,
        }],
        balloon_device: Some(BalloonDevice { amount_mib: 0, deflate_on_oom: true, stats_polling_interval_s: Some(1), free_page_reporting: None }),
        vsock_device: Some(VsockDevice { guest_cid: 7, uds: resources.create_resource(&vsock, ResourceType::Produced)? }),
        logger_system: Some(LoggerSystem {
            logs: Some(resources.create_resource(testbed.unique_path("log"), created)?), level: None, show_level: None, show_log_origin: None, module: None,
        }),
        metrics_system: Some(MetricsSystem { metrics: resources.create_resource(&metrics, created)? }),
        memory_hotplug_configuration: None,
        mmds_configuration: None,
        entropy_device: Some(EntropyDevice { rate_limiter: None }),
    };
    let executor = || {
        UnrestrictedVmmExecutor::new(VmmArguments::new(VmmApiSocket::Enabled(
            testbed.unique_path("api"),
        )))
    };
    let (installation, configuration) = (
        VmmInstallation::new(&program, &program, &program),
        VmConfiguration::New { init_method: InitMethod::ViaApiCalls, data },
    );
    let mut vm = Vm::prepare(executor(), resources, installation, configuration).await?;
    vm.start(TIMEOUT).await?;
    console.expect(SmallGuest::PROMPT)?;
    assert_eq!(console.shell("ls /sys/bus/pci/devices | wc -l; ls /sys/bus/virtio/devices | wc -l; head -c 9 /dev/hwrng | wc -c")?, "0\n5\n9");
    vm.update_balloon_device(UpdateBalloonDevice { amount_mib: 8 }).await?;
    while vm.get_balloon_statistics().await?.actual_mib < 8 {
        thread::sleep(Duration::from_millis(100));
    }
    vm.flush_metrics().await?;
    assert!(fs::read_to_string(&metrics)?.contains("\"cache_mib\":96"));

    File::options().write(true).open(&disk)?.set_len(2 << 20)?;
    let drive = |block, rate_limiter| UpdateDrive { drive_id: "d".into(), block, rate_limiter };
    vm.update_drive(drive(Some(block), None)).await?;
    console.shell("until [ $(cat /sys/block/vda/size) = 4096 ]; do sleep 1; done")?;
    console.shell("head -c 4096 /dev/zero | tr '\\0' x >/tmp/x")?;

    // A bucket that takes an hour to refill holds the guest up until it is replaced.
    vm.update_drive(drive(None, limiter(3))).await?;
    let writes =
        "for page in 0 1 2 3 4; do dd if=/tmp/x of=/dev/vda bs=4096 seek=$page conv=fsync; done";
    console.shell(&format!("(({writes}; : >/tmp/done) 2>/dev/null &)"))?;
    let written =
        || fs::read(&disk).map(|all| all.iter().filter(|byte| **byte == b'x').count() / 4096);
    eventually("a write, a flush and a write are served", || Ok(written()? >= 2))?;
    console.shell("sleep 2")?;
    assert_eq!(written()?, 2);
    vm.update_drive(drive(None, limiter(0))).await?;
    console.shell("until [ -e /tmp/done ]; do sleep 1; done; ip addr add 10.0.0.2/24 dev eth0; ip link set eth0 up")?;
    let nic_update = |operations| UpdateNetworkInterface {
        iface_id: "e".into(),
        rx_rate_limiter: None,
        tx_rate_limiter: limiter(operations),
    };
    console.shell("ping -c 1 -W 60 10.0.0.1")?;
    vm.update_network_interface(nic_update(1)).await?;
    console.shell("ping -c 1 -W 2 10.0.0.1; ! ping -c 1 -W 2 10.0.0.1")?;
    vm.update_network_interface(nic_update(0)).await?;
    console.shell("ping -c 1 -W 60 10.0.0.1")?;

    let host = UnixListener::bind(format!("{}_99", vsock.display()))?;
    let server = thread::spawn(move || {
        let ((mut stream, _), mut text) = (host.accept()?, String::new());
        stream.read_to_string(&mut text)?;
        stream.write_all(text.to_uppercase().as_bytes())
    });
    assert_eq!(
        console.shell("echo hello | /vsock call 99 && ! /vsock call 98 </dev/null 2>/dev/null")?,
        "HELLO"
    );
    server.join().expect("the thread does not panic")?;
    console.shell(
        "(/vsock echo 52 >/tmp/echo &); until grep -q listening /tmp/echo; do sleep 1; done",
    )?;
    assert!(connect_vsock(&vsock, 53).is_err());
    let stream = connect_vsock(&vsock, 52)?;
    assert_echoes(&stream)?;
    vm.pause().await?;
    vm.resume().await?;
    assert_echoes(&stream)?;

    vm.pause().await?;
    let mut produce = |name| {
        vm.get_resource_system_mut()
            .create_resource(testbed.unique_path(name), ResourceType::Produced)
    };
    let (snapshot, mem_file) = (produce("state")?, produce("memory")?);
    let snapshot =
        vm.create_snapshot(CreateSnapshot { snapshot_type: None, snapshot, mem_file }).await?;
    let stop = |method| [VmShutdownAction { method, timeout: Some(TIMEOUT), graceful: true }];
    vm.shutdown(stop(VmShutdownMethod::Kill)).await?;
    let options = PrepareVmFromSnapshotOptions {
        executor: executor(),
        process_spawner: DirectProcessSpawner,
        runtime: TokioRuntime,
        moved_resource_type: MovedResourceType::Copied,
        ownership_model: VmmOwnershipModel::Shared,
        track_dirty_pages: None,
        resume_vm: Some(true),
        network_overrides: Vec::new(),
    };
    let mut restored = snapshot.prepare_vm(&mut vm, options).await?;
    restored.start(TIMEOUT).await?;
    // The stream that was open has ended, and the listener has not.
    console.shell("until grep -q ended /tmp/echo; do sleep 1; done; ping -c 1 -W 60 10.0.0.1")?;
    let stream = connect_vsock(&vsock, 52)?;
    assert_echoes(&stream)?;
    stream.shutdown(Shutdown::Write)?;
    assert_eq!((&stream).read(&mut [0])?, 0);
    assert_eq!(console.shell("head -c 3 /dev/vda")?, "xxx");
    assert!(restored.shutdown(stop(VmShutdownMethod::CtrlAltDel)).await?.is_fully_graceful());
    console.expect("Restarting system")?;
    Ok(())
}

#[test]
fn fctools_boots_debian_s_kernel_without_pci_and_saves_restores_and_stops_it() -> TestResult {
    in_default_lab(|testbed| {
        tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()?
            .block_on(drive_with_fctools(testbed))
    })
}
