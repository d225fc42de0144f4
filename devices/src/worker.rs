//! A device's own thread. Any access to guest memory may wait for a brick, so none is shared.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use confine::Role;
use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use parking_lot::{Mutex, MutexGuard};
use vmm_sys_util::eventfd::EventFd;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Order {
    Pause,
    Run,
    End,
}

/// Makes a device's thread look for work.
#[derive(Clone)]
pub struct Kick(Arc<EventFd>);

impl Kick {
    /// A virtio device can name it as its source.
    pub fn new() -> io::Result<Self> {
        Ok(Self(Arc::new(EventFd::new(libc::EFD_NONBLOCK | libc::EFD_CLOEXEC)?)))
    }

    /// Wakes the thread.
    pub fn send(&self) {
        self.0.write(1).expect("the counter has 64 bits");
    }

    pub(crate) fn eventfd(&self) -> &EventFd {
        &self.0
    }
}

impl AsRawFd for Kick {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_raw_fd()
    }
}

pub(crate) struct Worker {
    /// Locked for as long as the work runs.
    order: Arc<Mutex<Order>>,
    kick: Kick,
    thread: Option<JoinHandle<()>>,
}

/// Waits for edges, so nothing needs to be read, and a source that must wait wakes nobody.
struct Sources(Vec<RawFd>);

impl MutEventSubscriber for Sources {
    fn init(&mut self, ops: &mut EventOps) {
        for &source in &self.0 {
            // A plain file cannot be waited for, and never needs to be.
            let _ = ops.add(Events::new_raw(source, EventSet::IN | EventSet::EDGE_TRIGGERED));
        }
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {}
}

impl Worker {
    /// Unless it is paused, as it is at first, the worker calls `work` after each `kick` and
    /// whenever more comes from its `sources`. `work` does all that it can, or kicks again.
    pub(crate) fn spawn(
        name: &str,
        role: Role,
        kick: Kick,
        sources: Vec<RawFd>,
        mut work: impl FnMut() + Send + 'static,
    ) -> io::Result<Self> {
        let mut events = EventManager::new().map_err(io::Error::other)?;
        events.add_subscriber(Sources(sources.into_iter().chain([kick.0.as_raw_fd()]).collect()));
        let order = Arc::new(Mutex::new(Order::Pause));
        let orders = order.clone();
        let run = move || {
            role.assume();
            loop {
                events.run().expect("the epoll descriptor is valid");
                let order = orders.lock();
                match *order {
                    Order::Pause => {}
                    Order::Run => work(),
                    Order::End => return,
                }
                MutexGuard::unlock_fair(order);
            }
        };
        Ok(Self { order, kick, thread: Some(thread::Builder::new().name(name.into()).spawn(run)?) })
    }

    pub(crate) fn kick(&self) {
        self.kick.send();
    }

    pub(crate) fn pause(&self) {
        *self.order.lock() = Order::Pause;
    }

    pub(crate) fn resume(&self) {
        *self.order.lock() = Order::Run;
        self.kick();
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        *self.order.lock() = Order::End;
        self.kick();
        self.thread.take().map(JoinHandle::join);
    }
}
