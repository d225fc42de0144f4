//! A store that several controllers share, through the JSON gateway of etcd v3.
//!
//! The leader is the controller that has created the key `leader`, which lasts as long as its etcd
//! lease. Every commit compares that key's value, the *stamp*, and replaces it with the next. So a
//! commit is applied only while its sender leads, and only once, however often it is sent and
//! however late it arrives.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use parking_lot::Mutex;
use serde_json::{Value, json};

use super::{Election, Store};
use crate::tls::ReloadingAgent;
use crate::{ClientTls, Error, Result};

/// The maximum number of records in one reply. So many consoles' histories, the largest records, stay under the
/// limit of a reply.
const PAGE_SIZE: usize = 100;

/// One period of this controller's leadership.
struct Term {
    /// The id of the etcd lease that the key `leader` is attached to.
    lease: String,
    url: String,
    commits: u64,
    renewed: Instant,
}

impl Term {
    /// Returns the encoded value that the key `leader` has after `commits` commits.
    fn stamp(&self, commits: u64) -> String {
        encode(&format!("{} {commits} {}", self.lease, self.url))
    }
}

/// A client of an etcd cluster.
pub(super) struct Etcd {
    agent: ReloadingAgent,
    members: Vec<String>,
    /// The index of the member to try first, modulo the number of members.
    current: AtomicUsize,
    prefix: String,
    timeout: Duration,
    term: Mutex<Option<Term>>,
}

/// Encodes a key or a value in Base64, as the gateway requires.
fn encode(text: &str) -> String {
    BASE64_STANDARD.encode(text)
}

fn decode(value: &Value) -> Result<String> {
    let bytes = BASE64_STANDARD.decode(value.as_str().unwrap_or_default()).ok();
    let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
    text.ok_or_else(|| Error::Store("it has a record that is not text".into()))
}

impl Etcd {
    pub(super) fn new(
        members: &[String],
        prefix: &str,
        tls: &ClientTls,
        timeout: Duration,
    ) -> Result<Self> {
        Ok(Self {
            agent: tls.agent(timeout / 4)?,
            members: members.to_vec(),
            current: 0.into(),
            prefix: prefix.to_owned(),
            timeout,
            term: None.into(),
        })
    }

    fn key(&self, name: &str) -> String {
        encode(&format!("{}{name}", self.prefix))
    }

    /// Posts `request` to the members in turn, for as long as the cluster may need to elect a
    /// leader of its own, and returns the first successful reply.
    fn call(&self, route: &str, request: &Value) -> Result<Value> {
        let start = Instant::now();
        loop {
            let index = self.current.load(Ordering::Relaxed) % self.members.len();
            let send = || {
                // The `hasleader` header makes a member that is cut off from its cluster fail at
                // once.
                let post = self.agent.current().post(format!("{}/v3/{route}", self.members[index]));
                let mut reply =
                    post.header("Grpc-Metadata-hasleader", "true").send(request.to_string())?;
                let text = reply.body_mut().with_config().limit(64 << 20).read_to_string()?;
                let value: Value = serde_json::from_str(&text).map_err(|_| text.trim())?;
                if !reply.status().is_success() || !value["error"].is_null() {
                    return Err(text.trim().into());
                }
                Ok::<_, Box<dyn std::error::Error>>(value)
            };
            match send() {
                Ok(reply) => return Ok(reply),
                Err(cause) if start.elapsed() >= self.timeout => {
                    return Err(Error::Store(format!("etcd at {}: {cause}", self.members[index])));
                }
                Err(_) => self.current.store(index + 1, Ordering::Relaxed),
            }
            std::thread::sleep(Duration::from_millis(50));
        }
    }

