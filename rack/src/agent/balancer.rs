//! The thread that looks after one group's HAProxy.
//!
//! HAProxy has a network namespace of its own, which a veth pair joins to the group's bridge. So the
//! group's address is not the host's, and it ends with the process. Like a VMM, it outlives the agent.

use std::fs::{self, File};
use std::process::Child;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{env, io, thread};

use nix::net::if_::if_nametoindex;
use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::Signal;
use parking_lot::Mutex;

use super::instance::{BALANCERS, Instance};
use super::{AgentSettings, haproxy, rtnetlink, sandbox, tap};
use crate::Result;
use crate::messages::{BalancerReport, DesiredBalancer, VmmState};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The least time from one start of HAProxy to the next.
const RESTART_INTERVAL: Duration = Duration::from_secs(2);
/// The name of the link in the namespace.
const INNER_LINK: &str = "group";

#[derive(Default)]
struct Mailbox {
    desired: Option<DesiredBalancer>,
    must_stop: bool,
    report: BalancerReport,
    has_finished: bool,
}

/// A handle to the thread of one balancer.
pub(super) struct BalancerWorker(Arc<Mutex<Mailbox>>);

impl BalancerWorker {
    /// Starts the thread for the balancer `number`, which may be running already.
    pub(super) fn start(number: u64, settings: &Arc<AgentSettings>) -> Result<Self> {
        let (mailbox, instance) =
            (Arc::<Mutex<Mailbox>>::default(), Instance::new(BALANCERS, number, settings));
        let (balancer, shared) =
            (Balancer { instance, settings: settings.clone(), child: None }, mailbox.clone());
        crate::os::spawn("balancer", move || balancer.run(&shared)).map(|()| Self(mailbox))
    }

    pub(super) fn set_desired(&self, desired: DesiredBalancer) {
        self.0.lock().desired = Some(desired);
    }

    /// Asks the thread to stop HAProxy and clean up, and returns whether that is done.
    pub(super) fn request_stop(&self) -> bool {
        let mut mailbox = self.0.lock();
        mailbox.must_stop = true;
        mailbox.has_finished
    }

    /// Returns the latest report, or `None` once the balancer has been cleaned up.
    pub(super) fn report(&self) -> Option<BalancerReport> {
        let mailbox = self.0.lock();
        (!mailbox.has_finished).then(|| mailbox.report.clone())
    }
}

struct Balancer {
    instance: Instance,
    settings: Arc<AgentSettings>,
    /// The supervisor process, if this agent has started it.
    child: Option<Child>,
}

impl Balancer {
    /// Returns the name of the link that is a port of the bridge.
    fn outer_link(&self) -> String {
        format!("bvmlb{:x}", self.instance.number)
    }

    fn run(mut self, mailbox: &Mutex<Mailbox>) {
        let mut next_start = Instant::now();
        while !mailbox.lock().must_stop {
            let desired = mailbox.lock().desired.clone();
            let failed = |problem| {
                Some(BalancerReport { problem: Some(problem), ..BalancerReport::default() })
            };
            let report = match desired {
                // It does not answer while it starts.
                Some(desired) if self.instance.is_alive() => {
                    haproxy::reconcile(&self.instance.folder, &desired).ok()
                }
                Some(desired) if Instant::now() >= next_start => {
                    next_start = Instant::now() + RESTART_INTERVAL;
                    self.clean_up();
                    self.start(&desired).err().and_then(|cause| failed(cause.to_string()))
                }
                Some(_) if self.child.is_some() => match self.instance.exit_state() {
                    VmmState::Failed(cause) => failed(cause),
                    _ => None,
                },
                _ => None,
            };
            report.into_iter().for_each(|report| mailbox.lock().report = report);
            let _ = self.instance.rotate_output();
            thread::sleep(POLL_INTERVAL);
        }
        self.clean_up();
        mailbox.lock().has_finished = true;
    }

    /// Ends HAProxy if it runs, and removes its link and its folder.
    fn clean_up(&mut self) {
        while self.instance.is_alive() {
            self.instance.signal(Signal::SIGKILL);
            thread::sleep(Duration::from_millis(20));
        }
        self.child.take().into_iter().for_each(|mut child| _ = child.wait());
        // The kernel removes the link with its namespace, but only after a while.
        let _ = if_nametoindex(&*self.outer_link()).map(rtnetlink::delete_link);
        if let Err(cause) = self.instance.archive() {
            log::warn!("cannot clear balancer {} away: {cause}", self.instance.number);
        }
    }

    fn start(&mut self, desired: &DesiredBalancer) -> io::Result<()> {
        let user = sandbox::user_for(self.instance.number, &self.settings);
        fs::create_dir_all(self.instance.folder.join("empty"))?;
        self.instance.write("haproxy.cfg", &haproxy::configuration(desired, user))?;
        let (bridge, host) = (
            tap::find_bridge(&desired.bridge).map_err(io::Error::other)?,
            File::open("/proc/thread-self/ns/net")?,
        );
        // Only this thread enters the namespace, and what it starts inherits that.
        let in_namespace = || {
            self.enter_namespace(desired, &host)
                .map_err(|cause| io::Error::other(format!("cannot make its network: {cause}")))?;
            let path = env::var("PATH").unwrap_or_default() + ":/usr/sbin";
            self.instance.start(&self.settings, |command| {
                command
                    .args(["haproxy", "-db", "-f", "haproxy.cfg"])
                    .env("PATH", path)
                    .env_remove("BRICKVM_TOKEN");
            })
        };
        self.child = Some(
            thread::scope(|scope| scope.spawn(in_namespace).join()).expect("it does not panic")?,
        );
        let joined = if_nametoindex(&*self.outer_link())
            .map_err(io::Error::from)
            .and_then(|link| rtnetlink::join_bridge(link, tap::PORT_ADDRESS, bridge));
        joined.inspect_err(|_| self.clean_up())
    }

    /// Moves this thread to a new network namespace that has the group's address, and a link to `host`.
    fn enter_namespace(&self, desired: &DesiredBalancer, host: &File) -> io::Result<()> {
        unshare(CloneFlags::CLONE_NEWNET)?;
        rtnetlink::create_veth(INNER_LINK, desired.mac.octets(), &self.outer_link(), host)?;
        let link = if_nametoindex(INNER_LINK)?;
        rtnetlink::bring_up(link).and_then(|()| {
            rtnetlink::add_address(link, desired.address, desired.network.prefix_length)
        })?;
        desired.network.gateway.into_iter().try_for_each(rtnetlink::add_default_route)?;
        // This lets an agent that is not root use a port such as 80. It applies to this namespace alone.
        let _ = fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0");
        Ok(())
    }
}
