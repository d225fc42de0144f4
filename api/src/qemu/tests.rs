//! Tests of the QEMU command line's parser.

use disk_path::DiskFormat;
use vmm::{Access, OnReboot};

use super::*;

fn parse(text: &str) -> Result<CommandLine> {
    CommandLine::parse(text.split_whitespace().map(OsString::from))
}

/// Parses `text` with a `-kernel` in front, and panics if that fails.
fn boot(text: &str) -> CommandLine {
    parse(&format!("-kernel /k {text}")).unwrap_or_else(|error| panic!("{text}: {error}"))
}

#[test]
fn equivalent_qemu_spellings_parse_alike() {
    for text in ["-m 1024", "-m 1G", "-m size=1G", "--m 1g", "-m 2 -m 1024M", "-m 1048576k,slots=2"]
    {
        assert_eq!(boot(text).config.memory_mib, 1024, "{text}");
    }
    for text in ["-smp 4", "-smp cpus=4", "-smp 4,sockets=1,cores=4,threads=1", "-smp cores=4"] {
        assert_eq!(boot(text).config.vcpus, 4, "{text}");
    }
    for text in [
        "-M q35",
        "-machine type=pc,accel=kvm:tcg",
        "-M microvm,rtc=on -accel kvm -cpu host",
        "-M pc-q35-7.2,usb=off -enable-kvm",
    ] {
        assert_eq!(boot(text).config.on_reboot, OnReboot::Restart);
    }
    let listener = Chardev::Server { url: Endpoint::Unix("/a,b".into()), wait: false };
    for text in [
        "-qmp unix:/a,,b,server,nowait",
        "-qmp unix:/a,,b,server=on,wait=off",
        "-chardev socket,id=m,path=/a,,b,server=yes,wait=no -mon chardev=m,mode=control",
        "-chardev socket,id=m,path=/a,,b,server,nowait -qmp chardev:m",
    ] {
        assert_eq!(boot(text).monitors, std::slice::from_ref(&listener), "{text}");
    }
    assert_eq!(
        [boot("").serial, boot("-nographic").serial, boot("-nographic -serial null").serial],
        [Chardev::Null, Chardev::Stdio, Chardev::Null]
    );
    assert_eq!(parse("-incoming defer").unwrap().origin, Origin::Deferred);
    assert_eq!(
        boot("-incoming tcp::44").origin,
        Origin::Incoming(Endpoint::Tcp("0.0.0.0:44".into()))
    );
    assert_eq!(boot("-name guest=a,,b,debug-threads=on").name.unwrap(), "a,b");
}

#[test]
fn every_way_to_name_a_disk_gives_the_same_drive() {
    for text in [
        "-drive file=/d,format=qcow2,if=virtio,id=d,readonly=on",
        "-device virtio-blk-pci,drive=d -drive if=none,id=d,file=/d,format=qcow2,readonly",
        "-blockdev file,node-name=f,filename=/d -blockdev qcow2,node-name=d,file=f,read-only=on -device virtio-blk,drive=d",
        "-blockdev driver=qcow2,node-name=d,read-only=on,file.driver=file,file.filename=/d -device virtio-blk-device,drive=d",
        r#"-blockdev {"driver":"qcow2","node-name":"d","read-only":true,"file":{"driver":"file","filename":"/d"}} -device {"driver":"virtio-blk-pci","drive":"d"}"#,
    ] {
        let config = boot(text).config;
        let [drive] = &config.drives[..] else { panic!("{text}") };
        assert_eq!(
            (&*drive.id, drive.path.to_str(), drive.format, drive.read_only),
            ("d", Some("/d"), Some(DiskFormat::Qcow2), true)
        );
        assert_eq!(config.mmio, text.contains("blk-device"));
    }
    let path = |server| {
        boot(&format!("-blockdev nbd,node-name=d,{server} -device virtio-blk,drive=d"))
            .config
            .drives
            .remove(0)
            .path
    };
    assert_eq!(
        path("server.type=inet,server.host=h,server.port=9,export=e").to_str(),
        Some("nbd://h:9/e")
    );
    assert_eq!(path("server.type=unix,server.path=/s").to_str(), Some("nbd+unix:///?socket=%2Fs"));
}

#[test]
fn maxmem_makes_the_vm_elastic_unless_it_has_virtio_mem() {
    let config = boot("-m 256,maxmem=2G -object memory-backend-brick,id=m,brick=unix:/a,brick=unix:/b,access=direct").config;
    let remote = config.remote_memory.unwrap();
    assert_eq!(
        (config.resizing.elastic.unwrap().max_mib, remote.bricks.len(), remote.access),
        (2048, 2, Access::Direct)
    );
    let text = "-m 256,maxmem=2G -object memory-backend-ram,id=v,size=1G -device virtio-mem-pci,memdev=v,requested-size=64M";
    let resizing = boot(text).config.resizing;
    assert!(resizing.elastic.is_none() && resizing.hotplug.unwrap().requested_mib == 64);
}

