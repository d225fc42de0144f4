//! The commands for a rack's VMs.

use anyhow::{Result, bail};
use clap::{Args, Subcommand};
use rack::{Client, Holding, Move, Name, VmState, VmView};
use serde_json::json;
use text::table::{self, variant_name};
use text::units;

use super::client::{ClientCommand, OutputFormat, Progress, WaitOption, or_dash, print_line};
use super::create::Create;

#[derive(Subcommand)]
pub(super) enum Command {
    /// Place and boot a VM
    Create(ClientCommand<Box<Create>>),
    /// List the VMs
    List(ClientCommand<OutputFormat>),
    /// Show one VM
    Show(ClientCommand<Show>),
    /// Change a VM's memory, vCPUs, cache or replicas
    Resize(ClientCommand<Resize>),
    /// Live-migrate a VM to another compute brick
    Migrate(ClientCommand<Migrate>),
    /// Boot a VM that has stopped or failed
    Start(ClientCommand<Target>),
    /// Press a VM's power button, and wait for it to stop. It keeps its disks and addresses
    Stop(ClientCommand<Shutdown>),
    /// Stop a VM, and boot it again
    Reboot(ClientCommand<Shutdown>),
    /// Pause a VM's guest
    Pause(ClientCommand<Target>),
    /// Resume a VM's guest
    Resume(ClientCommand<Target>),
    /// Stop a VM without asking its guest, and delete it with its own disks
    Delete(ClientCommand<Target>),
}

#[derive(Args)]
pub(super) struct Target {
    /// The VM's name
    pub(super) name: Name,
    #[command(flatten)]
    wait: WaitOption,
}

#[derive(Args)]
pub(super) struct Shutdown {
    #[command(flatten)]
    target: Target,
    /// End the VM at once, as a power cut would
    #[arg(long)]
    force: bool,
}

#[derive(Args)]
pub(super) struct Show {
    /// The VM's name
    name: Name,
    #[command(flatten)]
    format: OutputFormat,
}

#[derive(Args)]
pub(super) struct Resize {
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    sizing: crate::resize::Arguments,
    /// A new guaranteed size, for a VM that is not running
    #[arg(long, group = "change", value_name = "SIZE", value_parser = units::parse_mib)]
    memory: Option<usize>,
    /// A new number of vCPUs, for a VM that is not running
    #[arg(long, group = "change", value_name = "N")]
    cpus: Option<usize>,
    /// A new size of the cache that the VM is guaranteed
    #[arg(long, group = "change", value_name = "SIZE", value_parser = units::parse_mib)]
    cache: Option<usize>,
    /// A new size that the cache may grow to
    #[arg(long, group = "change", value_name = "SIZE", value_parser = units::parse_mib)]
    max_cache: Option<usize>,
    /// A new number of replicas, which are built or dropped in the background
    #[arg(long, group = "change", value_name = "N")]
    replicas: Option<usize>,
}

#[derive(Args)]
pub(super) struct Migrate {
    #[command(flatten)]
    target: Target,
    /// The destination compute brick [default: the one with room that is nearest to the VM's
    /// memory]
    #[arg(long, value_name = "BRICK")]
    to: Option<Name>,
}

fn size(vm: &VmView) -> String {
    format!("{} of {} MiB", vm.current_mib, vm.spec.max_mib.unwrap_or(vm.spec.guaranteed_mib))
}

pub(super) fn holdings(holdings: &[Holding]) -> String {
    let describe =
        |holding: &Holding| format!("{} on {}", holding.segments + holding.building, holding.brick);
    Vec::from_iter(holdings.iter().map(describe)).join(", ")
}

fn addresses(vm: &VmView) -> Option<String> {
    let addresses = Vec::from_iter(vm.addresses.iter().map(ToString::to_string));
    Some(addresses.join(", ")).filter(|text| !text.is_empty())
}

fn protection(vm: &VmView) -> String {
    match (vm.spec.protect, vm.checkpoint_age_ms) {
        (false, _) => "none".into(),
        (true, None) => "no checkpoint yet".into(),
        (true, Some(age)) => {
            format!("a checkpoint from {age:.0} ms ago; {} take-overs", vm.take_overs)
        }
    }
}

