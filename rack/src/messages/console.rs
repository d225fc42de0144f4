//! The JSON of `POST /v1/consoles`, a long poll by which an agent sends its guests' output and gets
//! their input. It is apart from the heartbeats, so that it can be frequent while someone types.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use crate::Name;

/// How many of a VM's last bytes of output the controller keeps.
pub(crate) const HISTORY_SIZE: usize = 128 << 10;

/// Bytes that are Base64 in JSON.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Base64(pub(crate) Vec<u8>);

impl TryFrom<String> for Base64 {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        BASE64_STANDARD.decode(text).map(Self)
    }
}

impl From<Base64> for String {
    fn from(bytes: Base64) -> Self {
        BASE64_STANDARD.encode(bytes.0)
    }
}

/// A piece of one VMM's output.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ConsoleOutput {
    /// The position of `data` in all that the VMM has written.
    pub(crate) offset: u64,
    pub(crate) data: Base64,
    /// Whether the VMM does not run, and has written no more than this.
    pub(crate) is_finished: bool,
}

/// The output that the last reply has asked for, by VMM number.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ConsoleReport {
    pub(crate) name: Name,
    pub(crate) output: BTreeMap<u64, ConsoleOutput>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ConsoleReply {
    /// The VMMs whose output is wanted, each with the offset from which it is.
    pub(crate) wanted: BTreeMap<u64, u64>,
    /// What has been typed for each VMM. It is sent at most once.
    pub(crate) input: BTreeMap<u64, Base64>,
}
