//! `-drive` and `-blockdev`: the disks that block devices attach to.

use std::path::{Path, PathBuf};

use disk_path::DiskFormat;
use url::Url;
use vmm::Drive;

use super::error::{ArgumentError, Result};
use super::inventory::Backends;
use super::machine::absolute;
use super::options::Options;
use super::properties::Properties;

/// The TCP port that IANA has assigned to NBD.
const NBD_DEFAULT_PORT: &str = "10809";

/// A `-blockdev` node, or a `-drive` with `if=none`.
#[derive(Clone, Debug)]
pub(crate) struct Node {
    /// The drive that it makes, apart from what the device says.
    pub(super) drive: Drive,
    pub(super) is_blockdev: bool,
    /// Whether it is a file or an NBD export, on which a node with a format can be put.
    pub(crate) is_protocol: bool,
    /// The backing files from the top down, if the client has stated them.
    backing_files: Option<Vec<PathBuf>>,
}

impl Node {
    /// Fails if the image names other backing files than the client has. brickvm opens those in the image.
    pub(crate) fn check_backing_files(&self) -> Result<()> {
        let Some(stated) = &self.backing_files else { return Ok(()) };
        let resolve = |path: PathBuf| path.canonicalize().unwrap_or(path);
        let found = disk_path::backing_files(&self.drive.path, self.drive.format);
        if found.map(resolve).eq(stated.iter().cloned().map(resolve)) {
            return Ok(());
        }
        Err(ArgumentError(format!(
            "the backing files that {:?} names are not {stated:?}; change them with `qemu-img rebase -u`",
            self.drive.path
        )))
    }
}

/// The `-drive`s that need no `-device`.
#[derive(Default)]
pub(super) struct ImpliedDrives {
    /// Those with `if=virtio`, and the CD-ROMs.
    pub(super) disks: Vec<Drive>,
    /// The ids of the CD-ROMs.
    pub(super) cdroms: Vec<String>,
    pub(super) flashes: [Option<Drive>; 2],
}

/// Returns a URL unchanged, or a path made absolute.
fn resolve_location(name: &str) -> Result<PathBuf> {
    if disk_path::is_url(Path::new(name)) { Ok(name.into()) } else { absolute(name) }
}

/// Parses the name of an image format. `properties` and `key` are for the error message.
fn parse_format(properties: &Properties, key: &str, name: &str) -> Result<DiskFormat> {
    match name {
        "raw" => Ok(DiskFormat::Raw),
        "qcow2" => Ok(DiskFormat::Qcow2),
        other => Err(properties.unsupported(key, other, "raw or qcow2")),
    }
}

/// Returns a drive with QEMU's defaults, under which the guest's discards are ignored.
fn new_drive() -> Drive {
    let mut drive = Drive::default();
    drive.no_discard = true;
    drive
}

/// Applies the properties that `-drive` and `-blockdev` share.
fn apply_shared_properties(properties: &mut Properties, drive: &mut Drive) -> Result<()> {
    drive.read_only |=
        properties.take_bool("read-only")?.or(properties.take_bool("readonly")?) == Some(true);
    drive.no_flush |= properties.take_bool("cache.no-flush")? == Some(true);
    match properties.take("discard").as_deref() {
        Some("unmap" | "on") => drive.no_discard = false,
        None | Some("ignore" | "off") => {}
        Some(other) => return Err(properties.unsupported("discard", other, "unmap or ignore")),
    }
    drive.direct |= properties.take_bool("cache.direct")? == Some(true);
    // Whether a file is opened for writing follows from its drive.
    properties.take_bool("auto-read-only")?;
    properties.expect_bools(&["snapshot", "detect-zeroes"], false)?;
    properties.expect_one_of("aio", &["threads"])
}

/// Builds the `nbd://` or `nbd+unix://` URL for a `-blockdev` whose driver is `nbd`.
fn nbd_url(properties: &mut Properties) -> Result<PathBuf> {
    let base = match properties.take_required("server.type")?.as_str() {
        "inet" => format!(
            "nbd://{}:{}/",
            properties.take_required("server.host")?,
            properties.take("server.port").unwrap_or(NBD_DEFAULT_PORT.into())
        ),
        _ => "nbd+unix:///".into(),
    };
    let mut url = Url::parse(&base).map_err(|cause| properties.error(cause))?;
    if !url.has_host() {
        url.query_pairs_mut().append_pair("socket", &properties.take_required("server.path")?);
    }
    url.set_path(&format!(
        "/{}",
        properties.take("export").unwrap_or_default().replace('%', "%25")
    ));
    Ok(url.as_str().into())
}

/// Parses a protocol node, whose `driver` has been taken.
fn parse_protocol(driver: &str, mut properties: Properties) -> Result<Drive> {
    let mut drive = new_drive();
    drive.format = Some(DiskFormat::Raw);
    drive.path = match driver {
        "file" | "host_device" => absolute(&properties.take_required("filename")?)?,
        "nbd" => nbd_url(&mut properties)?,
        other => {
            return Err(properties.unsupported("file.driver", other, "file, host_device or nbd"));
        }
    };
    apply_shared_properties(&mut properties, &mut drive)?;
    properties.finish().map(|()| drive)
}

