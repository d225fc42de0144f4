//! Wins the election, drives the [`Rack`] with the clock, and commits the rack's changes.
//!
//! No request is answered, no desired state published and no power switched before the store has
//! committed the change. After any failure of the store, all state in memory is discarded, and this
//! controller has to win an election again.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use net::Certificate;
use parking_lot::{Condvar, Mutex};
use tokio::sync::watch;

use super::desired_state::BrickPlan;
use super::records::{Mode, Records};
use super::state::Rack;
use super::{ControllerSettings, RequestError};
use crate::messages::{Heartbeat, HeartbeatReply};
use crate::store::{Election, Store, split_into_commits};
use crate::{Error, Name, Project, Result, Role, StoreUrl, TokenSpec};

/// The minimum pause between two rounds of the control loop.
const MIN_PAUSE: Duration = Duration::from_millis(20);
/// How much longer the control loop waits if no request or heartbeat wakes it.
const IDLE_PAUSE: Duration = Duration::from_millis(200);
/// The maximum time for which the reply to a heartbeat is held back.
const MAX_LONG_POLL: Duration = Duration::from_secs(1);
/// The time after which a power command is killed.
const POWER_TIMEOUT: Duration = Duration::from_secs(60);

/// The state of one period of leadership.
struct Term {
    rack: Rack,
    /// For each brick, the channel with its current reply, and the revision in which that last
    /// changed in a way that the brick must hear of.
    replies: BTreeMap<Name, (watch::Sender<HeartbeatReply>, u64)>,
}

/// A controller's part in the election and, while it leads, its control loop.
pub(crate) struct Leader {
    settings: ControllerSettings,
    url: String,
    store: Box<dyn Store>,
    /// The current term, or the reason why this controller is a standby.
    term: Mutex<std::result::Result<Term, String>>,
    /// Set to start the next round early.
    wakeup: (Mutex<bool>, Condvar),
    /// The URL of the controller that led at the last campaign.
    last_leader: Mutex<Option<String>>,
    /// Whether the initial tokens are still to be replaced.
    resets_tokens: AtomicBool,
    is_shut_down: AtomicBool,
}

impl Term {
    /// Recomputes every brick's desired state, and wakes the pending heartbeats of the bricks whose
    /// state has changed.
    fn publish(&mut self) {
        let (mut plans, rack) = (self.rack.plans(), &self.rack);
        self.replies.retain(|name, _| rack.records.bricks.contains_key(name));
        for name in rack.records.bricks.keys() {
            let BrickPlan { desired, revision } = plans.remove(name).unwrap_or_default();
            let head = &rack.records.head;
            let reply = HeartbeatReply {
                rack_id: head.rack_id.clone(),
                revision: head.revision,
                timeout_ms: rack.settings.timeout_ms(),
                desired,
            };
            let (sender, changed_in) = self
                .replies
                .entry(name.clone())
                .or_insert_with(|| (watch::Sender::new(reply.clone()), head.revision));
            sender.send_if_modified(|last| {
                let has_changed = last.desired != reply.desired || revision > last.revision;
                if has_changed {
                    *changed_in = reply.revision;
                }
                *last = reply;
                has_changed
            });
        }
    }
}

impl Leader {
    /// Opens the store, and starts the thread that campaigns and runs the control loop. `url` is
    /// where this controller serves its API.
    pub(crate) fn start(settings: ControllerSettings, url: &str) -> Result<Arc<Self>> {
        crate::os::create_private_folder(&settings.folder)?;
        let leader = Arc::new(Self {
            store: settings.store.open(&settings.folder, &settings.store_tls, settings.timeout)?,
            url: settings.advertise.clone().unwrap_or(url.into()),
            term: Err("it is starting".into()).into(),
            wakeup: Default::default(),
            last_leader: Mutex::default(),
            resets_tokens: settings.reset_tokens.into(),
            is_shut_down: false.into(),
            settings,
        });
        if leader.settings.store == StoreUrl::Embedded {
            leader.campaign()?;
        }
        let running = leader.clone();
        crate::os::spawn("leader", move || running.run()).map(|()| leader)
    }

    /// Stops the control loop for good, and resigns the leadership.
    pub(crate) fn shut_down(&self) {
        self.is_shut_down.store(true, Ordering::SeqCst);
        *self.term.lock() = Err("it is stopping".into());
        self.store.resign();
    }

