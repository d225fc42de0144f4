//! Hands jobs to agents, and collects their results.

use std::collections::BTreeMap;
use std::time::Duration;

use super::RequestError;
use super::error::Result;
use super::records::Job;
use super::recovery::GIVE_UP_TIMEOUTS;
use super::state::Rack;
use crate::messages::Work;
use crate::{JobView, Name, TokenSpec};

/// The most jobs that one host runs at once.
const MAX_JOBS_ON_HOST: usize = 4;
/// The most unfinished jobs that the tokens of one project can ask for.
const MAX_JOBS_OF_PROJECT: usize = 16;
/// How long the result of a job is kept.
const RESULT_LIFETIME: Duration = Duration::from_secs(600);

impl Rack {
    /// Stores a job, which starts once the bricks that it `awaits` know of this commit. Returns its number.
    pub(super) fn add_job(&mut self, work: Work, project: Name, awaits: Vec<Name>) -> u64 {
        let (number, revision) = (self.records.head.next_number(), self.records.head.revision + 1);
        self.records
            .jobs
            .put(number, Job { work, project, awaits, revision, host: None, result: None });
        number
    }

    /// Like [`Self::add_job`], for a user's request. Fails if the project has too many.
    pub(super) fn request_job(&mut self, work: Work, project: Name) -> Result<u64> {
        let is_requested = |job: &&Job| matches!(job.work, Work::Export { .. } | Work::Inspect(_));
        let open = self
            .records
            .jobs
            .values()
            .filter(is_requested)
            .filter(|job| job.project == project && job.result.is_none());
        if open.count() >= MAX_JOBS_OF_PROJECT {
            return Err(RequestError::Conflict(format!(
                "{MAX_JOBS_OF_PROJECT} backups are under way already"
            )));
        }
        if self.allocations.hosts.is_empty() {
            return Err(RequestError::Conflict("no compute brick is up".into()));
        }
        Ok(self.add_job(work, project, Vec::new()))
    }

    pub(super) fn job(&self, caller: &TokenSpec, number: u64) -> Result<&Job> {
        let job = self.records.jobs.get(&number).filter(|job| caller.can_see(Some(&job.project)));
        job.ok_or_else(|| RequestError::NotFound(format!("there is no job {number}")))
    }

    pub(crate) fn describe_job(&self, caller: &TokenSpec, number: u64) -> Result<JobView> {
        let result = self.job(caller, number)?.result.clone();
        Ok(JobView {
            number,
            finished: result.is_some(),
            error: result.and_then(|result| result.err()),
        })
    }

    /// Records results, gives each job that has no host to the least busy one, and drops old results.
    pub(super) fn reconcile_jobs(&mut self) {
        if self.records.jobs.is_empty() {
            return;
        }
        let mut busy =
            BTreeMap::from_iter(self.allocations.hosts.iter().map(|host| (host.clone(), 0)));
        for host in self.records.jobs.values().filter_map(|job| job.host.as_ref()) {
            busy.entry(host.clone()).and_modify(|count| *count += 1);
        }
        for (number, mut job) in (*self.records.jobs).clone() {
            if job.result.is_some() {
                let ended_at = *self.jobs_ended_at.entry(number).or_insert(self.now);
                if matches!(job.work, Work::Remove(_)) || self.now - ended_at > RESULT_LIFETIME {
                    self.jobs_ended_at.remove(&number);
                    self.records.jobs.remove(&number);
                }
                continue;
            }
            match &job.host {
                Some(host) => {
                    job.result =
                        self.report(host).and_then(|report| report.jobs.get(&number).cloned());
                    let is_lost = self.is_dead(host)
                        || self.silence(host) > self.settings.timeout * GIVE_UP_TIMEOUTS;
                    if job.result.is_none() && !is_lost {
                        continue;
                    }
                    job.host = None;
                }
                None if self.have_applied(&job.awaits, job.revision) => {
                    let idlest = busy.iter_mut().min_by_key(|(_, count)| **count);
                    let Some((host, count)) =
                        idlest.filter(|(_, count)| **count < MAX_JOBS_ON_HOST)
                    else {
                        continue;
                    };
                    *count += 1;
                    job.host = Some(host.clone());
                }
                None => continue,
            }
            if let (Work::Remove(home), Some(Err(cause))) = (&job.work, &job.result) {
                self.record_event(
                    &home.folder,
                    Some(job.project.clone()),
                    format!("is left behind: {cause}"),
                );
            }
            self.records.jobs.put(number, job);
        }
    }
}