impl Backends<Node> {
    /// Adds a `-blockdev` node. If that fails, nothing has changed.
    pub(crate) fn add_blockdev(&mut self, mut properties: Properties) -> Result<()> {
        let name = properties.take_required("node-name")?;
        self.check_vacant(&name)?;
        let node = match properties.take_required("driver")?.as_str() {
            driver @ ("file" | "host_device" | "nbd") => {
                let drive = parse_protocol(driver, properties)?;
                Node { drive, is_blockdev: true, is_protocol: true, backing_files: None }
            }
            driver => self
                .parse_format_node(&name, driver, properties)
                .inspect_err(|_| self.release(&name))?,
        };
        self.add(name, node)
    }

    /// Parses the node `name` that has a format, and claims the nodes below it.
    fn parse_format_node(
        &mut self,
        name: &str,
        driver: &str,
        mut properties: Properties,
    ) -> Result<Node> {
        let format = parse_format(&properties, "driver", driver)?;
        let mut drive = match properties.take_nested("file") {
            Some(mut inner) => parse_protocol(&inner.take_required("driver")?, inner)?,
            None => {
                let file = properties.take_required("file")?;
                let protocol = self.claim(&file, name).ok().filter(|node| node.is_protocol);
                let missing = || {
                    properties.error(format!("there is no unused file or nbd node called {file:?}"))
                };
                protocol.ok_or_else(missing)?.drive
            }
        };
        drive.format = Some(format);
        // As in QEMU, discards are dropped unless the top node passes them on.
        drive.no_discard = true;
        let backing_files = match properties.take("backing").as_deref() {
            None => None,
            Some("") => Some(Vec::new()),
            Some(backing) => {
                let Node { drive: below, backing_files, .. } = self.claim(backing, name)?;
                let rest = backing_files.unwrap_or_else(|| {
                    disk_path::backing_files(&below.path, below.format).collect()
                });
                Some([vec![below.path], rest].concat())
            }
        };
        apply_shared_properties(&mut properties, &mut drive)?;
        properties.finish().map(|()| Node {
            drive,
            is_blockdev: true,
            is_protocol: false,
            backing_files,
        })
    }
}

/// Parses a `-drive`, apart from its interface and its id.
fn parse_drive(properties: &mut Properties) -> Result<Drive> {
    let mut drive = new_drive();
    drive.path = resolve_location(&properties.take_required("file")?)?;
    drive.format = properties
        .take("format")
        .map(|name| parse_format(properties, "format", &name))
        .transpose()?;
    match properties.take("cache").as_deref() {
        None | Some("writeback") => {}
        Some("none") => drive.direct = true,
        Some("unsafe") => drive.no_flush = true,
        Some(other) => {
            return Err(properties.unsupported("cache", other, "writeback, none or unsafe"));
        }
    }
    apply_shared_properties(properties, &mut drive).map(|()| drive)
}

/// Parses every `-blockdev`, `-drive` and `-cdrom`. Those that need a `-device` are added to `nodes`.
pub(super) fn parse_drives(
    options: &mut Options,
    nodes: &mut Backends<Node>,
) -> Result<ImpliedDrives> {
    options
        .take_lists("blockdev", "driver")?
        .into_iter()
        .try_for_each(|node| nodes.add_blockdev(node))?;
    let (mut implied, mut lists) = (ImpliedDrives::default(), options.take_lists("drive", "")?);
    let cdrom = |file| {
        Properties::from_json(
            "cdrom",
            serde_json::json!({ "file": file, "media": "cdrom", "format": "raw" }),
        )
    };
    lists.extend(options.take_last("cdrom").map(cdrom));
    for mut properties in lists {
        let (mut drive, interface) =
            (parse_drive(&mut properties)?, properties.take("if").unwrap_or("ide".into()));
        let is_cdrom = match properties.take("media").as_deref() {
            None | Some("disk") => false,
            Some("cdrom") => true,
            Some(other) => return Err(properties.unsupported("media", other, "disk or cdrom")),
        };
        drive.read_only |= is_cdrom;
        match (interface.as_str(), is_cdrom) {
            ("virtio", _) | ("ide", true) => {
                drive.id =
                    properties.take("id").unwrap_or(format!("virtio{}", implied.disks.len()));
                implied.cdroms.extend(is_cdrom.then(|| drive.id.clone()));
                implied.disks.push(drive);
            }
            ("none", _) => {
                let node =
                    Node { drive, is_blockdev: false, is_protocol: false, backing_files: None };
                nodes.add(properties.take_required("id")?, node)?;
            }
            ("pflash", false) => {
                let unit = properties
                    .take_parsed("unit")?
                    .unwrap_or(usize::from(implied.flashes[0].is_some()));
                let vacant = implied.flashes.get_mut(unit).filter(|flash| flash.is_none());
                *vacant.ok_or_else(|| {
                    properties.error("there is one pflash for code, and one for variables")
                })? = Some(drive);
            }
            (other, _) => {
                return Err(properties.unsupported(
                    "if",
                    other,
                    "if=virtio, or if=none with a virtio-blk device",
                ));
            }
        }
        properties.finish()?;
    }
    Ok(implied)
}
