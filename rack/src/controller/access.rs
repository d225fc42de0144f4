//! Access control: tokens, projects and the audit log.

use ring::digest::{SHA256, digest};

use super::RequestError;
use super::bricks::MAX_AMOUNT;
use super::error::Result;
use super::records::Token;
use super::state::Rack;
use crate::spec::SHARED_FOLDER;
use crate::{Name, Project, Role, TokenSpec};

/// The number of entries that the audit log keeps.
const MAX_AUDIT_ENTRIES: u64 = 10_000;

/// Returns the SHA-256 of `secret`, under which its token is stored.
fn hash(secret: &str) -> String {
    crate::os::to_hex(digest(&SHA256, secret.as_bytes()).as_ref())
}

impl Rack {
    /// Returns the token that `secret` belongs to.
    pub(super) fn authenticate(&self, secret: &str) -> Result<TokenSpec> {
        self.records
            .tokens
            .get(&hash(secret))
            .map(|token| token.spec.clone())
            .ok_or(RequestError::Unauthenticated)
    }

    /// Appends `text` to the audit log, in the name of `caller`.
    pub(super) fn audit(&mut self, caller: &TokenSpec, text: String) {
        self.records
            .audit
            .append(Self::entry(&caller.name, caller.project.clone(), text), MAX_AUDIT_ENTRIES);
    }

    /// Returns all tokens, sorted by name.
    pub(crate) fn tokens(&self) -> Vec<TokenSpec> {
        let mut tokens =
            Vec::from_iter(self.records.tokens.values().map(|token| token.spec.clone()));
        tokens.sort_by(|a, b| a.name.cmp(&b.name));
        tokens
    }

    /// Returns the key of the token called `name`.
    fn hash_of(&self, name: &Name) -> Option<String> {
        self.records
            .tokens
            .iter()
            .find(|(_, token)| token.spec.name == *name)
            .map(|(hash, _)| hash.clone())
    }

    /// Creates a token, revokes any other of the same name, and returns the new secret.
    pub(super) fn reissue(&mut self, spec: TokenSpec) -> String {
        if let Some(old) = self.hash_of(&spec.name) {
            self.records.tokens.remove(&old);
        }
        let secret = crate::os::random_hex::<32>();
        self.records.tokens.put(hash(&secret), Token { spec });
        secret
    }

    /// Creates a token, and returns its secret. Fails if the name is taken or the project is
    /// unknown.
    pub(crate) fn issue(&mut self, spec: TokenSpec) -> Result<String> {
        spec.validate().map_err(RequestError::Invalid)?;
        if let Some(project) = &spec.project {
            self.project(project)?;
        }
        match self.hash_of(&spec.name) {
            Some(_) => Err(RequestError::Conflict(format!(
                "there is a token called {} already",
                spec.name
            ))),
            None => Ok(self.reissue(spec)),
        }
    }

    /// Revokes the token `name`, unless no admin token would be left.
    pub(crate) fn revoke(&mut self, name: &Name) -> Result<()> {
        let hash = self
            .hash_of(name)
            .ok_or_else(|| RequestError::NotFound(format!("there is no token called {name}")))?;
        if !self.tokens().iter().any(|other| other.role == Role::Admin && other.name != *name) {
            return Err(RequestError::Conflict(
                "it is the last admin's; make another first".into(),
            ));
        }
        self.records.tokens.remove(&hash);
        Ok(())
    }

    pub(super) fn project(&self, name: &Name) -> Result<&Project> {
        self.records
            .projects
            .get(name)
            .ok_or_else(|| RequestError::NotFound(format!("there is no project called {name}")))
    }

    /// Creates the project `name`, or replaces its limits.
    pub(crate) fn put_project(&mut self, name: Name, project: Project) -> Result<()> {
        if &*name == SHARED_FOLDER {
            return Err(RequestError::Invalid(
                "that is the name of the images that all projects share".into(),
            ));
        }
        if project.vcpus.max(project.memory_mib) > Some(MAX_AMOUNT) {
            return Err(RequestError::Invalid(format!(
                "a limit can be at most {MAX_AMOUNT}; leave it out for none"
            )));
        }
        self.records.projects.put(name, project);
        Ok(())
    }

    /// Removes the project `name`. Fails while it has VMs, checkpoints, shared segments or tokens.
    pub(crate) fn remove_project(&mut self, name: &Name) -> Result<()> {
        self.project(name)?;
        let tokens = self.records.tokens.values().map(|token| &token.spec.project);
        if tokens
            .chain(self.records.vms.values().map(|vm| &vm.spec.project))
            .chain(self.records.checkpoints.values().map(|checkpoint| &checkpoint.spec.project))
            .chain(self.records.shared.values().map(|shared| &shared.spec.project))
            .any(|project| project.as_ref() == Some(name))
        {
            return Err(RequestError::Conflict(format!(
                "the project {name} still has VMs, checkpoints, shared segments or tokens"
            )));
        }
        self.records.projects.remove(name);
        Ok(())
    }
}
