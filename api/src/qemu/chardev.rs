//! Character devices (`-chardev`, `-serial`, `-qmp` and `-mon`): the host's end of the serial
//! console and of QMP.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd, RawFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use net::{Endpoint, Listener, Socket, Stream};
use parking_lot::Mutex;
use vmm::Console;

use super::error::{ArgumentError, Result};
use super::options::Options;
use super::properties::{Properties, take_backend};
use super::pty::Pty;
use super::uri::parse_uri;

/// The timeout for connecting, and for a write to a peer that does not read.
const TIMEOUT: Duration = Duration::from_secs(10);

/// A character device's back end: the host's end of a byte stream.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the names are QEMU's")]
pub enum Chardev {
    Null,
    Stdio,
    File {
        path: PathBuf,
        append: bool,
    },
    Client(Endpoint),
    Server {
        url: Endpoint,
        wait: bool,
    },
    /// A listening Unix socket that the process has inherited.
    Inherited {
        fd: RawFd,
        wait: bool,
    },
    Pty,
}

/// The declared chardevs that nothing has taken yet, by id.
pub(super) type Chardevs = BTreeMap<String, Chardev>;

/// Parses a socket chardev at `uri`, which is a client unless it has `server=on`.
fn parse_socket(properties: &mut Properties, uri: &str) -> Result<Chardev> {
    let url = parse_uri(uri).map_err(|cause| properties.error(cause))?;
    properties.expect_bools(&["nodelay"], true)?;
    properties.expect_bools(&["delay"], false)?;
    let is_server = properties.take_bool("server")? == Some(true);
    let wait = properties.take_bool("wait")? != Some(false);
    Ok(if is_server { Chardev::Server { url, wait } } else { Chardev::Client(url) })
}

/// Parses every `-chardev`.
pub(super) fn parse_chardevs(options: &mut Options) -> Result<Chardevs> {
    let mut all = Chardevs::new();
    for mut properties in options.take_lists("chardev", "backend")? {
        let chardev = match properties.take_required("backend")?.as_str() {
            "null" => Chardev::Null,
            // Ctrl-C goes to the guest, and Ctrl-A x quits.
            "stdio" => {
                properties.expect_bools(&["signal"], false)?;
                properties.take_bool("mux")?;
                Chardev::Stdio
            }
            "file" => Chardev::File {
                path: properties.take_required("path")?.into(),
                append: properties.take_bool("append")? == Some(true),
            },
            "pty" => Chardev::Pty,
            "socket" if properties.has("fd") => {
                if properties.take_bool("server")? != Some(true) {
                    return Err(properties.error("a socket with fd needs server=on"));
                }
                let wait = properties.take_bool("wait")? != Some(false);
                Chardev::Inherited { fd: properties.take_parsed("fd")?.unwrap_or_default(), wait }
            }
            "socket" => {
                let uri = match properties.take("path") {
                    Some(path) => format!("unix:{path}"),
                    None => format!(
                        "tcp:{}:{}",
                        properties.take("host").unwrap_or_default(),
                        properties.take_required("port")?
                    ),
                };
                parse_socket(&mut properties, &uri)?
            }
            other => {
                return Err(properties.unsupported(
                    "backend",
                    other,
                    "socket, stdio, pty, file or null",
                ));
            }
        };
        if all.insert(properties.take_required("id")?, chardev).is_some() {
            return Err(properties.error("two have the same id"));
        }
        properties.finish()?;
    }
    Ok(all)
}

/// Parses the shorthand that `-serial` and `-qmp` take, such as `stdio`, `chardev:ID` or
/// `unix:PATH,server=on`.
fn parse_shorthand(option: &'static str, text: &str, chardevs: &mut Chardevs) -> Result<Chardev> {
    match text.split_once(':').unwrap_or((text, "")) {
        ("null" | "none", "") => Ok(Chardev::Null),
        ("stdio", "") | ("mon", "stdio") => Ok(Chardev::Stdio),
        ("pty", "") if option == "serial" => Ok(Chardev::Pty),
        ("file", path) => Ok(Chardev::File { path: path.into(), append: false }),
        ("chardev", id) => {
            take_backend(chardevs, &mut Properties::parse(option, id, "chardev")?, "chardev")
        }
        _ => {
            let mut properties = Properties::parse(option, &format!("address={text}"), "")?;
            let uri = properties.take_required("address")?;
            let chardev = parse_socket(&mut properties, &uri)?;
            properties.finish()?;
            Ok(chardev)
        }
    }
}

