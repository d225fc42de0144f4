//! The `arguments` member of a QMP request.

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::QmpError;

/// A command's arguments. Each is removed as it is read, and [`Self::finish`] rejects any that are
/// left.
pub(super) struct Arguments(pub(super) Map<String, Value>);

impl Arguments {
    /// Takes the argument `name`, if it was given. Fails if it has the wrong type.
    pub(super) fn optional<T: DeserializeOwned>(
        &mut self,
        name: &str,
    ) -> Result<Option<T>, QmpError> {
        let invalid =
            |cause| QmpError::generic(format!("Invalid parameter type for '{name}': {cause}"));
        self.0.remove(name).map(|value| serde_json::from_value(value).map_err(invalid)).transpose()
    }

    /// Takes the argument `name`. Fails if it is missing or has the wrong type.
    pub(super) fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T, QmpError> {
        self.optional(name)?
            .ok_or_else(|| QmpError::generic(format!("Parameter '{name}' is missing")))
    }

    /// Fails if any argument has not been taken.
    pub(super) fn finish(self) -> Result<(), QmpError> {
        self.allow_only(&[])
    }

    /// Fails if an argument that has not been taken is none of `names`.
    pub(super) fn allow_only(&self, names: &[&str]) -> Result<(), QmpError> {
        match self.0.keys().find(|name| !names.contains(&name.as_str())) {
            Some(name) => Err(QmpError::generic(format!(
                "Parameter '{name}' is unexpected, or not supported by brickvm"
            ))),
            None => Ok(()),
        }
    }
}
