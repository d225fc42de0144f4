//! The start-up sequence of a VMM process, which `brickvm run` and the Firecracker and QEMU command
//! lines share: sandbox, console, signals, the VMM itself, and then its REST and QMP servers.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use api::qemu::{Chardev, Inventory};
use api::{PortForward, QmpServer};
use clap::Args;
use net::Endpoint;
use text::units;
use vmm::{Console, Event, MigrationStatus, Overrides, RunState, Settings, Vmm};

use crate::file_allowlist::FileAllowlist;
use crate::rdma::RdmaOptions;
use crate::security::SecurityOptions;
use crate::signals::StopSignals;
use crate::terminal::RawTerminal;
use crate::{passt, stall_watchdog};

/// The options that `brickvm run` and an idle VMM share.
#[derive(Args, Default, PartialEq)]
pub(crate) struct VmmOptions {
    /// The VMM's name, under which bricks list its memory
    #[arg(long, value_name = "NAME", value_parser = parse_id)]
    id: Option<String>,
    /// Speak QMP here: unix:PATH, tcp:HOST:PORT, or any form that QEMU's -qmp takes for a server
    #[arg(long, value_name = "ADDRESS", value_parser = Chardev::for_qmp)]
    qmp: Vec<Chardev>,
    /// Forward a port of the host to the guest, with --net user. It is open only on loopback unless you give an address
    #[arg(long, value_name = "[ADDRESS:]HOST:GUEST[/udp]", requires = "net", value_parser = PortForward::parse)]
    publish: Vec<PortForward>,
    /// Give up on a silent brick, VMM or disk server after this time [default: 10s]
    #[arg(long, value_name = "TIME", value_parser = units::parse_timeout)]
    timeout: Option<Duration>,
    /// Allow listening beyond loopback with no authentication or encryption: for QMP, and without --tls for migrations. It also opens QMP over TCP to all users of the host
    #[arg(long)]
    insecure: bool,
    #[command(flatten)]
    rdma: RdmaOptions,
    /// Pause the guest while its memory is stalled or lost, even if it could run on in its cache
    #[arg(long)]
    pause_when_stalled: bool,
    #[command(flatten)]
    security: SecurityOptions,
}

fn parse_id(text: &str) -> Result<String, &'static str> {
    if !(1..=64).contains(&text.len()) || text.contains(char::is_control) {
        return Err("it must be from 1 to 64 bytes of text");
    }
    Ok(text.to_owned())
}

impl VmmOptions {
    /// Returns a launcher with these options, and with its REST API at `socket` if there is one. The
    /// first of its `user_networks` gets the published ports.
    pub(crate) fn launcher<'a>(
        &self,
        socket: Option<&'a Path>,
        user_networks: usize,
    ) -> Result<Launcher<'a>> {
        ensure!(user_networks > 0 || self.publish.is_empty(), "--publish needs --net user");
        let mut launcher = Launcher::new(socket);
        let forwards = std::iter::once(self.publish.clone()).chain(std::iter::repeat(Vec::new()));
        launcher.user_networks = forwards.take(user_networks).collect();
        let settings = &mut launcher.settings;
        if let Some(id) = &self.id {
            settings.id.clone_from(id);
        }
        settings.timeout = self.timeout.unwrap_or(settings.timeout);
        settings.insecure = self.insecure;
        settings.rdma = self.rdma.settings();
        launcher.monitors = self.qmp.clone();
        launcher.pauses_when_stalled = self.pause_when_stalled;
        launcher.security = self.security.clone();
        Ok(launcher)
    }
}

/// Logs a message when the VM migrates away, to explain why the console has gone silent.
fn log_when_migrated(vmm: &Arc<Vmm>, has_terminal: bool) {
    let weak_vmm = Arc::downgrade(vmm);
    let how_to_quit = if has_terminal { "Ctrl-A x" } else { "SIGTERM" };
    vmm.add_observer(move |event| {
        if event == Event::Migration(MigrationStatus::Completed)
            && weak_vmm.upgrade().is_some_and(|vmm| vmm.state() == RunState::Idle)
        {
            log::info!(
                "the VM has moved, and its console with it; this VMM is idle, and {how_to_quit} ends it"
            );
        }
    });
}

