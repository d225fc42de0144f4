//! Samples each VM's paging, for the charts of its page. The samples are not stored.

use std::collections::VecDeque;
use std::time::Duration;

use super::error::Result;
use super::state::Rack;
use crate::{Name, Sample, TokenSpec};

const INTERVAL: Duration = Duration::from_secs(2);
/// How long a sample is kept.
const SPAN: Duration = Duration::from_secs(15 * 60);

/// One VM's samples, oldest first, each with its time on the clock [`Rack::now`].
pub(super) type History = VecDeque<(Duration, Sample)>;

impl Rack {
    pub(super) fn sample_vms(&mut self) {
        for (name, soft_state) in &mut self.vm_soft_state {
            let history = &mut soft_state.history;
            if history.back().is_some_and(|(time, _)| self.now - *time < INTERVAL) {
                continue;
            }
            let load = || {
                let vmm = &self.records.vms.get(name)?.run.as_ref()?.vmm;
                let host = self.brick_soft_state.get(&vmm.host).filter(|host| !host.was_silent)?;
                Some(host.report.as_ref()?.vmms.get(&vmm.number)?.load)
                    .filter(|load| load.cache_mib > 0)
            };
            if let Some(load) = load() {
                let (stall_percent, working_set_mib) = (load.stall_percent, load.working_set_mib);
                history.push_back((
                    self.now,
                    Sample {
                        age_s: 0.0,
                        stall_percent,
                        working_set_mib,
                        current_cache_mib: load.cache_mib,
                    },
                ));
            }
            history.drain(..history.partition_point(|(time, _)| self.now - *time > SPAN));
        }
    }

    /// Returns the samples of the VM `name`, oldest first.
    pub(crate) fn history(&self, caller: &TokenSpec, name: &Name) -> Result<Vec<Sample>> {
        self.vm(caller, name)?;
        let samples =
            self.vm_soft_state.get(name).into_iter().flat_map(|soft_state| &soft_state.history);
        Ok(samples
            .map(|(time, sample)| Sample { age_s: (self.now - *time).as_secs_f64(), ..*sample })
            .collect())
    }
}