    /// Runs `operations` and advances the stamp of `term` in one transaction, provided that
    /// `condition` holds of the key `leader`. Returns `None` on success, or else the URL of the
    /// actual leader.
    fn advance(
        &self,
        term: &mut Term,
        mut condition: Value,
        mut operations: Vec<Value>,
    ) -> Result<Option<String>> {
        let (key, stamp) = (self.key("leader"), term.stamp(term.commits + 1));
        condition["key"] = key.as_str().into();
        operations
            .push(json!({ "request_put": { "key": key, "value": stamp, "lease": term.lease } }));
        let read_leader = json!({ "request_range": { "key": key } });
        let reply = self.call(
            "kv/txn",
            &json!({ "compare": [condition], "success": operations, "failure": [read_leader] }),
        )?;
        let found = &reply["responses"][0]["response_range"]["kvs"][0]["value"];
        // Finding the new stamp means that an earlier attempt of this call has been applied.
        if reply["succeeded"] == true || *found == stamp {
            term.commits += 1;
            return Ok(None);
        }
        Ok(Some(decode(found)?.splitn(3, ' ').last().unwrap_or_default().to_owned()))
    }

    /// Reads all records, a page at a time. The pages are consistent, because only the leader
    /// writes.
    fn load(&self) -> Result<BTreeMap<String, String>> {
        let (mut records, mut next) = (BTreeMap::new(), "records/".to_owned());
        let folder = format!("{}records/", self.prefix);
        loop {
            let range = json!({ "key": self.key(&next), "range_end": self.key("records0"), "limit": PAGE_SIZE });
            let reply = self.call("kv/range", &range)?;
            for record in reply["kvs"].as_array().into_iter().flatten() {
                let key = decode(&record["key"])?;
                let name = key.strip_prefix(&folder).unwrap_or(&key);
                next = format!("records/{name}\0");
                records.insert(name.to_owned(), decode(&record["value"])?);
            }
            if reply["more"] != true {
                return Ok(records);
            }
            self.renew()?;
        }
    }
}

impl Store for Etcd {
    fn campaign(&self, url: &str) -> Result<Election> {
        self.resign();
        let reply = self.call("kv/range", &json!({ "key": self.key("leader") }))?;
        if let Some(stamp) = reply["kvs"][0].get("value") {
            return Ok(Election::Lost(
                decode(stamp)?.splitn(3, ' ').last().unwrap_or_default().into(),
            ));
        }
        let renewed = Instant::now();
        let granted = self.call("lease/grant", &json!({ "TTL": self.timeout.as_secs().max(1) }))?;
        let lease = granted["ID"].as_str().unwrap_or_default().to_owned();
        let mut term = Term { lease, url: url.to_owned(), commits: 0, renewed };
        let is_absent = json!({ "target": "CREATE", "create_revision": 0 });
        if let Some(leader) = self.advance(&mut term, is_absent, Vec::new())? {
            return Ok(Election::Lost(leader));
        }
        *self.term.lock() = Some(term);
        self.load().map(Election::Won)
    }

    fn renew(&self) -> Result<()> {
        let mut term = self.term.lock();
        let (term, now) = (term.as_mut().ok_or(Error::Deposed)?, Instant::now());
        if now - term.renewed >= self.timeout / 5 {
            // A lease that has expired is answered without an error, and without a time to live.
            let reply = self.call("lease/keepalive", &json!({ "ID": term.lease }))?;
            reply["result"].get("TTL").filter(|ttl| *ttl != "0").ok_or(Error::Deposed)?;
            term.renewed = now;
        }
        Ok(())
    }

    fn resign(&self) {
        if let Some(term) = self.term.lock().take() {
            let member = &self.members[self.current.load(Ordering::Relaxed) % self.members.len()];
            // If this fails, the lease expires.
            let _ = self
                .agent
                .current()
                .post(format!("{member}/v3/lease/revoke"))
                .send(json!({ "ID": term.lease }).to_string());
        }
    }

    fn commit(&self, changes: &[(String, Option<String>)]) -> Result<()> {
        let operation = |(name, value): &(String, Option<String>)| {
            let key = self.key(&format!("records/{name}"));
            match value {
                Some(value) => json!({ "request_put": { "key": key, "value": encode(value) } }),
                None => json!({ "request_delete_range": { "key": key } }),
            }
        };
        let mut term = self.term.lock();
        let term = term.as_mut().ok_or(Error::Deposed)?;
        let is_ours = json!({ "target": "VALUE", "value": term.stamp(term.commits) });
        let other_leader = self.advance(term, is_ours, changes.iter().map(operation).collect())?;
        if other_leader.is_some() { Err(Error::Deposed) } else { Ok(()) }
    }
}
