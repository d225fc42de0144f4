//! `brickvm rack up`: a controller and three trays, in one process.

use std::fs::{self, DirBuilder};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use images::Probe;
use net::{Endpoint, Listener};
use rack::{
    Agent, AgentSettings, BrickState, BrickView, Client, ClientTls, Controller, ControllerSettings,
    Membership, Role,
};
use remote_mem::{Brick, BrickSettings};
use text::units;

use super::client::print_line;
use super::connection::DEFAULT_ADDRESS;
use super::up_network::LocalNetwork;
use crate::brick::compute_settings;
use crate::signals::StopSignals;

const TRAYS: usize = 3;

#[derive(Args)]
pub(super) struct Arguments {
    /// The folder for the rack's store, tokens and images [default: a temporary one]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The address of the API and the dashboard, on loopback
    #[arg(long, value_name = "IP:PORT", default_value = DEFAULT_ADDRESS)]
    listen: SocketAddr,
    /// The capacity of each of the three memory bricks. RAM is used only as guests write
    #[arg(long, value_name = "SIZE", default_value = "4G", value_parser = units::parse_mib)]
    capacity: usize,
    /// Create no bridge for the VMs, and no network namespace
    #[arg(long)]
    no_network: bool,
    /// Have the memory bricks run functions over shared segments, for 10s and in 64M each
    #[arg(long)]
    compute: bool,
}

impl Arguments {
    pub(super) fn run(self) -> Result<()> {
        let signals = StopSignals::block()?;
        let scratch = tempfile::Builder::new().prefix("brickvm-").tempdir()?;
        let folder = path::absolute(self.state_dir.as_deref().unwrap_or(scratch.path()))?;
        let (mut listen, mut network) = (self.listen, None);
        if !self.no_network {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(&folder)
                .with_context(|| format!("cannot create {folder:?}"))?;
            network = Some(LocalNetwork::create(&folder, &mut listen)?);
        }
        let settings = ControllerSettings::new(folder.clone(), listen);
        let images = folder.join("images");
        let controller = Controller::start(settings.clone())?;
        let client = |role| {
            let path = settings.token_file(role);
            let token =
                fs::read_to_string(&path).with_context(|| format!("cannot read {path:?}"))?;
            anyhow::Ok(Client::new(
                &[controller.url().into()],
                &token,
                &ClientTls::default(),
                false,
            )?)
        };
        fs::create_dir_all(images.join("shared"))
            .and_then(|()| Probe::install(&images.join("shared")))?;

        let (mut agents, mut bricks) = (Vec::new(), Vec::new());
        for tray in 1..=TRAYS {
            let name = |text: String| text.parse().map_err(anyhow::Error::msg);
            let membership = |kind: &str| {
                anyhow::Ok(Membership::new(
                    client(Role::Brick)?,
                    name(format!("{kind}{tray}"))?,
                    name("1".into())?,
                    name(tray.to_string())?,
                ))
            };
            let listener = Listener::bind(&Endpoint::Tcp("127.0.0.1:0".into()), false)?;
            let url = listener.endpoint().clone();
            let mut brick_settings = BrickSettings::new(self.capacity.saturating_mul(1 << 20));
            brick_settings.needs_grants = true;
            brick_settings.overcommit = true;
            brick_settings.compute = self
                .compute
                .then(|| compute_settings(std::time::Duration::from_secs(10), 64))
                .transpose()?;
            bricks.push(Arc::new(Brick::start(brick_settings, vec![listener])?));
            rack::lend(&bricks[tray - 1], url, membership("memory")?)?;
            let mut agent_settings = AgentSettings::new(
                folder.join(format!("compute{tray}")),
                std::env::current_exe()?,
                self.capacity,
            );
            agent_settings.images.clone_from(&images);
            agent_settings.bridges.extend(network.as_ref().map(LocalNetwork::bridge));
            agent_settings.cpu = crate::cpu_baseline::for_agent();
            agents.push(Agent::start(agent_settings, membership("compute")?)?);
        }
        // Wait for heartbeats and not for `Up`, because a brick that an earlier run drained stays
        // drained.
        let admin = client(Role::Admin)?;
        let has_joined = |brick: &&BrickView| brick.state != BrickState::Silent;
        while admin.get::<Vec<BrickView>>("/v1/bricks")?.iter().filter(has_joined).count()
            < 2 * TRAYS
        {
            std::thread::sleep(Duration::from_millis(20));
        }
        network.iter().try_for_each(|network| network.register(&admin))?;

        let (url, token) = (controller.url(), settings.token_file(Role::Admin));
        print_line(format_args!(
            "The dashboard is at {url}/, and its token is in {}.\n{}Kernels and disks go under {}. In another terminal, try:\n\n  \
             export BRICKVM_CONTROLLER={url} BRICKVM_TOKEN_FILE={}\n  \
             brickvm rack create demo --kernel shared/probe.elf --memory 512M --cache 64M --cmdline 'fill;churn 256 2000000000 0'\n\n\
             Ctrl-C ends the rack, its VMs and its checkpoints.",
            token.display(),
            network.as_ref().map_or(String::new(), |network| network.describe() + "\n"),
            images.display(),
            shell_words::quote(&token.to_string_lossy()),
        ))?;
        signals.wait()?;
        drop(controller);
        agents.into_iter().for_each(Agent::stop_all);
        Ok(())
    }
}