/// Returns the console's chardev, from `-serial`, `-nographic` or an `isa-serial` `device`. Fails
/// if more than one serial port is given.
pub(super) fn serial(
    options: &mut Options,
    chardevs: &mut Chardevs,
    device: Option<Chardev>,
) -> Result<Chardev> {
    let defaults_to_stdio = options.take_flag("nographic") && !options.take_flag("nodefaults");
    let given = options.take_all("serial");
    let given = given
        .iter()
        .filter(|text| *text != "none" || device.is_none())
        .map(|text| parse_shorthand("serial", text, chardevs));
    let mut all = given.chain(device.clone().map(Ok)).collect::<Result<Vec<_>>>()?;
    match all.pop() {
        Some(_) if !all.is_empty() => Err(ArgumentError("a VM has only one serial port".into())),
        None if defaults_to_stdio => Ok(Chardev::Stdio),
        chardev => Ok(chardev.unwrap_or(Chardev::Null)),
    }
}

/// Returns the chardevs of every `-qmp` and `-mon`. The human monitor is not supported.
pub(super) fn monitors(options: &mut Options, chardevs: &mut Chardevs) -> Result<Vec<Chardev>> {
    let mut all = options
        .take_all("qmp")
        .iter()
        .map(|text| parse_shorthand("qmp", text, chardevs))
        .collect::<Result<Vec<_>>>()?;
    for mut properties in options.take_lists("mon", "chardev")? {
        properties.take("id");
        match properties.take("mode").as_deref() {
            Some("control") => all.push(take_backend(chardevs, &mut properties, "chardev")?),
            other => {
                return Err(properties.unsupported("mode", other.unwrap_or("readline"), "control"));
            }
        }
        properties.expect_bools(&["pretty"], false)?;
        properties.finish()?;
    }
    if all.contains(&Chardev::Pty) {
        return Err(ArgumentError("QMP on a pty is not supported by brickvm; use a socket".into()));
    }
    Ok(all)
}

/// The most clients that a server chardev serves at once.
const MAX_CLIENTS: usize = 64;

/// An open [`Chardev`]. A server listens until this is dropped.
#[derive(Default)]
pub struct OpenChardev {
    /// The input and the output of a peer that was connected when the chardev was opened.
    first_peer: Option<[File; 2]>,
    listener: Option<Listener>,
    pty: Option<Pty>,
}

/// Splits a connected socket into an input, which never times out, and an output, which does.
fn split_socket(socket: Socket) -> io::Result<[File; 2]> {
    socket.set_read_timeout(None)?;
    socket.set_write_timeout(Some(TIMEOUT))?;
    Ok([socket.try_clone()?, socket].map(|socket| OwnedFd::from(socket).into()))
}

impl Chardev {
    /// Parses the value of brickvm's `--qmp`: QEMU's shorthand, or just a URL or a path. A socket
    /// is always a server.
    pub fn for_qmp(text: &str) -> Result<Self> {
        let text = if text.contains(':') || text == "stdio" {
            text.into()
        } else {
            format!("unix:{text}")
        };
        Ok(match parse_shorthand("qmp", &text, &mut Chardevs::new())? {
            Self::Client(url) => Self::Server { url, wait: false },
            other => other,
        })
    }