impl Target {
    fn route(&self) -> String {
        format!("/v1/vms/{}", self.name)
    }

    /// Polls the VM until `done_message` returns a message to print. Fails if the VM stops or fails
    /// first.
    fn until(
        &self,
        client: &Client,
        done_message: impl Fn(&VmView) -> Result<Option<String>>,
    ) -> Result<()> {
        self.wait.until(|| {
            let vm: VmView = client.get(&self.route())?;
            match (done_message(&vm)?, vm.state) {
                (None, VmState::Failed | VmState::Stopped) => {
                    bail!(
                        "{} is not running: {}",
                        self.name,
                        or_dash(vm.cause).replace(char::is_control, " ")
                    )
                }
                (None, _) => Ok(Progress::Pending(vm.cause)),
                (Some(message), _) => Ok(Progress::Done(message)),
            }
        })
    }

    /// Waits until the VM runs, in any VMM but the `old` one.
    pub(super) fn wait_for_boot(&self, client: &Client, old: Option<u64>) -> Result<()> {
        self.until(client, |vm| {
            let at = addresses(vm).map_or(String::new(), |addresses| format!(", at {addresses}"));
            Ok((vm.state == VmState::Running && vm.vmm != old)
                .then(|| format!("{} runs on {}{at}", self.name, or_dash(vm.host.as_ref()))))
        })
    }

    fn request(&self, client: &Client, action: &str, body: serde_json::Value) -> Result<()> {
        Ok(client.post(&format!("{}/{action}", self.route()), body)?)
    }

    /// Requests an `action` after which the VM runs.
    fn start(self, client: &Client, action: &str) -> Result<()> {
        self.request(client, action, json!(null))?;
        self.wait_for_boot(client, None)
    }

    fn pause(self, client: &Client) -> Result<()> {
        self.request(client, "pause", json!(null))?;
        self.until(client, |vm| {
            Ok((vm.state == VmState::Paused).then(|| format!("{} is paused", self.name)))
        })
    }
}

impl Shutdown {
    fn stop(self, client: &Client) -> Result<()> {
        let Self { target, force } = self;
        target.request(client, "stop", json!({ "force": force }))?;
        target.until(client, |vm| match vm.state {
            VmState::Stopped | VmState::Failed => Ok(Some(format!("{} has stopped", target.name))),
            _ if vm.shutting_down => Ok(None),
            _ => bail!(
                "{} has not stopped: its guest ignores the power button; use --force",
                target.name
            ),
        })
    }

    fn reboot(self, client: &Client) -> Result<()> {
        let old = client.get::<VmView>(&self.target.route())?.vmm;
        self.target.request(client, "reboot", json!({ "force": self.force }))?;
        self.target.wait_for_boot(client, old)
    }
}

impl Show {
    fn run(self, client: &Client) -> Result<()> {
        let vm: VmView = client.get(&format!("/v1/vms/{}", self.name))?;
        if self.format.json {
            return print_line(format_args!("{:#}", json!(vm)));
        }
        let nics = vm.spec.networks.iter().map(|network| {
            ("network", format!("{} on {}", or_dash(network.mac.as_ref()), network.bridge))
        });
        let rows = [
            ("project", or_dash(vm.spec.project.as_ref())),
            ("state", variant_name(vm.state)),
            ("cause", or_dash(vm.cause.as_ref())),
            (
                "host",
                or_dash(
                    vm.host
                        .as_ref()
                        .zip(vm.vmm)
                        .map(|(host, vmm)| format!("{host}, in vmms/{vmm}")),
                ),
            ),
            ("vCPUs", format!("{}, with {:.2} cores busy", vm.spec.vcpus, vm.busy_cores)),
            (
                "memory",
                format!(
                    "{}; {} guaranteed, {} allowed",
                    size(&vm),
                    vm.spec.guaranteed_mib,
                    vm.allowed_mib
                ),
            ),
            (
                "cache",
                format!(
                    "{} MiB, for a working set of {} MiB",
                    vm.current_cache_mib, vm.working_set_mib
                ),
            ),
            ("segments", format!("{} ({})", holdings(&vm.holdings), variant_name(vm.memory))),
            ("stall", format!("{:.1}% of the time", vm.stall_percent)),
            ("faults", format!("{:.0} a second, of {:.0} µs", vm.faults_per_s, vm.fault_us)),
            ("restarts", vm.restarts.to_string()),
            ("protection", protection(&vm)),
            ("version", or_dash(vm.vmm_version.as_ref())),
            ("addresses", or_dash(addresses(&vm))),
        ];
        table::print(&[], rows.into_iter().chain(nics).map(|(name, value)| [name.into(), value]))
    }
}

