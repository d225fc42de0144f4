//! The names of a rack's objects.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// The name of a VM, a brick or another of a rack's objects: 1 to 40 letters, digits, `-` and `_`, starting
/// with a letter or a digit.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "String")]
pub struct Name(String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_alphanumeric = |letter: char| letter.is_ascii_alphanumeric();
        let is_valid = text.len() <= 40
            && text.starts_with(is_alphanumeric)
            && text.chars().all(|letter| is_alphanumeric(letter) || "-_".contains(letter));
        if !is_valid {
            return Err(
                "a name is up to 40 letters, digits, - and _, and starts with a letter or a digit"
                    .into(),
            );
        }
        Ok(Self(text))
    }
}

impl FromStr for Name {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        text.to_owned().try_into()
    }
}

impl Default for Name {
    fn default() -> Self {
        Self("default".into())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

impl std::ops::Deref for Name {
    type Target = str;

    fn deref(&self) -> &str {
        &self.0
    }
}
