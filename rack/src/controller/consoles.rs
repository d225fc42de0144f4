//! Relays guests' consoles, and keeps the history of each.
//!
//! A VM's output is that of its VMMs, one after another. Each agent sends it from the VMM's file. What a
//! VMM has written is stored when it ends, so a new leader needs to fetch only the current one's again.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use net::Certificate;
use tokio::sync::watch;

use super::RequestError;
use super::error::Result;
use super::records::{ConsoleHistory, Stage, Vm, Vmm};
use super::state::Rack;
use crate::messages::{Base64, ConsoleOutput, ConsoleReply, ConsoleReport, HISTORY_SIZE};
use crate::{BrickKind, Name, TokenSpec};

/// The most input that waits for one VM.
const MAX_INPUT: usize = 32 << 10;
/// How long a console counts as attached after it has been read or typed on.
const ATTACHED_TIME: Duration = Duration::from_secs(10);
/// How often an agent is asked within one timeout while one of its consoles is attached: by default every 20 ms.
const ATTACHED_POLLS: u32 = 500;
/// The longest that the reply to an agent is held.
const IDLE_HOLD: Duration = Duration::from_secs(1);
/// The audit log gets one entry for all that a token types on one console within this time.
const AUDIT_INTERVAL: Duration = Duration::from_secs(600);

/// One VM's console. Times are on the clock [`Rack::now`].
#[derive(Default)]
struct Transcript {
    /// The last bytes of output.
    bytes: VecDeque<u8>,
    /// The position at which the output of the first of `sources` begins, and how much of it is known.
    base: u64,
    read: u64,
    /// The VMMs whose output is not all known yet, in order, each with the time at which it was added.
    sources: VecDeque<(Vmm, Duration)>,
    /// The number of the last VMM that has been added.
    last_source: u64,
    /// Whether the first source has answered this leader, which until then may know less than a client.
    is_up_to_date: bool,
    input: Vec<u8>,
    attached_until: Duration,
    /// When each token's typing was last recorded in the audit log.
    audited_at: BTreeMap<Name, Duration>,
    /// Wakes the clients that wait for output.
    changes: watch::Sender<()>,
}

impl Transcript {
    fn end(&self) -> u64 {
        self.base.saturating_add(self.read)
    }

    /// Adds what is new in `output` of the first source. Output that has been skipped displaces all before it.
    fn append(&mut self, ConsoleOutput { offset, data: Base64(data), .. }: &ConsoleOutput) {
        self.is_up_to_date = true;
        if *offset > self.read {
            self.bytes.clear();
            self.read = *offset;
        }
        let known = usize::try_from(self.read - offset).unwrap_or(usize::MAX);
        if let Some(new @ [_, ..]) = data.get(known..) {
            let kept = &new[new.len().saturating_sub(HISTORY_SIZE)..];
            self.bytes.drain(..(self.bytes.len() + kept.len()).saturating_sub(HISTORY_SIZE));
            self.bytes.extend(kept);
            self.read = self.read.saturating_add(new.len() as u64);
            self.changes.send_replace(());
        }
    }

    /// Goes on to the next source. Returns what is to be stored, if the first has written anything.
    fn finish_source(&mut self) -> Option<ConsoleHistory> {
        let ((vmm, _), end) = (self.sources.pop_front()?, self.end());
        let has_written = std::mem::replace(&mut self.read, 0) > 0;
        self.base = end;
        has_written.then(|| ConsoleHistory {
            bytes: Base64(self.bytes.clone().into()),
            end,
            vmm: vmm.number,
        })
    }
}

/// All consoles that this leader relays.
#[derive(Default)]
pub(super) struct Consoles {
    transcripts: BTreeMap<Name, Transcript>,
    /// The VMs whose first source is on each host, as of the last round.
    by_host: BTreeMap<Name, Vec<Name>>,
    /// Wakes the agent of each host when one of its consoles is attached or typed on.
    wakeups: BTreeMap<Name, watch::Sender<()>>,
}

/// A part of a VM's output.
pub(crate) struct ConsoleSlice {
    pub(crate) bytes: Vec<u8>,
    /// The position after `bytes`.
    pub(crate) end: u64,
    /// Changes when there is more.
    pub(crate) changes: watch::Receiver<()>,
}

/// Returns the VMM that has been told to run `vm`, and not yet to stop.
fn current_vmm(vm: &Vm) -> Option<&Vmm> {
    vm.run
        .as_ref()
        .filter(|run| matches!(run.stage, Stage::Booting | Stage::Running))
        .map(|run| &run.vmm)
}

impl Rack {
    /// Returns the console of the VM `name`, which starts with what has been stored.
    fn transcript(&mut self, name: &Name) -> &mut Transcript {
        self.consoles.transcripts.entry(name.clone()).or_insert_with(|| {
            let ConsoleHistory { bytes, end, vmm } =
                self.records.consoles.get(name).cloned().unwrap_or_default();
            Transcript {
                bytes: bytes.0.into(),
                base: end,
                last_source: vmm,
                ..Transcript::default()
            }
        })
    }

    fn finish_source(&mut self, name: &Name) {
        if let Some(history) = self.transcript(name).finish_source() {
            self.records.consoles.put(name.clone(), history);
        }
    }

    pub(super) fn forget_console(&mut self, name: &Name) {
        self.consoles.transcripts.remove(name);
        if self.records.consoles.contains_key(name) {
            self.records.consoles.remove(name);
        }
    }

