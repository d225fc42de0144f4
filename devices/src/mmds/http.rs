//! Answers the guest's HTTP requests for metadata, as Firecracker's `docs/mmds/mmds-user-guide.md`
//! describes.

use std::ops::RangeInclusive;
use std::time::Duration;

use httparse::{EMPTY_HEADER, Request, Status};
use serde_json::Value;

use super::{MmdsSettings, MmdsStore};

/// The most bytes in a request.
pub(super) const MAX_REQUEST_SIZE: usize = 4096;
const MAX_HEADERS: usize = 32;

const TOKEN_PATH: &str = "/latest/api/token";
const TOKEN_LIFETIMES: RangeInclusive<u64> = 1..=21_600;
// Each header has Firecracker's name and EC2's.
const TOKEN_HEADERS: [&str; 2] = ["X-metadata-token", "X-aws-ec2-metadata-token"];
const LIFETIME_HEADERS: [&str; 2] =
    ["X-metadata-token-ttl-seconds", "X-aws-ec2-metadata-token-ttl-seconds"];

const BAD_REQUEST: &str = "400 Bad Request";
const NOT_FOUND: &str = "404 Not Found";
const PLAIN_TEXT: &str = "Content-Type: text/plain\r\n";

/// A response's further header lines and its body, or else its status and the cause.
type Reply = Result<(String, String), (&'static str, &'static str)>;

/// Returns the first of the headers `names` that `request` has, with its value.
fn header<'a>(request: &Request<'_, 'a>, names: &[&str]) -> Option<(&'a str, &'a str)> {
    let mut headers = request.headers.iter();
    let found =
        headers.find(|header| names.iter().any(|name| name.eq_ignore_ascii_case(header.name)))?;
    Some((found.name, str::from_utf8(found.value).ok()?.trim()))
}

fn issue_token(request: &Request, path: &str, store: &MmdsStore) -> Reply {
    if path != TOKEN_PATH {
        return Err((NOT_FOUND, "only /latest/api/token takes a PUT"));
    }
    // A proxy in the guest must not get tokens for its clients.
    if header(request, &["X-Forwarded-For"]).is_some() {
        return Err((BAD_REQUEST, "a request for a token cannot have X-Forwarded-For"));
    }
    let (name, seconds) = header(request, &LIFETIME_HEADERS)
        .and_then(|(name, value)| Some((name, value.parse().ok()?)))
        .filter(|(_, seconds)| TOKEN_LIFETIMES.contains(seconds))
        .ok_or((BAD_REQUEST, "X-metadata-token-ttl-seconds must be from 1 to 21600"))?;
    let token = store.issue_token(Duration::from_secs(seconds));
    Ok((format!("{PLAIN_TEXT}{name}: {seconds}\r\n"), token))
}

fn look_up(request: &Request, path: &str, store: &MmdsStore, settings: &MmdsSettings) -> Reply {
    let has_token = header(request, &TOKEN_HEADERS).is_some_and(|(_, token)| store.is_valid(token));
    if settings.needs_token && !has_token {
        return Err(("401 Unauthorized", "X-metadata-token is missing, invalid or expired"));
    }
    let document = store.document.lock();
    let value = document.pointer(path).filter(|_| !document.is_null());
    let wants_json =
        header(request, &["Accept"]).is_some_and(|(_, kind)| kind.contains("application/json"));
    match value.ok_or((NOT_FOUND, "there is no such resource"))? {
        value if wants_json && !settings.imds_compat => {
            Ok(("Content-Type: application/json\r\n".into(), value.to_string()))
        }
        Value::String(text) => Ok((PLAIN_TEXT.into(), text.clone())),
        Value::Object(members) => {
            let entry = |(name, value): (&String, &Value)| {
                format!("{name}{}", if value.is_object() { "/" } else { "" })
            };
            Ok((PLAIN_TEXT.into(), Vec::from_iter(members.iter().map(entry)).join("\n")))
        }
        _ => Err(("501 Not Implemented", "only objects and strings can be read as text")),
    }
}

/// Returns the response to the request that starts `input`, or `None` if that is incomplete.
pub(crate) fn respond(input: &[u8], store: &MmdsStore, settings: &MmdsSettings) -> Option<Vec<u8>> {
    let mut headers = [EMPTY_HEADER; MAX_HEADERS];
    let mut request = Request::new(&mut headers);
    let reply = match request.parse(input) {
        Ok(Status::Partial) if input.len() < MAX_REQUEST_SIZE => return None,
        Ok(Status::Partial) | Err(_) => Err((BAD_REQUEST, "the request is malformed or too large")),
        Ok(Status::Complete(_)) => {
            let parts = request.path.unwrap_or_default().split('/').filter(|part| !part.is_empty());
            let path = String::from_iter(parts.flat_map(|part| ["/", part]));
            match request.method {
                Some("GET") => look_up(&request, &path, store, settings),
                Some("PUT") => issue_token(&request, &path, store),
                _ => Err(("405 Method Not Allowed", "use GET or PUT")),
            }
        }
    };
    let (status, headers, body) = match reply {
        Ok((headers, body)) => ("200 OK", headers, body),
        Err((status, cause)) => (status, PLAIN_TEXT.into(), cause.into()),
    };
    let length = body.len();
    let head =
        format!("HTTP/1.1 {status}\r\n{headers}Content-Length: {length}\r\nConnection: close");
    Some(format!("{head}\r\n\r\n{body}").into())
}
