//! A table of records, which remembers what has changed since the last commit.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::ops::Deref;
use std::str::FromStr;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::store::Changes;
use crate::{Entry, Error, Result};

pub(super) fn to_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("all text in a record has come from JSON")
}

/// The records of one kind, with the keys that have changed since the last commit.
pub(in crate::controller) struct Table<K, V> {
    name: &'static str,
    rows: BTreeMap<K, V>,
    changed: BTreeSet<K>,
}

impl<K, V> Deref for Table<K, V> {
    type Target = BTreeMap<K, V>;

    fn deref(&self) -> &Self::Target {
        &self.rows
    }
}

impl<K: Ord + Clone + Display + FromStr, V: Serialize + DeserializeOwned> Table<K, V> {
    /// Parses the records in `stored` whose keys start with `name/`.
    pub(super) fn load(name: &'static str, stored: &BTreeMap<String, String>) -> Result<Self> {
        let (first, mut rows) = (format!("{name}/"), BTreeMap::new());
        // In ASCII, `0` follows `/`.
        for (key, value) in stored.range(first.clone()..format!("{name}0")) {
            let damaged = |cause| Error::Store(format!("its record {key:?} is damaged: {cause}"));
            let id = key[first.len()..].parse().map_err(|_| damaged("that is no key".into()))?;
            rows.insert(
                id,
                serde_json::from_str(value).map_err(|error| damaged(error.to_string()))?,
            );
        }
        Ok(Self { name, rows, changed: BTreeSet::new() })
    }

    pub(in crate::controller) fn put(&mut self, key: K, value: V) {
        self.changed.insert(key.clone());
        self.rows.insert(key, value);
    }

    pub(in crate::controller) fn remove(&mut self, key: &K) {
        self.changed.insert(key.clone());
        self.rows.remove(key);
    }

    pub(super) fn take_changes(&mut self) -> Changes {
        let change = |key: K| (format!("{}/{key}", self.name), self.rows.get(&key).map(to_json));
        std::mem::take(&mut self.changed).into_iter().map(change).collect()
    }
}

impl Table<u64, Entry> {
    /// Appends `entry`, and drops the oldest entry if there are then more than `limit`.
    pub(in crate::controller) fn append(&mut self, entry: Entry, limit: u64) {
        let index = self.last_key_value().map_or(0, |(last, _)| last + 1);
        self.put(index, entry);
        if let Some(oldest) = index.checked_sub(limit) {
            self.remove(&oldest);
        }
    }
}