/// Everything that is needed to start a VMM. A front end fills it in, and calls [`Self::run`].
pub(crate) struct Launcher<'a> {
    pub(crate) settings: Settings,
    /// The path of the REST socket.
    socket: Option<&'a Path>,
    /// The limit on a REST request's body, in bytes, unless it is the default.
    pub(crate) max_body: Option<usize>,
    pub(crate) serial: Chardev,
    /// The chardevs on which to serve QMP.
    pub(crate) monitors: Vec<Chardev>,
    /// The overrides for a VM that arrives through QMP's `migrate-incoming`. `None` disallows that
    /// command.
    pub(crate) deferred: Option<Overrides>,
    /// The names by which QMP knows the devices.
    pub(crate) inventory: Inventory,
    pub(crate) security: SecurityOptions,
    /// The files of the VM to boot. A VMM with no REST or QMP socket is confined to them.
    pub(crate) files: Option<FileAllowlist>,
    /// The forwarded ports of each user network.
    pub(crate) user_networks: Vec<Vec<PortForward>>,
    pauses_when_stalled: bool,
}

impl<'a> Launcher<'a> {
    pub(crate) fn new(socket: Option<&'a Path>) -> Self {
        Self {
            settings: Settings::default(),
            socket,
            max_body: None,
            serial: Chardev::Stdio,
            monitors: Vec::new(),
            deferred: None,
            inventory: Inventory::default(),
            security: SecurityOptions::default(),
            files: None,
            user_networks: Vec::new(),
            pauses_when_stalled: false,
        }
    }

    /// Runs the VMM until it exits. `setup` gives it its first commands, before any client is
    /// served.
    pub(crate) fn run(mut self, setup: impl FnOnce(&Arc<Vmm>) -> Result<()>) -> Result<()> {
        let mut files = self.files.filter(|_| self.socket.is_none() && self.monitors.is_empty());
        if let Some(files) = &mut files {
            files.add_console(&self.serial);
        }
        for (index, forwards) in self.user_networks.iter().enumerate() {
            passt::start(index, forwards)?;
        }
        // A VMM that changes its user can make no socket afterwards.
        let bind = || self.socket.map(api::Server::bind).transpose();
        let bound = self.security.user.map(|_| bind()).transpose()?;
        // A console's socket or pty is made first too, so that its folder can stay out of reach.
        let insecure = self.settings.insecure;
        let is_early =
            matches!(self.serial, Chardev::Pty | Chardev::Server { url: Endpoint::Unix(_), .. });
        let serial = is_early.then(|| self.serial.open(insecure)).transpose()?;
        self.settings.tls = self.security.apply(files)?;
        // Opening a chardev may wait for a client, so it comes before the signals are blocked.
        let mut serial = serial.map_or_else(|| self.serial.open(insecure), Ok)?;
        self.inventory.console_pty = serial.pty_path().map(Path::to_owned);
        if let Some(path) = serial.pty_path() {
            log::info!("char device redirected to {}", path.display());
        }
        let monitors = self.monitors.iter().map(|monitor| monitor.open(insecure));
        let monitors = monitors.collect::<io::Result<Vec<_>>>()?;
        let signals = StopSignals::block()?;
        let terminal = if self.serial == Chardev::Stdio { RawTerminal::enter()? } else { None };
        let console = match &terminal {
            Some((_, keys)) => Console::new(keys, io::stdout()),
            None => serial.console(),
        };
        let vmm = Arc::new(Vmm::new(self.settings, console?));
        log_when_migrated(&vmm, terminal.is_some());
        // The signal thread's reference keeps the VMM from ever being dropped. Dropping it could
        // wait for a brick, and exiting frees everything faster.
        let signalled_vmm = vmm.clone();
        signals.handle(move || signalled_vmm.quit())?;
        if self.pauses_when_stalled {
            stall_watchdog::spawn(vmm.clone())?;
        }
        let server = bound.map_or_else(bind, Ok)?;
        setup(&vmm)?;
        let serve = || {
            if let Some(server) = &server {
                server.serve(vmm.clone(), self.max_body)?;
            }
            let start = || QmpServer::start(vmm.clone(), monitors, self.deferred, self.inventory);
            anyhow::Ok((!self.monitors.is_empty()).then(start).transpose()?)
        };
        let qmp_server = serve().inspect_err(|_| vmm.quit());
        vmm.run()?;
        qmp_server.map(drop)
    }
}
