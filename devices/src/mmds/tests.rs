//! Tests of the metadata service's responses. Its stack is tested with Linux, in the lab.

use std::time::Duration;

use serde_json::json;

use super::*;
use crate::Device;

fn new_store() -> MmdsStore {
    let store = MmdsStore::default();
    *store.document.lock() = json!({ "a": { "b": "text", "c": {}, "n": 1 } });
    store
}

/// Returns the status code and the body of the response to `line` with one `header`.
fn ask(store: &MmdsStore, needs_token: bool, line: &str, header: &str) -> (u16, String) {
    let address = Ipv4Addr::UNSPECIFIED;
    let settings =
        MmdsSettings { interfaces: Vec::new(), address, needs_token, imds_compat: false };
    let request = format!("{line} HTTP/1.1\r\n{header}\r\n\r\n");
    assert_eq!(http::respond(&request.as_bytes()[..request.len() - 1], store, &settings), None);
    let response =
        String::from_utf8(http::respond(request.as_bytes(), store, &settings).unwrap()).unwrap();
    (response[9..12].parse().unwrap(), response.split_once("\r\n\r\n").unwrap().1.into())
}

#[test]
fn values_are_served_as_text_or_as_json() {
    let get = |path: &str, kind: &str| {
        ask(&new_store(), false, &format!("GET {path}"), &format!("accept: {kind}"))
    };
    assert_eq!(get("//a/", "*/*"), (200, "b\nc/\nn".into()));
    assert_eq!(get("/a/b", "*/*"), (200, "text".into()));
    assert_eq!(get("/a/b", "application/json"), (200, "\"text\"".into()));
    assert_eq!([get("/a/n", "*/*").0, get("/b", "*/*").0], [501, 404]);
}

#[test]
fn version_2_takes_only_its_own_tokens_until_they_expire_also_after_a_migration() {
    let (store, migrated) = (new_store(), MmdsStore::default());
    let put = |header: &str| ask(&store, true, "PUT /latest/api/token", header);
    let get =
        |store, token: &str| ask(store, true, "GET /a/b", &format!("X-metadata-token: {token}")).0;
    let (_, token) = put("x-aws-ec2-metadata-token-ttl-seconds: 600");
    migrated.restore(&store.save()).unwrap();
    let (stranger, expired) = (new_store(), store.issue_token(Duration::ZERO));
    assert_eq!([get(&store, &token), get(&migrated, &token)], [200; 2]);
    assert_eq!([get(&stranger, &token), get(&store, &expired), get(&store, "x")], [401; 3]);
    for header in [
        "a: b",
        "X-metadata-token-ttl-seconds: 21601",
        "X-metadata-token-ttl-seconds: 1\r\nX-Forwarded-For: a",
    ] {
        assert_eq!(put(header).0, 400, "{header}");
    }
}
