//! A blocking client of the REST API, which finds the leader among several controllers.

use std::io::ErrorKind;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use rest::Fault;
use serde::Serialize;
use serde::de::DeserializeOwned;
use ureq::http::{Method, Request, StatusCode, Uri, header};

use crate::messages::Base64;
use crate::tls::ReloadingAgent;
use crate::{ClientTls, ConsoleText, Error, Name, Result};

/// The maximum size of a reply's body, in bytes.
const MAX_REPLY: u64 = 256 << 20;

/// A blocking client of a rack's controllers. Each call goes to the current leader.
#[derive(Clone)]
pub struct Client {
    agent: ReloadingAgent,
    urls: Vec<String>,
    /// The index of the URL to try first, modulo the number of URLs.
    current: Arc<AtomicUsize>,
    token: String,
    timeout: Duration,
}

/// The reason why one controller has not answered a request.
enum CallFailure {
    /// The request has not reached the controller.
    NotSent(String),
    /// The controller is a standby and has done nothing. Another may be about to become the leader.
    Standby(String),
    /// The controller may have carried the request out, but no reply has arrived.
    NoReply(String),
}

impl Client {
    /// Creates a client for the controllers at `urls`, without connecting yet.
    ///
    /// Fails if a URL, the token or a certificate is invalid. Unless `insecure` is set, a URL
    /// without TLS must be on loopback.
    pub fn new(urls: &[String], token: &str, tls: &ClientTls, insecure: bool) -> Result<Self> {
        let check = |url: &String| {
            let url = url.trim().trim_end_matches('/');
            let invalid = |cause: &str| Err(Error::Invalid(format!("{url:?} {cause}")));
            let uri = url.parse::<Uri>().unwrap_or_default();
            let host = uri.host().unwrap_or_default().trim_matches(['[', ']']);
            let is_local = host
                .parse()
                .map_or(host.eq_ignore_ascii_case("localhost"), |ip: std::net::IpAddr| {
                    ip.to_canonical().is_loopback()
                });
            match uri.scheme_str() {
                Some("http") if !is_local && !insecure => {
                    invalid("would get the token in clear text; use https://, or pass --insecure")
                }
                Some("http" | "https") => Ok(url.to_owned()),
                _ => invalid("is not a controller's URL; write https://HOST:PORT"),
            }
        };
        let (urls, token) = (urls.iter().map(check).collect::<Result<Vec<_>>>()?, token.trim());
        if urls.is_empty() || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(Error::Invalid(
                "it takes a controller's URL, and a token that is one word".into(),
            ));
        }
        let timeout = Duration::from_secs(30);
        Ok(Self {
            timeout,
            agent: tls.agent(timeout)?,
            urls,
            current: Arc::default(),
            token: token.to_owned(),
        })
    }

    /// Sets how long a call waits for a controller, or for an election. The default is 30 s.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Sends a `GET` request for `route`, such as `/v1/vms`, and parses the reply.
    pub fn get<T: DeserializeOwned>(&self, route: &str) -> Result<T> {
        self.call(&Method::GET, route, (), self.timeout)
    }

    /// Sends `body` to `route` with `POST`, and parses the reply.
    pub fn post<T: DeserializeOwned>(&self, route: &str, body: impl Serialize) -> Result<T> {
        self.call(&Method::POST, route, body, self.timeout)
    }

    /// Sends `body` to `route` with `PUT`, and parses the reply.
    pub fn put<T: DeserializeOwned>(&self, route: &str, body: impl Serialize) -> Result<T> {
        self.call(&Method::PUT, route, body, self.timeout)
    }

    /// Sends `body` to `route` with `PATCH`, and parses the reply.
    pub fn patch<T: DeserializeOwned>(&self, route: &str, body: impl Serialize) -> Result<T> {
        self.call(&Method::PATCH, route, body, self.timeout)
    }

    /// Sends a `DELETE` request for `route`.
    pub fn delete(&self, route: &str) -> Result<()> {
        self.call(&Method::DELETE, route, (), self.timeout)
    }

    /// Returns the console output of `vm` after the position `from`, and the position after that. If there
    /// is none, it waits for up to `wait`.
    pub fn read_console(&self, vm: &Name, from: u64, wait: Duration) -> Result<(Vec<u8>, u64)> {
        let ConsoleText { data, end } =
            self.get(&format!("/v1/vms/{vm}/console?from={from}&wait_ms={}", wait.as_millis()))?;
        Ok((serde_json::from_value::<Base64>(data.into())?.0, end))
    }

    /// Types `keys` on the console of `vm`.
    pub fn type_on_console(&self, vm: &Name, keys: &[u8]) -> Result<()> {
        self.post(
            &format!("/v1/vms/{vm}/console"),
            serde_json::json!({ "data": Base64(keys.into()) }),
        )
    }

    /// Tries the controllers in turn, each for up to `timeout`, and repeats that for up to
    /// `timeout` while any is a standby. A change that may have been made is never sent again.
    pub(crate) fn call<T: DeserializeOwned>(
        &self,
        method: &Method,
        route: &str,
        body: impl Serialize,
        timeout: Duration,
    ) -> Result<T> {
        let body =
            Some(serde_json::to_string(&body)?).filter(|body| body != "null").unwrap_or_default();
        let start = Instant::now();
        loop {
            let (mut causes, mut saw_standby) = (Vec::new(), false);
            for _ in &self.urls {
                let index = self.current.load(Ordering::Relaxed) % self.urls.len();
                let url = &self.urls[index];
                let failure = match self.send(method, &format!("{url}{route}"), &body, timeout) {
                    Ok(reply) => return parse_reply(reply),
                    Err(failure) => failure,
                };
                self.current.store(index + 1, Ordering::Relaxed);
                saw_standby |= matches!(failure, CallFailure::Standby(_));
                let (CallFailure::NotSent(cause)
                | CallFailure::Standby(cause)
                | CallFailure::NoReply(cause)) = &failure;
                if matches!(failure, CallFailure::NoReply(_)) && method != Method::GET {
                    return Err(Error::Unreachable(format!(
                        "{url}: {cause}; it may have got the request"
                    )));
                }
                causes.push(format!("{url}: {cause}"));
            }
            if !saw_standby || start.elapsed() >= timeout {
                return Err(Error::Unreachable(causes.join("; ")));
            }
            std::thread::sleep(Duration::from_millis(200));
        }
    }

    /// Sends one request to one controller, and returns the status and the body of the reply.
    fn send(
        &self,
        method: &Method,
        url: &str,
        body: &str,
        timeout: Duration,
    ) -> std::result::Result<(StatusCode, String), CallFailure> {
        // Giving up early on a connection helps only if there is another controller to try.
        let connect_timeout = if self.urls.len() > 1 { timeout / 6 } else { timeout };
        let round_trip = || {
            let request = Request::builder().method(method).uri(url);
            let request = request.header(header::AUTHORIZATION, format!("Bearer {}", self.token));
            let request = request.header(header::CONTENT_TYPE, "application/json").body(body)?;
            let agent = self.agent.current();
            let limits = agent.configure_request(request).timeout_global(Some(timeout));
            let mut reply = agent.run(limits.timeout_connect(Some(connect_timeout)).build())?;
            Ok((reply.status(), reply.body_mut().with_config().limit(MAX_REPLY).read_to_string()?))
        };
        let unsent = [
            ErrorKind::ConnectionRefused,
            ErrorKind::HostUnreachable,
            ErrorKind::NetworkUnreachable,
            ErrorKind::InvalidData,
        ];
        match round_trip() {
            Ok((StatusCode::SERVICE_UNAVAILABLE, text)) => {
                Err(CallFailure::Standby(error_message(&text)))
            }
            Ok(reply) => Ok(reply),
            Err(ureq::Error::Io(error)) if unsent.contains(&error.kind()) => {
                Err(CallFailure::NotSent(error.to_string()))
            }
            Err(
                error @ (ureq::Error::Timeout(ureq::Timeout::Connect)
                | ureq::Error::HostNotFound
                | ureq::Error::Rustls(_)),
            ) => Err(CallFailure::NotSent(error.to_string())),
            Err(error) => Err(CallFailure::NoReply(error.to_string())),
        }
    }
}

