//! The commands that query and change a VM's memory size: the balloon, hot-plug and elastic memory.

use balloon::{BalloonStatus, Elastic, ElasticChange, Governor, HotplugStatus, SizeError};
use vm_types::ElasticReport;

use super::Vmm;
use crate::{ConfigError, Result, VmConfig};

impl Vmm {
    /// Runs `query` on the VM's governor. Returns `None` if there is no VM or it cannot be resized.
    fn query_governor<T>(&self, query: impl FnOnce(&Governor) -> Option<T>) -> Option<T> {
        query(self.shared.machine().ok()?.board.governor.as_deref()?)
    }

    /// Applies `change` to the configuration, and passes the result to the governor. `change` is
    /// told whether the VM has started. With `needs_driver`, fails if the guest lacks a driver that
    /// the new settings need.
    fn resize(
        &self,
        needs_driver: bool,
        change: impl FnOnce(&mut VmConfig, bool) -> std::result::Result<(), SizeError>,
    ) -> Result<()> {
        let _operation = self.shared.lock_operation("a change of size")?;
        let (mut config, machine) = (self.config(), self.shared.machine().ok());
        change(&mut config, machine.is_some()).map_err(ConfigError::from)?;
        config.validate()?;
        let check = |governor: &Governor| governor.check_drivers(&config.resizing).err();
        if let Some(error) = self.query_governor(check).filter(|_| needs_driver) {
            return Err(ConfigError::from(error).into());
        }
        if let Some(governor) = machine.as_ref().and_then(|machine| machine.board.governor.as_ref())
        {
            governor.configure(&config.resizing);
        }
        self.shared.state.lock().config = config;
        Ok(())
    }

    /// The RAM that the guest has now, in MiB.
    pub fn current_mib(&self) -> usize {
        self.query_governor(|governor| Some(governor.current_mib()))
            .unwrap_or(self.config().memory_mib)
    }

    /// The settings, the size and the latest decisions of an elastic VM.
    pub fn elastic_memory(&self) -> Result<ElasticReport> {
        let mut config = self.config();
        let settings = config.resizing.elastic_mut().map_err(ConfigError::from)?;
        Ok(self
            .query_governor(Governor::report)
            .unwrap_or(settings.initial_report(config.memory_mib)))
    }

    /// Makes a VM that has not started elastic, up to `max_mib`.
    pub fn set_elastic_memory(&self, max_mib: usize, settings: &ElasticChange) -> Result<()> {
        let (mut elastic, guaranteed) = (Elastic::new(max_mib), self.config().memory_mib);
        let guaranteed = settings.guaranteed_mib.unwrap_or(guaranteed);
        elastic.change(settings, guaranteed).map_err(ConfigError::from)?;
        self.configure(|config| {
            config.memory_mib = guaranteed;
            config.resizing.elastic = Some(elastic);
        })
    }

    /// Changes an elastic VM's settings.
    pub fn change_elastic_memory(&self, change: &ElasticChange) -> Result<()> {
        self.resize(true, |config, has_started| {
            let (elastic, previous) = (config.resizing.elastic_mut()?, config.memory_mib);
            config.memory_mib = change.guaranteed_mib.unwrap_or(previous);
            match self.query_governor(Governor::report) {
                _ if has_started && config.memory_mib != previous => {
                    Err(SizeError::Guarantee(previous))
                }
                Some(report) => elastic.change_running(change, report.target_mib),
                None => elastic.change(change, config.memory_mib),
            }
        })
    }

    /// The balloon's size, and the guest's statistics if it has any.
    pub fn balloon(&self) -> Result<BalloonStatus> {
        self.config()
            .resizing
            .effective_balloon()
            .ok_or(ConfigError::from(SizeError::Absent("balloon")))?;
        self.query_governor(Governor::balloon_status).ok_or(crate::Error::NotStarted)
    }

    /// Asks the guest to inflate or deflate its balloon to `amount_mib`.
    pub fn set_balloon(&self, amount_mib: usize) -> Result<()> {
        self.resize(true, |config, _| {
            config.resizing.balloon_mut().map(|balloon| balloon.amount_mib = amount_mib)
        })
    }

    /// Asks the guest to have `mib` of RAM in all, through its balloon or an elastic VM's target.
    /// Like QEMU's `balloon` command, this clamps a size that is too large, and succeeds even if
    /// the guest has no driver yet.
    pub fn set_size(&self, mib: usize) -> Result<()> {
        self.resize(false, |VmConfig { memory_mib, resizing, .. }, _| {
            if let Some(elastic) = &mut resizing.elastic {
                elastic.target_mib = Some(mib.min(elastic.max_mib));
                return Ok(());
            }
            let total_mib =
                *memory_mib + resizing.hotplug.as_ref().map_or(0, |hotplug| hotplug.requested_mib);
            resizing.balloon_mut().map(|balloon| balloon.amount_mib = total_mib.saturating_sub(mib))
        })
    }

    /// Sets how often the guest is asked for statistics. They cannot be turned on or off (an
    /// interval of 0) after the VM has started.
    pub fn set_statistics_interval(&self, seconds: u16) -> Result<()> {
        self.resize(false, |config, has_started| {
            let previous = std::mem::replace(
                &mut config.resizing.balloon_mut()?.statistics_interval_s,
                seconds,
            );
            if has_started && (previous == 0) != (seconds == 0) {
                Err(SizeError::StatisticsFixed)
            } else {
                Ok(())
            }
        })
    }

    /// Reports how much of the hot-plug area is plugged.
    pub fn hotplug(&self) -> Result<HotplugStatus> {
        let config = self.config();
        let settings = config.resizing.effective_hotplug(config.memory_mib);
        let settings =
            settings.ok_or(ConfigError::from(SizeError::Absent("hot-pluggable memory")))?;
        Ok(self
            .query_governor(Governor::hotplug_status)
            .unwrap_or(HotplugStatus::unused(&settings)))
    }

    /// Asks the guest to have `requested_mib` of the hot-plug area plugged.
    pub fn set_hotplug_size(&self, requested_mib: usize) -> Result<()> {
        self.resize(true, |config, _| {
            config.resizing.hotplug_mut().map(|hotplug| hotplug.requested_mib = requested_mib)
        })
    }
}
