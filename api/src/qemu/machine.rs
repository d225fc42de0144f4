//! The options for the machine type, its vCPUs, its kernel and its RAM.

use std::path::{self, PathBuf};

use vmm::{Access, BootSource, Elastic, OnReboot, RemoteMemory, VmConfig};

use super::error::{ArgumentError, Result};
use super::options::Options;
use super::properties::Properties;

/// The machine types that QMP reports, each with its alias. All types give the same machine.
pub(crate) const MACHINES: [(&str, &str); 1] = [("pc-q35-7.2", "q35")];
/// The properties that `-global` can set, by type, each with the value that describes brickvm.
pub(crate) const GLOBALS: [(&str, &[(&str, &str)]); 2] = [
    ("ICH9-LPC", &[("disable_s3", "1"), ("disable_s4", "1")]),
    ("kvm-pit", &[("lost_tick_policy", "delay")]),
];

/// Makes `path` absolute, so that it stays valid in a VMM that the VM migrates to.
pub(super) fn absolute(path: &str) -> Result<PathBuf> {
    path::absolute(path).map_err(|cause| ArgumentError(format!("{path:?} is no path: {cause}")))
}

/// Checks that `-machine`, `-accel` and `-cpu` ask only for what brickvm provides.
/// Returns whether the type is `none`.
fn check_machine_type(machine: &mut Properties, options: &mut Options) -> Result<bool> {
    let kind = machine.take("type").unwrap_or("pc".into());
    if !["q35", "pc", "microvm", "none"].contains(&kind.as_str())
        && !["pc-q35-", "pc-i440fx-"].iter().any(|prefix| kind.starts_with(prefix))
    {
        return Err(machine.unsupported("type", &kind, "q35, pc or microvm"));
    }
    machine.expect_bools(
        &["acpi", "kernel-irqchip", "kernel_irqchip", "pic", "pit", "rtc", "isa-serial", "pcie"],
        true,
    )?;
    machine.expect_bools(
        &["usb", "vmport", "hpet", "graphics", "sata", "smbus", "x-option-roms", "dump-guest-core"],
        false,
    )?;

    if machine.take_bool("smm")? == Some(true) {
        return Err(machine.unsupported("smm", "on", "firmware without Secure Boot"));
    }

    let mut accelerators = Vec::from_iter(
        machine
            .take("accel")
            .iter()
            .flat_map(|properties| properties.split(':'))
            .map(str::to_owned),
    );
    for mut accelerator in options.take_lists("accel", "accel")? {
        accelerators.push(accelerator.take_required("accel")?);
        accelerator.expect_bools(&["kernel-irqchip"], true)?;
        accelerator.finish()?;
    }
    if let Some(other) = accelerators.first().filter(|_| !accelerators.contains(&"kvm".into())) {
        return Err(machine.unsupported("accel", other, "kvm"));
    }
    let mut cpu = options.take_merged("cpu", "model")?;
    cpu.expect_one_of("model", &["host", "max"])?;
    cpu.expect_bools(&["migratable"], true)?;
    cpu.expect_bools(&["pmu", "vmx", "svm"], false)?;
    cpu.finish().map(|()| kind == "none")
}

/// Checks the options that can only ask for what brickvm does anyway.
fn check_defaults(options: &mut Options) -> Result<()> {
    let [mut rtc, mut overcommit, mut messages] = [
        options.take_merged("rtc", "")?,
        options.take_merged("overcommit", "")?,
        options.take_merged("msg", "")?,
    ];
    rtc.expect_one_of("base", &["utc"])?;
    rtc.expect_one_of("clock", &["host"])?;
    // The RTC shows the host's time, so it never drifts.
    rtc.expect_one_of("driftfix", &["none", "slew"])?;
    overcommit.expect_bools(&["mem-lock", "cpu-pm"], false)?;
    messages.take_bool("timestamp")?;
    let mut globals = options.take_merged("global", "")?;
    for (kind, properties) in GLOBALS {
        properties.iter().try_for_each(|(key, value)| {
            globals.expect_one_of(&format!("{kind}.{key}"), &[value])
        })?;
    }
    let mut audio = options.take_merged("audiodev", "driver")?;
    audio.take("id");
    audio.expect_one_of("driver", &["none"])?;
    [rtc, overcommit, messages, globals, audio].into_iter().try_for_each(Properties::finish)
}

/// Returns the number of vCPUs in `-smp`, and whether they are pairs of threads. The guest finds all
/// cores in one socket.
fn parse_smp(mut smp: Properties) -> Result<(u32, bool)> {
    for key in ["dies", "clusters"] {
        smp.expect_one_of(key, &["1"])?;
    }
    let [cpus, max, sockets, cores, threads] =
        ["cpus", "maxcpus", "sockets", "cores", "threads"].map(|key| smp.take_parsed::<u32>(key));
    let (max, sockets, cores, threads) = (max?, sockets?, cores?, threads?.unwrap_or(1));
    if !(1..=2).contains(&threads) {
        return Err(smp.unsupported("threads", &threads.to_string(), "1 or 2"));
    }
    let product = [sockets, cores].into_iter().flatten().fold(threads, u32::saturating_mul);
    let count = cpus?.or(max).unwrap_or(product);
    let fits =
        if sockets.and(cores).is_some() { count == product } else { count.is_multiple_of(product) };
    if !fits || max.is_some_and(|max| max != count) {
        return Err(smp.error("cpus, maxcpus and the topology must agree: vCPUs cannot be plugged"));
    }
    smp.finish().map(|()| (count, threads == 2))
}

