//! The background thread: it evicts ahead of need, and in between keeps the dirty cache small.

use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};

use super::cache::Cache;
use super::writer::{BATCH, SURVEY_PERIOD, Survey, Writer};
use crate::{PAGE_SIZE, Page, Result};

/// The pause after a brick has failed. Its keeper reports the failure and mends it.
const RETRY: Duration = Duration::from_millis(20);
/// The pause when every page is pinned or still filling.
const NO_VICTIM: Duration = Duration::from_micros(500);

pub(super) struct Evictor<'a> {
    cache: &'a Cache,
    writer: &'a Mutex<Writer>,
    to_clean: Vec<Page>,
    next_survey: Instant,
}

impl<'a> Evictor<'a> {
    pub(super) fn new(cache: &'a Cache, writer: &'a Mutex<Writer>) -> Self {
        Self { cache, writer, to_clean: Vec::new(), next_survey: Instant::now() + SURVEY_PERIOD }
    }

    pub(super) fn run(mut self) {
        let mut failed = false;
        while !self.cache.is_stopping() {
            let mut state = self.cache.state.lock();
            if !failed && !state.wants_eviction() && self.to_clean.is_empty() {
                self.cache.pressure.wait_until(&mut state, self.next_survey);
            }
            drop(state);
            let mut writer = self.writer.lock();
            let result = self.step(&mut writer);
            MutexGuard::unlock_fair(writer);
            failed = result.is_err();
            thread::sleep(result.unwrap_or(RETRY));
        }
    }

    /// Does one batch of the most urgent work, and returns how long to pause.
    fn step(&mut self, writer: &mut Writer) -> Result<Duration> {
        let state = self.cache.state.lock();
        let evict = state.wants_eviction();
        let bound = state.settings.max_dirty / PAGE_SIZE;
        let clean = state.evicting && !state.departing && bound < state.table.capacity();
        drop(state);

        if evict || writer.has_staged() {
            return Ok(if writer.evict()? { Duration::ZERO } else { NO_VICTIM });
        }
        if !clean || writer.log.is_none() {
            self.to_clean.clear();
            self.next_survey = Instant::now() + 10 * SURVEY_PERIOD;
        } else if !self.to_clean.is_empty() {
            let batch = self.to_clean.split_off(self.to_clean.len().saturating_sub(BATCH));
            writer.clean(&batch)?;
        } else if Instant::now() >= self.next_survey {
            self.next_survey = Instant::now() + SURVEY_PERIOD;
            self.plan_cleaning(writer, bound)?;
        }
        Ok(Duration::ZERO)
    }

    /// Chooses enough pages to bring the dirty ones to half their bound, once they exceed it.
    fn plan_cleaning(&mut self, writer: &mut Writer, bound: usize) -> Result<()> {
        let Survey { mut dirty, gone } = writer.survey()?;
        if dirty.len() > bound {
            let (now, excess) = (writer.now(), dirty.len() - bound / 2);
            dirty.retain(|(_, wear)| wear.is_due(now));
            dirty.sort_by_key(|(_, wear)| wear.is_rewritten());
            self.to_clean.extend(dirty.iter().take(excess).map(|(page, _)| *page));
        }
        writer.rearm(&self.to_clean, &gone)
    }
}