    /// Opens the chardev. A server with `wait` blocks until its first client connects. Unless
    /// `insecure` is set, a server listens only on this host, and a TCP peer on this host must be
    /// root or this process's user.
    pub fn open(&self, insecure: bool) -> io::Result<OpenChardev> {
        let empty_input = || File::open("/dev/null");
        let open_error = |name: &dyn std::fmt::Debug, cause| {
            io::Error::other(format!("cannot use {name:?}: {cause}"))
        };
        let first_peer = match self {
            Self::Null => [empty_input()?, File::options().write(true).open("/dev/null")?],
            Self::Stdio => [
                io::stdin().as_fd().try_clone_to_owned()?,
                io::stdout().as_fd().try_clone_to_owned()?,
            ]
            .map(File::from),
            Self::File { path, append } => {
                let open = || {
                    File::options()
                        .create(true)
                        .write(true)
                        .append(*append)
                        .truncate(!append)
                        .open(path)
                };
                let file = confine::take_passed(path).pop().map_or_else(open, Ok);
                [empty_input()?, file.map_err(|cause| open_error(path, cause))?]
            }
            Self::Client(url) => {
                let failed = |cause| open_error(&url.to_string(), cause);
                let socket = url.connect(TIMEOUT).map_err(failed)?;
                if !insecure && matches!(url, Endpoint::Tcp(_)) {
                    net::check_server_user(&socket).map_err(io::Error::other).map_err(failed)?;
                }
                split_socket(socket)?
            }
            Self::Server { url, wait } => {
                let listener = Listener::bind(url, insecure).map_err(io::Error::other)?;
                return OpenChardev::listen(
                    if insecure { listener } else { listener.own_user_only() },
                    *wait,
                );
            }
            Self::Inherited { fd, wait } => {
                let listener = Listener::from_unix_socket(confine::take_inherited(*fd)?.into());
                return OpenChardev::listen(
                    listener.map_err(|cause| open_error(fd, cause))?,
                    *wait,
                );
            }
            Self::Pty => {
                let pty = Pty::open().map_err(|cause| open_error(&"/dev/ptmx", cause))?;
                return Ok(OpenChardev { pty: Some(pty), ..OpenChardev::default() });
            }
        };
        Ok(OpenChardev { first_peer: Some(first_peer), ..OpenChardev::default() })
    }
}

impl OpenChardev {
    /// Serves clients from `listener`. With `wait`, blocks until the first one connects.
    fn listen(listener: Listener, wait: bool) -> io::Result<Self> {
        let accept = || {
            log::info!("waiting for a connection at {}", listener.endpoint());
            split_socket(listener.accept()?)
        };
        let first_peer = wait.then(accept).transpose()?;
        Ok(Self {
            first_peer,
            listener: Some(listener.with_max_connections(MAX_CLIENTS)),
            pty: None,
        })
    }

    /// Returns the path of the terminal, if the chardev is a pty.
    pub fn pty_path(&self) -> Option<&Path> {
        self.pty.as_ref().map(|pty| &*pty.path)
    }

    /// Calls `serve` with each peer's input and output, on a thread called `name`.
    pub(crate) fn serve(
        &mut self,
        name: &'static str,
        serve: impl Fn([File; 2]) + Clone + Send + Sync + 'static,
    ) -> io::Result<()> {
        if let Some(first_peer) = self.first_peer.take() {
            let serve = serve.clone();
            thread::Builder::new().name(name.into()).spawn(move || serve(first_peer))?;
        }
        let serve =
            move |stream: Stream| split_socket(stream.into_socket()).into_iter().for_each(&serve);
        self.listener.as_ref().map_or(Ok(()), |listener| listener.serve(name, TIMEOUT, serve))
    }

    /// Connects the chardev to a new guest console. On a server, the newest client gets the output,
    /// which is dropped while there is no client.
    pub fn console(&mut self) -> io::Result<Console> {
        if let Some(pty) = &self.pty {
            return pty.console();
        } else if let (None, Some([input, output])) = (&self.listener, &self.first_peer) {
            return Console::new(input, output);
        }
        let (input, to_guest) = io::pipe()?;
        let (mut from_guest, output) = io::pipe()?;
        let first_peer =
            self.first_peer.as_ref().map(|[_, output]| output.try_clone()).transpose()?;
        let client = Arc::new(Mutex::new(first_peer));
        let to_guest = Arc::new(to_guest);
        let latest = client.clone();
        self.serve("console", move |[mut input, output]| {
            *latest.lock() = Some(output);
            // `dyn` keeps `io::copy` from using splice(2), which locks the pipe while it waits.
            let _ = io::copy(&mut input as &mut dyn Read, &mut &*to_guest);
        })?;
        thread::Builder::new().name("console".into()).spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(size @ 1..) = from_guest.read(&mut buffer) {
                client.lock().take_if(|client| client.write_all(&buffer[..size]).is_err());
            }
        })?;
        Console::new(input, output)
    }
}
