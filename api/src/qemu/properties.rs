//! An option's `key=value` list, in QEMU's syntax: `,,` for a literal comma, `nowait` for
//! `wait=off`, or a JSON object.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::str::FromStr;

use serde_json::Value;

use super::error::{ArgumentError, Result};

/// The properties of one option. Each is removed as it is read, and [`Self::finish`] rejects any
/// that are left.
pub(crate) struct Properties {
    /// The option's name, for error messages.
    option: &'static str,
    items: Vec<(String, String)>,
}

/// Splits `text` at single commas. A doubled comma is a literal one.
fn split(text: &str) -> Vec<String> {
    let mut items = vec![String::new()];
    let mut chars = text.chars().peekable();
    while let Some(character) = chars.next() {
        if character == ',' && chars.next_if_eq(&',').is_none() {
            items.push(String::new());
        } else {
            items.last_mut().expect("there is one").push(character);
        }
    }
    items
}

/// Appends a JSON value to `items`. The fields of nested objects get dotted keys, like
/// `file.driver`.
fn flatten(key: &str, value: Value, items: &mut Vec<(String, String)>) {
    match value {
        Value::Object(fields) => {
            let dot = if key.is_empty() { "" } else { "." };
            for (name, value) in fields {
                flatten(&format!("{key}{dot}{name}"), value, items);
            }
        }
        Value::Null => items.push((key.into(), String::new())),
        Value::String(text) => items.push((key.into(), text)),
        other => items.push((key.into(), other.to_string())),
    }
}

impl Properties {
    pub(super) fn empty(option: &'static str) -> Self {
        Self { option, items: Vec::new() }
    }

    /// Returns the fields of a JSON `object` as the properties of `option`.
    pub(crate) fn from_json(option: &'static str, object: Value) -> Self {
        let mut properties = Self::empty(option);
        flatten("", object, &mut properties.items);
        properties
    }

    /// Parses the value of `option`. A first item with no `=` is the value of the key `implied`,
    /// unless that is empty. Fails only on malformed JSON.
    pub(super) fn parse(option: &'static str, text: &str, implied: &str) -> Result<Self> {
        let mut properties = Self::empty(option);
        if text.starts_with('{') {
            return Ok(Self::from_json(
                option,
                serde_json::from_str(text).map_err(|cause| properties.error(cause))?,
            ));
        }
        for (index, item) in
            split(text).into_iter().enumerate().filter(|(_, item)| !item.is_empty())
        {
            let (key, value) = match (item.split_once('='), item.strip_prefix("no")) {
                (Some(pair), _) => pair,
                (None, _) if index == 0 && !implied.is_empty() => (implied, item.as_str()),
                (None, Some(key)) => (key, "off"),
                (None, None) => (item.as_str(), "on"),
            };
            properties.items.push((key.into(), value.into()));
        }
        Ok(properties)
    }

    /// Appends the properties of `later`, which override those with the same key.
    pub(super) fn merge(mut self, later: Self) -> Self {
        self.items.extend(later.items);
        self
    }

    /// Returns an error that names this option.
    pub(super) fn error(&self, cause: impl Display) -> ArgumentError {
        ArgumentError(format!("-{}: {cause}", self.option))
    }

    /// Returns an error that rejects `key=value`, and suggests what to use `instead`.
    pub(super) fn unsupported(&self, key: &str, value: &str, instead: &str) -> ArgumentError {
        self.error(format!("{key}={value:?} is not supported by brickvm; use {instead}"))
    }

    /// Takes every value of `key`.
    pub(super) fn take_all(&mut self, key: &str) -> Vec<String> {
        self.items.extract_if(.., |(name, _)| name == key).map(|(_, value)| value).collect()
    }

    /// Takes every value of `key`, and returns the last.
    pub(super) fn take(&mut self, key: &str) -> Option<String> {
        self.take_all(key).pop()
    }

    pub(super) fn has(&self, key: &str) -> bool {
        self.items.iter().any(|(name, _)| name == key)
    }

    /// Takes `key` if it has this `value`, and returns whether it had.
    pub(super) fn take_if(&mut self, key: &str, value: &str) -> bool {
        self.items.extract_if(.., |item| (&*item.0, &*item.1) == (key, value)).count() > 0
    }

