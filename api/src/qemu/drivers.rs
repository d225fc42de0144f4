//! The table of `-device` drivers and their properties. The parser accepts no other property, and QMP
//! reports these, so that a client such as libvirt offers only what works.

use super::error::Result;
use super::properties::Properties;

/// The properties that say where a device is in QEMU's machine. brickvm has one bus, and chooses the slots.
const PLACE: [&str; 3] = ["bus", "addr", "multifunction"];
/// The properties of every virtio device.
const VIRTIO: [&str; 4] = ["bootindex", "disable-legacy", "disable-modern", "romfile"];
/// The endings of virtio drivers' names, each with whether it means MMIO. Without one, the VM decides.
const TRANSPORTS: [(&str, Option<bool>); 4] = [
    ("-pci-non-transitional", Some(false)),
    ("-pci", Some(false)),
    ("-device", Some(true)),
    ("", None),
];

const VIRTIO_DRIVERS: [(&str, &[&str]); 7] = [
    ("virtio-blk", &["drive", "serial", "num-queues", "write-cache"]),
    ("virtio-net", &["netdev", "mac", "host_mtu", "mq", "vectors"]),
    ("virtio-rng", &["rng", "max-bytes", "period"]),
    ("virtio-balloon", &["deflate-on-oom", "free-page-reporting", "guest-stats-polling-interval"]),
    ("virtio-mem", &["memdev", "block-size", "requested-size", "node"]),
    ("vhost-user-blk", &["chardev", "num-queues"]),
    ("vhost-user-fs", &["chardev", "tag"]),
];
const OTHER_DRIVERS: [(&str, &[&str]); 4] = [
    ("ivshmem-plain", &["memdev", "master"]),
    ("isa-serial", &["chardev", "index"]),
    ("ide-cd", &["drive", "bootindex", "unit", "serial"]),
    ("pcie-root-port", &["port", "chassis"]),
];

/// A driver that `-device` can name.
pub(crate) struct Driver {
    pub(crate) name: String,
    /// The name without its transport.
    pub(crate) kind: &'static str,
    /// Whether the name asks for MMIO or for PCI, if it says.
    pub(super) is_mmio: Option<bool>,
    pub(crate) properties: Vec<&'static str>,
}

impl Driver {
    pub(crate) fn all() -> impl Iterator<Item = Self> {
        let virtio = VIRTIO_DRIVERS.into_iter().flat_map(|(kind, own)| {
            TRANSPORTS.map(|(suffix, is_mmio)| Self {
                name: format!("{kind}{suffix}"),
                kind,
                is_mmio,
                properties: [own, &VIRTIO, &PLACE].concat(),
            })
        });
        let others = OTHER_DRIVERS.map(|(kind, own)| Self {
            name: kind.into(),
            kind,
            is_mmio: None,
            properties: [own, &PLACE].concat(),
        });
        virtio.chain(others)
    }

    /// Takes the driver of `device`, and those of its properties that change nothing. Fails if it has
    /// one that the driver lacks.
    pub(super) fn take(device: &mut Properties) -> Result<Self> {
        let name = device.take_required("driver")?;
        let advice = match name.as_str() {
            "ide-hd" | "scsi-hd" | "nvme" | "usb-storage" => {
                "; use -device virtio-blk-pci,drive=ID"
            }
            "e1000" | "e1000e" | "rtl8139" | "vmxnet3" => "; use -device virtio-net-pci,netdev=ID",
            _ => "",
        };
        let unknown = || device.error(format!("{name:?} is not supported by brickvm{advice}"));
        let driver = Self::all().find(|driver| driver.name == name).ok_or_else(unknown)?;
        device.allow_only(&[&driver.properties[..], &["id"]].concat())?;
        PLACE.into_iter().for_each(|key| _ = device.take(key));
        device.expect_bools(&["disable-legacy"], true)?;
        device.expect_bools(&["disable-modern"], false)?;
        device.expect_one_of("romfile", &[""])?;
        Ok(driver)
    }
}