    /// Ends the term, if there is one, and logs `reason` unless it is unchanged.
    fn stand_by(&self, term: &mut std::result::Result<Term, String>, reason: String) {
        if term.as_ref().err() != Some(&reason) {
            log::warn!("standing by: {reason}");
        }
        *term = Err(reason);
    }

    /// Runs rounds as the leader, or campaigns as a standby, until [`Self::shut_down`].
    fn run(self: Arc<Self>) {
        let mut last = Instant::now();
        while !self.is_shut_down.load(Ordering::SeqCst) {
            let (start, is_leader) = (Instant::now(), self.term.lock().is_ok());
            // The step is capped, so that a stall of this process does not make the bricks seem
            // silent.
            let elapsed =
                (start - std::mem::replace(&mut last, start)).min(self.settings.timeout / 4);
            if let Err(error) = if is_leader { self.round(elapsed) } else { self.campaign() } {
                self.stand_by(&mut self.term.lock(), error.to_string());
            }
            // Pausing for as long as the round took leaves the lock free for requests in a large
            // rack.
            thread::sleep(start.elapsed().min(self.settings.timeout / 10).max(MIN_PAUSE));
            let (wakeup, condvar) = &self.wakeup;
            let mut wakeup = wakeup.lock();
            condvar.wait_while_for(&mut wakeup, |wakeup| !*wakeup, IDLE_PAUSE);
            *wakeup = false;
        }
        self.store.resign();
    }

    /// Tries to become the leader. On success, loads the records and begins a term, after creating
    /// the initial tokens and the default project if the rack is new.
    fn campaign(&self) -> Result<()> {
        let election = self.store.campaign(&self.url);
        *self.last_leader.lock() = match &election {
            Ok(Election::Lost(url)) => Some(url.clone()),
            _ => None,
        };
        let stored = match election? {
            Election::Won(stored) => stored,
            Election::Lost(url) => return Err(Error::Invalid(format!("the one at {url} does"))),
        };
        let mut rack = Rack::new(self.settings.clone(), Records::load(&stored)?);
        if rack.records.tokens.is_empty() || self.resets_tokens.load(Ordering::SeqCst) {
            for (name, role) in [("admin", Role::Admin), ("brick", Role::Brick)] {
                let (name, path) =
                    (name.parse().map_err(Error::Invalid)?, self.settings.token_file(role));
                crate::os::write_atomically(
                    &path,
                    &format!("{}\n", rack.reissue(TokenSpec { name, role, project: None })),
                )?;
                log::info!("a new token is in {}", path.display());
            }
        }
        if stored.is_empty() {
            rack.records.projects.put(Name::default(), Project::default());
        }
        rack.record_event(
            &"controller".parse().map_err(Error::Invalid)?,
            None,
            format!("at {} leads", self.url),
        );
        self.commit(&mut rack)?;
        self.resets_tokens.store(false, Ordering::SeqCst);
        let mut term = Term { rack, replies: BTreeMap::new() };
        term.publish();
        *self.term.lock() = Ok(term);
        Ok(())
    }

    /// Writes the changed records of `rack` to the store. Each transaction gets a new revision.
    fn commit(&self, rack: &mut Rack) -> Result<()> {
        let changes = rack.records.take_changes();
        let head = &mut rack.records.head;
        for part in split_into_commits(&changes) {
            head.revision += 1;
            self.store.commit(&[part, &[head.as_change()]].concat())?;
        }
        Ok(())
    }

    /// Runs one round of the control loop, publishes its result, and starts the power commands that
    /// are due.
    fn round(self: &Arc<Self>, elapsed: Duration) -> Result<()> {
        self.store.renew()?;
        let tick = |rack: &mut Rack| {
            rack.tick(elapsed);
            Ok(if self.settings.power_command.is_some() {
                rack.take_power_jobs()
            } else {
                Vec::new()
            })
        };
        let Ok(jobs) = self.transact(tick) else { return Ok(()) };
        if let Ok(term) = &mut *self.term.lock() {
            term.publish();
        }
        let Some(program) = &self.settings.power_command else { return Ok(()) };
        for (brick, mode) in jobs {
            let (leader, program) = (self.clone(), program.clone());
            crate::os::spawn("power", move || {
                let result = run_power_command(
                    &program,
                    if mode == Mode::Waking { "on" } else { "off" },
                    &brick,
                );
                let _ = leader.transact(|rack| {
                    rack.finish_power_job(&brick, mode, result);
                    Ok(())
                });
            })?;
        }
        Ok(())
    }

