//! Projects and tokens.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::Name;

/// The quotas that the VMs of a project share. A limit that is left out does not apply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct Project {
    /// The maximum number of vCPUs.
    pub vcpus: Option<usize>,
    /// The maximum memory of VMs, guaranteed and grown, and of checkpoints. Additional replicas do not count.
    pub memory_mib: Option<usize>,
    /// The bridges that the project's operators may use.
    #[serde(default)]
    pub bridges: Vec<Name>,
}

/// What a token may do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// Read only, and only one project if the token names one.
    #[default]
    Viewer,
    /// Read and change the VMs of one project.
    Operator,
    /// Do anything except send heartbeats.
    Admin,
    /// Send the heartbeats of bricks, and nothing else.
    Brick,
}

/// A token, without its secret.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, ToSchema)]
#[non_exhaustive]
pub struct TokenSpec {
    /// The token's name, which appears in the audit log.
    pub name: Name,
    /// What the token may do.
    pub role: Role,
    /// The project that the token is confined to. An operator needs one, and a viewer may have one.
    pub project: Option<Name>,
}

impl TokenSpec {
    /// Fails if the role needs a project and has none, or has one and must not.
    pub(crate) fn validate(&self) -> Result<(), String> {
        match (self.role, &self.project) {
            (Role::Operator, None) => Err("an operator needs a project".into()),
            (Role::Admin | Role::Brick, Some(_)) => Err("this role cannot have a project".into()),
            _ => Ok(()),
        }
    }

    /// Returns whether the token may see what belongs to `project`.
    pub(crate) fn can_see(&self, project: Option<&Name>) -> bool {
        self.project.is_none() || self.project.as_ref() == project
    }
}