    /// Like [`Self::take`], but fails if `key` is missing.
    pub(crate) fn take_required(&mut self, key: &str) -> Result<String> {
        self.take(key).ok_or_else(|| self.error(format!("{key} is missing")))
    }

    /// Takes `key`, and parses its value as a `T`.
    pub(super) fn take_parsed<T: FromStr<Err: Display>>(&mut self, key: &str) -> Result<Option<T>> {
        let Some(text) = self.take(key) else { return Ok(None) };
        text.parse().map(Some).map_err(|cause| self.error(format!("{key}={text:?}: {cause}")))
    }

    /// Takes `key` as a boolean, in any of QEMU's spellings.
    pub(super) fn take_bool(&mut self, key: &str) -> Result<Option<bool>> {
        match self.take(key).as_deref() {
            None => Ok(None),
            Some("on" | "yes" | "true" | "y") => Ok(Some(true)),
            Some("off" | "no" | "false" | "n") => Ok(Some(false)),
            Some(other) => Err(self.error(format!("{key}={other:?}: write on or off"))),
        }
    }

    /// Takes `key` as a size, and returns it in MiB. A number with no suffix counts units of `unit`
    /// bytes. Fails unless the size is a whole number of MiB.
    pub(super) fn take_mib(&mut self, key: &str, unit: u64) -> Result<Option<usize>> {
        let Some(text) = self.take(key) else { return Ok(None) };
        let bytes = text::parse_size(
            &text,
            parse_size::Config::new().with_binary().with_default_factor(unit),
        );
        let mib = bytes
            .ok()
            .filter(|bytes| bytes.is_multiple_of(1 << 20))
            .and_then(|bytes| (bytes >> 20).try_into().ok());
        mib.map(Some)
            .ok_or_else(|| self.error(format!("{key}={text:?}: write whole MiB, like 512M or 2G")))
    }

    /// Takes `key`, and fails if it has a value that is not `allowed`. This accepts properties that
    /// only ask for what brickvm does anyway.
    pub(super) fn expect_one_of(&mut self, key: &str, allowed: &[&str]) -> Result<()> {
        match self.take(key) {
            Some(value) if !allowed.contains(&value.as_str()) => {
                Err(self.unsupported(key, &value, &allowed.join(" or ")))
            }
            _ => Ok(()),
        }
    }

    /// Takes each of the boolean `keys`, and fails if one is given and differs from `state`.
    pub(super) fn expect_bools(&mut self, keys: &[&str], state: bool) -> Result<()> {
        let [supported, rejected] = if state { ["on", "off"] } else { ["off", "on"] };
        keys.iter().try_for_each(|key| match self.take_bool(key)? {
            Some(given) if given != state => Err(self.unsupported(key, rejected, supported)),
            _ => Ok(()),
        })
    }

    /// Takes the properties whose keys start with `key` and a dot, and returns them without that
    /// prefix. Returns `None` if there are none.
    pub(super) fn take_nested(&mut self, key: &str) -> Option<Self> {
        let prefix = format!("{key}.");
        let inner = self.items.extract_if(.., |(name, _)| name.starts_with(&prefix));
        let items =
            Vec::from_iter(inner.map(|(name, value)| (name[prefix.len()..].to_owned(), value)));
        (!items.is_empty()).then_some(Self { option: self.option, items })
    }

    /// Fails if a property that has not been taken is none of `keys`.
    pub(super) fn allow_only(&self, keys: &[&str]) -> Result<()> {
        match self.items.iter().find(|(key, _)| !keys.contains(&key.as_str())) {
            Some((key, _)) => Err(self.error(format!("{key:?} is not supported by brickvm"))),
            None => Ok(()),
        }
    }

    /// Fails if any property has not been taken.
    pub(crate) fn finish(self) -> Result<()> {
        self.allow_only(&[])
    }
}

/// Takes the property `key`, and removes the chardev or object with that id from
/// `all`. Fails if there is none, so that no back end is used twice.
pub(super) fn take_backend<T>(
    all: &mut BTreeMap<String, T>,
    properties: &mut Properties,
    key: &str,
) -> Result<T> {
    let id = properties.take_required(key)?;
    all.remove(&id).ok_or_else(|| {
        properties.error(format!("{key}={id:?} has not been declared, or is in use"))
    })
}