#[test]
fn firmware_and_the_boot_order_follow_qemu_s_rules() {
    let disks = "-cdrom /c -drive file=/d,if=virtio,cache=none";
    let config = parse(&format!("{disks} -boot dc")).unwrap().config;
    assert!(config.firmware.unwrap().code.ends_with("bios-256k.bin"));
    let drives = config.drives.iter().map(|drive| {
        (drive.path.to_str().unwrap(), drive.read_only, drive.direct, drive.boot_index)
    });
    assert_eq!(
        Vec::from_iter(drives),
        [("/d", false, true, Some(1)), ("/c", true, false, Some(0))]
    );
    for flashes in [
        "-drive if=pflash,format=raw,readonly=on,file=/code -drive if=pflash,format=raw,file=/vars",
        "-drive if=pflash,unit=1,file=/vars -drive if=pflash,unit=0,readonly=on,file=/code",
        "-blockdev file,node-name=c,filename=/code,read-only=on -blockdev file,node-name=v,filename=/vars -M pflash0=c,pflash1=v",
    ] {
        let firmware = parse(flashes).unwrap().config.firmware.unwrap();
        assert_eq!((firmware.code, firmware.variables), ("/code".into(), Some("/vars".into())));
    }
}

#[test]
fn the_parser_knows_every_property_that_qmp_reports() {
    for driver in Driver::all() {
        let backends = "-drive if=none,id=x,file=/d -netdev tap,id=x,ifname=t -qmp stdio";
        let needs = match driver.kind {
            "virtio-blk" | "ide-cd" => ",drive=x",
            "virtio-net" => ",netdev=x",
            "virtio-mem" => ",memdev=x -object memory-backend-ram,id=x,size=1G",
            "ivshmem-plain" => {
                ",memdev=x -object memory-backend-file,id=x,size=1M,share=on,mem-path=/m"
            }
            "vhost-user-fs" => ",tag=t,chardev=x -chardev socket,id=x,path=/s",
            "vhost-user-blk" | "isa-serial" => ",chardev=x -chardev socket,id=x,path=/s",
            _ => "",
        };
        boot(&format!("{backends} -m 128,maxmem=2G -device {}{needs}", driver.name));
        for key in driver.properties {
            let result =
                parse(&format!("-kernel /k {backends} -device {},{key}=1{needs}", driver.name));
            let error = result.err().map(|error| error.to_string()).unwrap_or_default();
            assert!(
                !error.contains(&format!("{key:?} is not supported")),
                "{}: {error}",
                driver.name
            );
        }
    }
}

#[test]
fn an_image_cannot_bring_a_backing_file_that_the_client_has_not_stated() {
    let folder = tempfile::tempdir().unwrap();
    let mut create = std::process::Command::new("qemu-img");
    create.args("create -q -u -f qcow2 -F raw -b /secret top 1M".split(' ')).current_dir(&folder);
    assert!(create.status().unwrap().success());
    let check = |backing: &str| {
        let top = format!(
            "-blockdev qcow2,node-name=t,file.driver=file,file.filename={}/top",
            folder.path().display()
        );
        let below = "-blockdev file,node-name=secret,filename=/secret -blockdev file,node-name=other,filename=/other";
        boot(&format!("{below} {top}{backing} -qmp stdio")).claim_resources().is_ok()
    };
    assert_eq!(
        ["", ",backing=secret", ",backing=", ",backing=other"].map(check),
        [true, true, false, false]
    );
}

/// Command lines that must be rejected, each with a part of its error message.
const REJECTED: &[(&str, &str)] = &[
    ("-hda a,b", "-drive file=a,,b,if=virtio"),
    ("-net nic", "-nic user,model=virtio-net-pci"),
    ("-boot n", "order=\"n\""),
    ("-drive if=pflash,file=/code", "readonly=on"),
    ("-rtc base=localtime", "localtime"),
    ("-global kvm-pit.lost_tick_policy=discard", "discard"),
    ("-smp 4,sockets=2,cores=4", "must agree"),
    ("-nic user,hostfwd=2222", "tcp::2222-:22"),
    ("-uuid 7", "uuid"),
    ("-vnc :0", "\"-vnc\" is not supported"),
    ("disk.img", "\"disk.img\" is not supported"),
    ("-display gtk", "-display none"),
    ("-m", "needs a value"),
    ("-m lots", "whole MiB"),
    ("-m 2G,maxmem=1G", "maxmem must be at least"),
    ("-M isapc", "\"isapc\""),
    ("-M q35,smm=on", "smm=\"on\""),
    ("-accel tcg", "\"tcg\""),
    ("-cpu Skylake-Server", "Skylake"),
    ("-cpu host,+vmx", "\"+vmx\""),
    ("-smp 4,threads=4", "threads"),
    ("-drive file=/d", "if=\"ide\""),
    ("-drive file=/d,if=virtio,cache=directsync", "cache=\"directsync\""),
    ("-drive file=/d,if=virtio,format=vmdk", "vmdk"),
    ("-drive file=/d,if=none,id=idle", "\"idle\" is not used"),
    ("-device virtio-blk-pci,drive=gone", "has not been declared"),
    ("-device e1000", "e1000"),
    ("-netdev vde,id=n -device virtio-net-pci,netdev=n", "\"vde\""),
    ("-device virtio-rng-pci -device virtio-balloon-device", "on PCI, or none"),
    ("-incoming exec:cat", "exec:cat"),
    ("-nographic -daemonize", "-daemonize"),
];

#[test]
fn unsupported_options_are_rejected_by_name() {
    for (text, cause) in REJECTED {
        let error = parse(&format!("-kernel /k {text}")).unwrap_err().to_string();
        assert!(error.contains(cause), "{text}: {error}");
    }
}