    /// Runs `work` on the rack, and commits what it has changed even if it returns an error. A
    /// failed commit ends the term.
    fn transact<T>(
        &self,
        work: impl FnOnce(&mut Rack) -> std::result::Result<T, RequestError>,
    ) -> std::result::Result<T, RequestError> {
        let mut term = self.term.lock();
        let rack = &mut term.as_mut().map_err(|reason| RequestError::Standby(reason.clone()))?.rack;
        let result = work(rack);
        if let Err(error) = self.commit(rack) {
            self.stand_by(&mut term, error.to_string());
            return Err(match error {
                Error::Deposed => RequestError::Standby(error.to_string()),
                error => RequestError::Uncertain(error),
            });
        }
        result
    }

    /// Returns the URL of the other controller that leads, if this one knows of any.
    pub(crate) fn other_leader(&self) -> Option<String> {
        self.last_leader.lock().clone()
    }

    pub(crate) fn settings(&self) -> &ControllerSettings {
        &self.settings
    }

    /// Starts the next round of the control loop early.
    fn wake(&self) {
        *self.wakeup.0.lock() = true;
        self.wakeup.1.notify_one();
    }

    /// Fails with the reason if this controller is not the leader.
    pub(crate) fn check(&self) -> std::result::Result<(), RequestError> {
        self.transact(|_| Ok(()))
    }

    /// Runs `work` for the token with this `secret`, provided that the token has one of `roles`. If
    /// there is a description of the `request`, it is added to the audit log in the same commit as
    /// the request's changes.
    pub(crate) fn serve<T>(
        &self,
        secret: &str,
        roles: &[Role],
        request: Option<String>,
        work: impl FnOnce(&mut Rack, &TokenSpec) -> std::result::Result<T, RequestError>,
    ) -> std::result::Result<T, RequestError> {
        let (result, entry) = self.transact(|rack| {
            let caller = rack.authenticate(secret)?;
            let forbidden =
                format!("a token of the role {:?} may not do that", caller.role).to_lowercase();
            let result = if roles.contains(&caller.role) {
                work(rack, &caller)
            } else {
                Err(RequestError::Forbidden(forbidden))
            };
            let entry = request.map(|request| {
                let verdict = result
                    .as_ref()
                    .map_or_else(|error| format!("refused: {error}"), |_| "done".into());
                let text = format!("{request}: {verdict}").replace(char::is_control, " ");
                rack.audit(&caller, text.clone());
                format!("{} {text}", caller.name)
            });
            Ok((result, entry))
        })?;
        if let Some(entry) = entry {
            log::info!("audit: {entry}");
            self.wake();
        }
        result
    }

    /// Handles a heartbeat. Returns the channel with the brick's reply, and how long to wait for a
    /// change before sending that reply.
    pub(crate) fn handle_heartbeat(
        &self,
        secret: &str,
        heartbeat: Heartbeat,
        certificate: Option<&Certificate>,
    ) -> std::result::Result<(watch::Receiver<HeartbeatReply>, Duration), RequestError> {
        let (name, revision) = (heartbeat.name.clone(), heartbeat.report.revision);
        self.serve(secret, &[Role::Brick], None, |rack, _| {
            rack.handle_heartbeat(heartbeat, certificate)
        })?;
        self.wake();
        let mut term = self.term.lock();
        let term = term.as_mut().map_err(|reason| RequestError::Standby(reason.clone()))?;
        if !term.replies.contains_key(&name) {
            term.publish();
        }
        let (sender, changed_in) = term
            .replies
            .get(&name)
            .ok_or_else(|| RequestError::Standby("it has only just won".into()))?;
        Ok((
            sender.subscribe(),
            if *changed_in > revision {
                Duration::ZERO
            } else {
                MAX_LONG_POLL.min(self.settings.timeout / 10)
            },
        ))
    }
}

/// Runs the operator's power command, and fails unless it succeeds within [`POWER_TIMEOUT`].
fn run_power_command(program: &Path, state: &str, brick: &Name) -> std::result::Result<(), String> {
    let (mut command, start) = (Command::new(program), Instant::now());
    let mut child = command
        .args([state, brick])
        .stdin(Stdio::null())
        .stdout(std::io::stderr())
        .spawn()
        .map_err(|error| format!("{program:?}: {error}"))?;
    while start.elapsed() < POWER_TIMEOUT {
        match child.try_wait().map_err(|error| error.to_string())? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(status.to_string()),
            None => thread::sleep(MIN_PAUSE),
        }
    }
    let _ = child.kill().and_then(|()| child.wait());
    Err(format!("it took more than {POWER_TIMEOUT:?}"))
}