/// Parses `-kernel`, `-initrd` and `-append`. Returns `None` if there is no kernel.
fn boot_source(options: &mut Options) -> Result<Option<BootSource>> {
    let (initrd, command_line) = (options.take_last("initrd"), options.take_last("append"));
    let Some(kernel) = options.take_last("kernel") else { return Ok(None) };
    let mut boot = BootSource::default();
    boot.kernel = absolute(&kernel)?;
    boot.initrd = initrd.as_deref().map(absolute).transpose()?;
    boot.command_line = Some(command_line.unwrap_or_default());
    Ok(Some(boot))
}

/// Parses `-object memory-backend-brick`, apart from its id and size. The cache defaults to a
/// quarter of `memory_mib`.
pub(super) fn brick_memory(object: &mut Properties, memory_mib: usize) -> Result<RemoteMemory> {
    let bricks = object
        .take_all("brick")
        .into_iter()
        .map(|url| url.parse().map_err(|cause| object.error(cause)));
    let bricks = bricks.collect::<Result<_>>()?;
    let mut remote =
        RemoteMemory::new(bricks, object.take_mib("cache", 1)?.unwrap_or((memory_mib / 4).max(8)));
    remote.replicas = object.take_parsed("replicas")?;
    remote.local_mib = object.take_mib("local", 1)?.unwrap_or(0);
    remote.prefetch = object.take_bool("prefetch")?.unwrap_or(true);
    remote.access = match object.take("access").as_deref() {
        None | Some("paged") => Access::Paged,
        Some("direct") => Access::Direct,
        Some(other) => return Err(object.unsupported("access", other, "paged or direct")),
    };
    Ok(remote)
}

/// The RAM that `-m`, `-machine` and `-numa` ask for. It is applied once the devices are known.
pub(super) struct RamOptions {
    pub(super) size_mib: Option<usize>,
    pub(super) max_mib: Option<usize>,
    /// The id of the `-object` that backs the RAM.
    pub(super) backend: Option<String>,
}

impl RamOptions {
    /// Applies `maxmem`. It makes the VM elastic, unless the VM has a balloon or virtio-mem, in
    /// which case it is only an upper bound. Fails if it is less than the RAM and the hot-plug
    /// area.
    pub(super) fn apply_maximum(&self, config: &mut VmConfig) -> Result<()> {
        let required_mib =
            config.memory_mib.saturating_add(config.resizing.area_mib(config.memory_mib));
        let is_resized_manually =
            config.resizing.balloon.is_some() || config.resizing.hotplug.is_some();
        match self.max_mib.unwrap_or(config.memory_mib) {
            max if max < required_mib => {
                return Err(ArgumentError(format!("-m: maxmem must be at least {required_mib}M")));
            }
            max if max > required_mib && !is_resized_manually => {
                config.resizing.elastic = Some(Elastic::new(max))
            }
            _ => {}
        }
        Ok(())
    }
}

/// What `-machine` says, beyond the VM's configuration.
pub(super) struct MachineOptions {
    pub(super) ram: RamOptions,
    /// The names of the block nodes that hold the firmware and its variables.
    pub(super) flashes: [Option<String>; 2],
    /// Whether the type is `none`.
    pub(super) is_none: bool,
}

/// Parses the machine's options into a configuration that has no devices or RAM yet.
pub(super) fn configure(options: &mut Options) -> Result<(VmConfig, MachineOptions)> {
    let mut config = VmConfig::default();
    let mut machine = options.take_merged("machine", "type")?;
    let is_none = check_machine_type(&mut machine, options)?;
    let flashes = ["pflash0", "pflash1"].map(|key| machine.take(key));
    check_defaults(options)?;
    (config.vcpus, config.smt) = parse_smp(options.take_merged("smp", "cpus")?)?;
    config.boot = boot_source(options)?;
    config.on_reboot =
        if options.take_flag("no-reboot") { OnReboot::Exit } else { OnReboot::Restart };

    let mut memory = options.take_merged("m", "size")?;
    let mut nodes = options.take_lists("numa", "type")?;
    let mut node = nodes.pop().unwrap_or(Properties::empty("numa"));
    if !nodes.is_empty() {
        return Err(node.error("more than one node is not supported by brickvm"));
    }
    node.expect_one_of("type", &["node"])?;
    node.expect_one_of("nodeid", &["0"])?;
    // `slots` is harmless alone: the DIMM devices that would fill them are rejected.
    memory.take_parsed::<u32>("slots")?;
    let ram = RamOptions {
        size_mib: memory.take_mib("size", 1 << 20)?,
        max_mib: memory.take_mib("maxmem", 1)?,
        backend: machine.take("memory-backend").or(node.take("memdev")),
    };
    machine.finish()?;
    memory.finish()?;
    node.finish()?;
    Ok((config, MachineOptions { ram, flashes, is_none }))
}

/// Parses `-name`, and returns the VM's name if it has one.
pub(super) fn name(options: &mut Options) -> Result<Option<String>> {
    let mut properties = options.take_merged("name", "guest")?;
    let name = properties.take("guest");
    if name.as_ref().is_some_and(|name| name.len() > 64 || name.contains(char::is_control)) {
        return Err(properties.error("a name is up to 64 bytes of text"));
    }
    // Threads always have names.
    properties.expect_bools(&["debug-threads"], true)?;
    properties.finish()?;
    Ok(name)
}
