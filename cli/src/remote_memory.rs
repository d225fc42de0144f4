//! The options that put a guest's RAM on bricks. The main ones have environment variables, for a
//! VMM whose command line another program writes.

use anyhow::{Result, ensure};
use clap::Args;
use net::Endpoint;
use remote_mem::Policy;
use text::units::{self, parse_env};
use vmm::{Access, RemoteMemory, Settings};

use crate::choices;
use crate::private_brick::{self, PrivateBrick};

#[derive(Args, Default, PartialEq)]
#[command(next_help_heading = "Remote memory")]
pub(crate) struct RemoteMemoryOptions {
    /// A brick to keep the guest's RAM on: tcp://HOST:PORT, rdma://HOST:PORT or unix:PATH
    /// [variable: BRICKVM_BRICKS, with commas between them]
    #[arg(long, value_name = "URL")]
    brick: Vec<Endpoint>,
    /// How much guest RAM this host keeps; without --brick, the rest is on a private emulated brick
    /// [default with --brick: a quarter of its maximum] [variable: BRICKVM_CACHE_SIZE]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    pub(crate) cache: Option<usize>,
    /// Let the cache shrink below its size for as long as the guest waits for its memory during less
    /// than this share of the time [default: 0, which keeps the whole cache]
    #[arg(long, value_name = "PERCENT", value_parser = units::parse_percent)]
    max_stall: Option<f64>,
    /// Copies of each segment, each on another brick [default: 2 with two bricks or more]
    /// [variable: BRICKVM_REPLICAS]
    #[arg(long, value_name = "N", requires = "brick")]
    replicas: Option<u32>,
    /// Whether the guest reaches its bricks through a cache, or maps their memory [default: paged]
    #[arg(long, requires = "brick", value_parser = choices::enum_parser::<Access>(&["paged", "direct"]))]
    access: Option<Access>,
    /// With direct access, the RAM that is local; the guest sees the rest as another NUMA node
    #[arg(long, value_name = "SIZE", requires = "access", value_parser = units::parse_mib)]
    local: Option<usize>,
    /// What to evict from the cache [default: adaptive]
    #[arg(long, value_parser = choices::enum_parser::<Policy>(&["adaptive", "fifo", "random"]))]
    policy: Option<Policy>,
    /// Fetch only the 4 KiB pages that the guest misses: no read-ahead, and no huge pages
    #[arg(long)]
    no_prefetch: bool,
    /// Write changed pages back in the background once there are more than this [default: 32M]
    #[arg(long, value_name = "SIZE", value_parser = units::parse_mib)]
    max_dirty: Option<usize>,
}

impl RemoteMemoryOptions {
    /// Sets the remote memory in `settings`. With a cache size and no brick, it starts a private
    /// brick for a VM of up to `max_mib`, and returns the handle that keeps that brick alive.
    pub(crate) fn apply(
        &self,
        settings: &mut Settings,
        max_mib: usize,
    ) -> Result<Option<PrivateBrick>> {
        let parse_urls =
            |text: &str| text.split(',').map(str::parse).collect::<Result<Vec<Endpoint>, _>>();
        let mut bricks = match &self.brick[..] {
            [] => parse_env("BRICKVM_BRICKS", parse_urls)?.unwrap_or_default(),
            given => given.to_vec(),
        };
        let cache = self.cache.or(parse_env("BRICKVM_CACHE_SIZE", units::parse_mib)?);
        ensure!(
            self.max_stall.is_none() || cache.is_some() || !bricks.is_empty(),
            "--max-stall sizes the cache of a VM on bricks; give --cache or --brick too"
        );
        let needs_private_brick = cache.is_some() && bricks.is_empty();
        let private = needs_private_brick.then(|| private_brick::start(max_mib)).transpose()?;
        bricks.extend(private.as_ref().map(|brick| brick.url.clone()));

        // A cache of 0 would stand for the default.
        let mut remote = RemoteMemory::new(bricks, cache.map_or(0, |mib| mib.max(1)));
        remote.replicas = self.replicas.or(parse_env("BRICKVM_REPLICAS", str::parse)?);
        remote.access = self.access.unwrap_or_default();
        remote.local_mib = self.local.unwrap_or(0);
        remote.policy = self.policy.unwrap_or_default();
        remote.prefetch = !self.no_prefetch;
        remote.max_stall_percent = self.max_stall.unwrap_or(0.0);
        remote.max_dirty_mib = self.max_dirty.unwrap_or(remote.max_dirty_mib);
        settings.remote_memory = Some(remote).filter(|remote| !remote.bricks.is_empty());
        Ok(private)
    }
}