impl Resize {
    fn run(self, client: &Client) -> Result<()> {
        let mut change = rack::Resize::default();
        change.target_mib = self.sizing.size;
        change.automatic = self.sizing.automatic.then_some(true);
        change.max_mib = self.sizing.max_memory;
        change.guaranteed_mib = self.memory;
        change.vcpus = self.cpus;
        change.cache_mib = self.cache;
        change.max_cache_mib = self.max_cache;
        change.replicas = self.replicas;
        let is_placed = client.patch::<VmView>(&self.target.route(), change)?.host.is_some();
        let others = [
            self.cpus.map(|cpus| format!(", {cpus} vCPUs")),
            self.cache.map(|mib| format!(", a cache of at least {mib} MiB")),
            self.max_cache.map(|mib| format!(", a cache of at most {mib} MiB")),
            self.replicas.map(|replicas| format!(", {replicas} replicas")),
        ];
        let others = String::from_iter(others.into_iter().flatten());
        self.target.until(client, |vm| {
            Ok((!is_placed || self.sizing.size.is_none_or(|target| target == vm.current_mib))
                .then(|| size(vm) + &others))
        })
    }
}

impl Migrate {
    fn run(self, client: &Client) -> Result<()> {
        let Move { vm: name, to, .. } =
            client.post(&format!("{}/migrate", self.target.route()), json!({ "to": self.to }))?;
        self.target.until(client, |vm| match &vm.host {
            _ if vm.destination.is_some() => Ok(None),
            Some(host) if *host == to => Ok(Some(format!("{name} runs on {to}"))),
            _ => {
                let cause = vm.failed_move.as_deref().unwrap_or("has not moved");
                bail!("{name} {}", cause.replace(char::is_control, " "))
            }
        })
    }
}

fn list(format: OutputFormat, client: &Client) -> Result<()> {
    format.list(
        client,
        "/v1/vms",
        ["NAME", "PROJECT", "STATE", "HOST", "ADDRESSES", "VCPUS", "MEMORY", "SEGMENTS", "CAUSE"],
        |vm: VmView| {
            let (size, holdings, addresses) = (size(&vm), holdings(&vm.holdings), addresses(&vm));
            let VmView { spec, state, host, cause, .. } = vm;
            [
                spec.name.to_string(),
                or_dash(spec.project),
                variant_name(state),
                or_dash(host),
                or_dash(addresses),
                spec.vcpus.to_string(),
                size,
                holdings,
                cause.unwrap_or_default(),
            ]
        },
    )
}

impl Command {
    pub(super) fn run(self) -> Result<()> {
        match self {
            Self::Create(call) => call.run(|create, client| create.run(client)),
            Self::List(call) => call.run(list),
            Self::Show(call) => call.run(Show::run),
            Self::Resize(call) => call.run(Resize::run),
            Self::Migrate(call) => call.run(Migrate::run),
            Self::Start(call) => call.run(|vm, client| vm.start(client, "start")),
            Self::Stop(call) => call.run(Shutdown::stop),
            Self::Reboot(call) => call.run(Shutdown::reboot),
            Self::Pause(call) => call.run(Target::pause),
            Self::Resume(call) => call.run(|vm, client| vm.start(client, "resume")),
            Self::Delete(call) => {
                call.run(|vm, client| vm.wait.delete(client, &vm.route(), &vm.name))
            }
        }
    }
}