/// Extracts the message from the body of an error reply.
fn error_message(text: &str) -> String {
    serde_json::from_str::<Fault>(text)
        .map_or("the reply is not a controller's".into(), |body| body.fault_message)
}

/// Parses a successful reply, or turns any other into [`Error::Refused`].
fn parse_reply<T: DeserializeOwned>((status, text): (StatusCode, String)) -> Result<T> {
    if !status.is_success() {
        return Err(Error::Refused { status: status.as_u16(), message: error_message(&text) });
    }
    Ok(serde_json::from_str(if text.is_empty() { "null" } else { &text })?)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{self, Sender};

    use ureq::config::Config;
    use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
    use ureq::unversioned::transport::{DefaultConnector, NextTimeout};

    use super::*;

    /// A resolver that finds no host, and reports how long each request could have taken to connect.
    #[derive(Debug)]
    struct NoHosts(Sender<Option<Duration>>);

    impl Resolver for NoHosts {
        fn resolve(
            &self,
            _: &Uri,
            config: &Config,
            _: NextTimeout,
        ) -> std::result::Result<ResolvedSocketAddrs, ureq::Error> {
            self.0.send(config.timeouts().connect).unwrap();
            Err(ureq::Error::HostNotFound)
        }
    }

    #[test]
    fn connecting_has_a_shorter_timeout_only_if_there_is_another_controller() {
        for (controllers, seconds) in [(1, 30), (2, 5)] {
            let urls = vec!["http://localhost".to_owned(); controllers];
            let client = Client::new(&urls, "token", &ClientTls::default(), false).unwrap();
            let (sender, timeouts) = mpsc::channel();
            let config = Config::builder().proxy(None).build();
            client.agent.replace(ureq::Agent::with_parts(
                config,
                DefaultConnector::new(),
                NoHosts(sender),
            ));
            client.get::<()>("/").unwrap_err();
            assert_eq!(timeouts.try_recv(), Ok(Some(Duration::from_secs(seconds))));
        }
    }
}
