//! The specification of a group, and changes to it.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{Name, require};

/// The most members of one group.
const MAX_MEMBERS: usize = 256;

/// Clones of one checkpoint behind one address, whose number follows their load.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct GroupSpec {
    /// The group's name, of up to 28 characters. Its members' names start with it.
    pub name: Name,
    /// The checkpoint that the members are clones of. Its first NIC must be on a managed network.
    pub checkpoint: Name,
    /// The least number of members, from 1 on.
    pub min: usize,
    /// The greatest number of members, up to 256.
    pub max: usize,
    /// The TCP port of the members, and of the group's address.
    pub port: u16,
    /// A path that a healthy member answers with a status of 2xx or 3xx. With it the group balances
    /// HTTP requests. Without it, the group balances connections, and a healthy member accepts one.
    pub health_check: Option<String>,
    /// The mean load of the members' vCPUs above which the group grows. The default is 70, unless
    /// `connections` is given.
    pub cpu_percent: Option<u8>,
    /// The mean number of connections for each member above which the group grows.
    pub connections: Option<u32>,
    /// The seconds for which the load must stay low before the group shrinks. The default is 60.
    #[serde(default = "default_cooldown_s")]
    pub cooldown_s: u32,
}

fn default_cooldown_s() -> u32 {
    60
}

impl GroupSpec {
    /// Returns the specification of a group of one member, which balances connections.
    pub fn new(name: Name, checkpoint: Name, port: u16) -> Self {
        Self {
            name,
            checkpoint,
            port,
            min: 1,
            max: 1,
            cooldown_s: default_cooldown_s(),
            ..Self::default()
        }
    }

    /// Sets the fields that `change` has.
    pub fn apply(&mut self, change: &GroupChange) {
        self.min = change.min.unwrap_or(self.min);
        self.max = change.max.unwrap_or(self.max);
        self.cpu_percent = change.cpu_percent.or(self.cpu_percent);
        self.connections = change.connections.or(self.connections);
        self.cooldown_s = change.cooldown_s.unwrap_or(self.cooldown_s);
    }

    pub(crate) fn validate(&self) -> Result<(), String> {
        require(self.name.len() <= 28, "a group's name can have at most 28 characters")?;
        let are_bounds_valid = 1 <= self.min && self.min <= self.max && self.max <= MAX_MEMBERS;
        require(are_bounds_valid, "min and max must be from 1 to 256, in that order")?;
        require(self.port > 0, "port must be from 1 to 65535")?;
        let is_percent = self.cpu_percent.is_none_or(|percent| (1..=100).contains(&percent));
        require(is_percent, "cpu_percent must be from 1 to 100")?;
        require(self.connections != Some(0), "connections must be at least 1")?;
        require((1..=3600).contains(&self.cooldown_s), "cooldown_s must be from 1 to 3600")?;
        // The path becomes one word of HAProxy's configuration.
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"/-._~?=&%".contains(&byte);
        let is_path = |path: &String| {
            path.starts_with('/') && path.len() <= 200 && path.bytes().all(is_plain)
        };
        require(
            self.health_check.as_ref().is_none_or(is_path),
            "health_check must be a path like /health, of up to 200 letters, digits and /-._~?=&%",
        )
    }
}

/// A change of a group's bounds or thresholds. A field that is left out keeps its value.
#[derive(Clone, Debug, Default, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
#[allow(missing_docs, reason = "they are those of `GroupSpec`")]
pub struct GroupChange {
    pub min: Option<usize>,
    pub max: Option<usize>,
    pub cpu_percent: Option<u8>,
    pub connections: Option<u32>,
    pub cooldown_s: Option<u32>,
}