    /// Adds each VM's new VMM to its sources, and stops waiting for an earlier one whose host is silent.
    pub(super) fn follow_consoles(&mut self) {
        let (now, timeout, mut by_host) =
            (self.now, self.settings.timeout, BTreeMap::<_, Vec<_>>::new());
        let vmms = Vec::from_iter(
            self.records.vms.iter().map(|(name, vm)| (name.clone(), current_vmm(vm).cloned())),
        );
        for (name, vmm) in vmms {
            let transcript = self.transcript(&name);
            match vmm {
                Some(vmm) if vmm.number > transcript.last_source => {
                    transcript.last_source = vmm.number;
                    transcript.sources.push_back((vmm, now));
                }
                Some(_) => {}
                None => transcript.input.clear(),
            }
            let sources = &self.consoles.transcripts[&name].sources;
            if let (Some((first, _)), Some((_, superseded_at))) = (sources.front(), sources.get(1))
                && (self.silence(&first.host) > timeout / 5 || now - *superseded_at > 2 * timeout)
            {
                self.finish_source(&name);
            }
            if let Some((first, _)) = self.consoles.transcripts[&name].sources.front() {
                by_host.entry(first.host.clone()).or_default().push(name);
            }
        }
        self.consoles.by_host = by_host;
    }

    /// Returns the VMs whose output `host` has, each with the number of its VMM there.
    fn consoles_on(&self, host: &Name) -> Vec<(Name, u64)> {
        let source = |name: &Name| {
            let (vmm, _) = self.consoles.transcripts.get(name)?.sources.front()?;
            (vmm.host == *host).then(|| (name.clone(), vmm.number))
        };
        self.consoles.by_host.get(host).into_iter().flatten().filter_map(source).collect()
    }

    /// Takes an agent's output. Returns the channel that ends the wait for its reply, and the longest wait.
    pub(crate) fn receive_output(
        &mut self,
        report: &ConsoleReport,
        certificate: Option<&Certificate>,
    ) -> Result<(watch::Receiver<()>, Duration)> {
        self.kind(&report.name)?;
        self.bind_to_host(&report.name, BrickKind::Compute, certificate)?;
        let (now, mut hold) = (self.now, IDLE_HOLD.min(self.settings.timeout / 10));
        for (name, number) in self.consoles_on(&report.name) {
            let is_current =
                current_vmm(&self.records.vms[&name]).is_some_and(|vmm| vmm.number == number);
            let (transcript, output) = (self.transcript(&name), report.output.get(&number));
            output.iter().for_each(|output| transcript.append(output));
            if output.is_none() || transcript.attached_until > now {
                hold = hold.min(self.settings.timeout / ATTACHED_POLLS);
            }
            if output.is_some_and(|output| output.is_finished) && !is_current {
                self.finish_source(&name);
            }
        }
        Ok((self.consoles.wakeups.entry(report.name.clone()).or_default().subscribe(), hold))
    }

    /// Returns the reply to the agent of `host`. Input waits while its VM starts or migrates.
    pub(crate) fn console_reply(&mut self, host: &Name) -> ConsoleReply {
        let mut reply = ConsoleReply::default();
        for (name, number) in self.consoles_on(host) {
            let run = self.records.vms[&name].run.as_ref();
            let takes_input = run.is_some_and(|run| {
                run.vmm.number == number && run.stage == Stage::Running && run.migration.is_none()
            });
            let transcript = self.transcript(&name);
            reply.wanted.insert(number, transcript.read);
            if takes_input && !transcript.input.is_empty() {
                reply.input.insert(number, Base64(std::mem::take(&mut transcript.input)));
            }
        }
        reply
    }

    /// Makes the agent that has the console `name` poll it often for a while.
    fn attach(&mut self, name: &Name) -> &mut Transcript {
        let now = self.now;
        let was_idle =
            std::mem::replace(&mut self.transcript(name).attached_until, now + ATTACHED_TIME)
                <= now;
        let source = self.consoles.transcripts[name].sources.front();
        if let Some(agent) =
            source.and_then(|(vmm, _)| self.consoles.wakeups.get(&vmm.host)).filter(|_| was_idle)
        {
            agent.send_replace(());
        }
        self.transcript(name)
    }

    /// Returns the output of the VM `name` from the position `from` on, as far as that is still kept.
    pub(crate) fn read_console(
        &mut self,
        caller: &TokenSpec,
        name: &Name,
        from: u64,
    ) -> Result<ConsoleSlice> {
        self.vm(caller, name)?;
        let transcript = self.attach(name);
        let (end, length) = (transcript.end(), transcript.bytes.len());
        let wanted =
            usize::try_from(end.saturating_sub(from)).map_or(length, |wanted| wanted.min(length));
        let is_known = transcript.is_up_to_date || transcript.sources.is_empty();
        Ok(ConsoleSlice {
            bytes: transcript.bytes.range(length - wanted..).copied().collect(),
            end: if is_known { end } else { end.max(from) },
            changes: transcript.changes.subscribe(),
        })
    }

    /// Queues `keys` for the VM `name`. The audit log says who has typed, but never what.
    pub(crate) fn type_on_console(
        &mut self,
        caller: &TokenSpec,
        name: &Name,
        keys: &[u8],
    ) -> Result<()> {
        current_vmm(self.vm(caller, name)?)
            .ok_or_else(|| RequestError::Conflict(format!("{name} is not running")))?;
        let (now, transcript) = (self.now, self.attach(name));
        if transcript.input.len() + keys.len() > MAX_INPUT {
            return Err(RequestError::Conflict(format!(
                "at most {MAX_INPUT} bytes can wait for a console"
            )));
        }
        transcript.input.extend(keys);
        if transcript.audited_at.get(&caller.name).is_none_or(|time| now - *time > AUDIT_INTERVAL) {
            transcript.audited_at.insert(caller.name.clone(), now);
            log::info!("audit: {} types on the console of {name}", caller.name);
            self.audit(caller, format!("POST /v1/vms/{name}/console: done"));
        }
        Ok(())
    }
}
