//! The settings of a lease, and the timeouts that follow from them.

use std::time::Duration;

use net::{Endpoint, Tls};

use super::client::BrickClient;
use crate::RdmaSettings;

/// How a [`crate::Lease`] uses its bricks. The default is one replica, for one thread, without TLS.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LeaseSettings {
    /// The name under which bricks list the lease. It may have at most 128 bytes.
    pub name: String,
    /// How long a brick may be silent before its connections are replaced: 10 s by default. A lease
    /// with several replicas fails over after a twentieth of this time.
    pub timeout: Duration,
    /// The number of copies of each segment of a new lease, from 1 to [`crate::MAX_REPLICAS`]. Each
    /// copy is on a different brick.
    pub replicas: usize,
    /// The number of threads that may use the memory at once, such as a VM's vCPUs. A pager's
    /// workers and their connections grow with this number, as far as the host has cores.
    pub threads: usize,
    /// The RDMA port to use for `rdma://` bricks.
    pub rdma: RdmaSettings,
    /// The certificates for all bricks but those on Unix sockets. With RDMA, TLS protects the
    /// set-up but not the pages.
    pub tls: Option<Tls>,
}

impl Default for LeaseSettings {
    fn default() -> Self {
        Self {
            name: String::new(),
            timeout: Duration::from_secs(10),
            replicas: 1,
            threads: 1,
            rdma: RdmaSettings::default(),
            tls: None,
        }
    }
}

impl LeaseSettings {
    /// Returns a client for admin requests to the brick at `url`.
    pub(crate) fn client(&self, url: &Endpoint) -> BrickClient {
        BrickClient::new(url.clone(), self.timeout).with_tls(self.tls.clone())
    }

    /// Returns how long a brick may be silent before another replica is used in its place.
    pub(crate) fn failover_timeout(&self) -> Duration {
        self.timeout / 20
    }

    /// Returns the settings for a request that may delay others, and that can be retried later.
    pub(crate) fn with_short_timeout(&self) -> Self {
        Self { timeout: self.failover_timeout(), ..self.clone() }
    }
}
