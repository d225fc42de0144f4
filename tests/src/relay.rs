//! A TCP proxy that injects network failures. It can hold traffic back at a chosen message, which
//! lets a test force an order of events without sleeping, and it can cut its connections.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::Duration;

use net::{Endpoint, Listener};
use parking_lot::{Condvar, Mutex};
use remote_mem::PAGE_SIZE;

use crate::{TestResult, eventually};

/// Longer than any test, so that the relay never ends a connection by itself.
const TIMEOUT: Duration = Duration::from_secs(3600);

/// The first byte of a CBOR text string, to which a length below 24 is added.
const CBOR_TEXT: u8 = 0x60;
/// The first byte of a CBOR map with one entry.
const CBOR_MAP_OF_ONE: u8 = 0xa1;

/// The traffic that a [`Relay`] holds back. Whatever follows in the same direction of the same
/// connection waits behind it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trap {
    /// The migration message of this name.
    Message(&'static str),
    /// The pages of a `handoff`, which travel on every connection but the first.
    PendingPages,
    /// Every byte, as in a partition.
    Everything,
}

impl Trap {
    /// Whether the trap holds `bytes` back. `connection` counts the relay's connections from 0.
    fn matches(self, connection: usize, bytes: &[u8]) -> bool {
        match self {
            Self::Message(name) => {
                // A message without fields is a frame's length and then its name. Any other is a map
                // with its name as the only key.
                let length = u8::try_from(name.len()).expect("names are short");
                let patterns = [&[length + 1, 0, 0, 0][..], &[CBOR_MAP_OF_ONE]]
                    .map(|start| [start, &[CBOR_TEXT + length], name.as_bytes()].concat());
                patterns
                    .iter()
                    .any(|pattern| bytes.windows(pattern.len()).any(|window| window == pattern))
            }
            Self::PendingPages => connection > 0 && bytes.len() >= PAGE_SIZE,
            Self::Everything => true,
        }
    }
}

type Hook = Box<dyn FnOnce() + Send>;

#[derive(Default)]
struct State {
    traps: Vec<Trap>,
    /// Counts the calls of [`Relay::set_traps`]. Each releases what is held, even if it sets the
    /// same traps again.
    generation: usize,
    triggered: Option<Trap>,
    hook: Option<(Trap, Hook)>,
    is_cut: bool,
    /// Both sockets of every connection so far. They are closed when it ends.
    streams: Vec<Weak<TcpStream>>,
}

/// The state that a [`Relay`] shares with the threads of its connections.
#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

/// A proxy on loopback that forwards each connection to one target. Dropping it closes them all.
pub struct Relay {
    listener: Listener,
    shared: Arc<Shared>,
}

impl Relay {
    /// Starts a relay to `target`, on a free port.
    pub fn to(target: &Endpoint) -> TestResult<Self> {
        let listener = Listener::bind(&"tcp://127.0.0.1:0".parse()?, false)?;
        let shared = Arc::new(Shared::default());
        let target = target.clone();
        let serving = shared.clone();
        listener.serve("relay", TIMEOUT, move |client| {
            let ends = target.connect(TIMEOUT).map(|server| {
                [client.into_socket(), server]
                    .map(|end| Arc::new(TcpStream::from(OwnedFd::from(end))))
            });
            if let Ok([client, server]) = ends {
                serving.serve(&client, &server);
            }
        })?;
        Ok(Self { listener, shared })
    }

    /// Returns the address to connect to in the place of the target's.
    pub fn url(&self) -> &Endpoint {
        self.listener.endpoint()
    }

    /// Releases any traffic that is held, and replaces the traps with `trap`.
    pub fn set_trap(&self, trap: Option<Trap>) {
        self.set_traps(trap.as_slice());
    }

    /// Like [`Self::set_trap`], for several traps at once.
    pub fn set_traps(&self, traps: &[Trap]) {
        let mut state = self.shared.state.lock();
        state.traps = traps.to_vec();
        state.generation += 1;
        state.triggered = None;
        self.shared.changed.notify_all();
    }

    /// Calls `hook` once, when traffic that matches `trap` next arrives, before that is held or
    /// forwarded. The hook must not use the relay.
    pub fn set_hook(&self, trap: Trap, hook: impl FnOnce() + Send + 'static) {
        self.shared.state.lock().hook = Some((trap, Box::new(hook)));
    }

    /// Waits until one of the current traps holds traffic back.
    pub fn wait_for_trap(&self) -> TestResult {
        eventually("a trap is triggered", || Ok(self.triggered().is_some()))
    }

    /// Returns the trap that has held traffic back since the traps were set, if any.
    pub fn triggered(&self) -> Option<Trap> {
        self.shared.state.lock().triggered
    }

    /// Cuts or restores the link. A cut closes every connection, and each new one while it lasts.
    pub fn set_cut(&self, cut: bool) {
        let mut state = self.shared.state.lock();
        state.is_cut = cut;
        if cut {
            for stream in state.streams.iter().filter_map(Weak::upgrade) {
                let _ = stream.shutdown(Shutdown::Both);
            }
        }
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.set_cut(true);
        self.set_trap(None);
    }
}

impl Shared {
    /// Forwards one connection in both directions, until both have closed.
    fn serve(&self, client: &Arc<TcpStream>, server: &Arc<TcpStream>) {
        let mut state = self.state.lock();
        if state.is_cut {
            return;
        }
        let connection = state.streams.len() / 2;
        state.streams.extend([client, server].map(Arc::downgrade));
        drop(state);
        thread::scope(|scope| {
            scope.spawn(|| self.forward(connection, client, server));
            self.forward(connection, server, client);
        });
    }

    /// Copies one direction of a connection, and blocks while a trap holds it.
    fn forward(&self, connection: usize, mut from: &TcpStream, mut to: &TcpStream) {
        let mut buffer = vec![0; 1 << 16];
        while let Ok(size @ 1..) = from.read(&mut buffer) {
            let mut state = self.state.lock();
            let matches = |trap: Trap| trap.matches(connection, &buffer[..size]);
            if let Some((_, hook)) = state.hook.take_if(|(trap, _)| matches(*trap)) {
                hook();
            }
            if let Some(&trap) = state.traps.iter().find(|trap| matches(**trap)) {
                let generation = state.generation;
                state.triggered = Some(trap);
                self.changed.wait_while(&mut state, |state| state.generation == generation);
            }
            drop(state);
            if to.write_all(&buffer[..size]).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Write);
    }
}
