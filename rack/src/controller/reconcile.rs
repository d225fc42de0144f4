//! One round of the control loop.

use std::time::Duration;

use super::state::Rack;

impl Rack {
    /// Advances the clock by `elapsed`, and takes the next step for each of the rack's objects.
    pub(super) fn tick(&mut self, elapsed: Duration) {
        self.now += elapsed;
        self.refresh_allocations();
        self.reconcile_bricks();
        for name in Vec::from_iter(self.records.vms.keys().cloned()) {
            self.reconcile_vm(&name);
        }
        self.reconcile_jobs();
        self.reconcile_checkpoints();
        self.reconcile_shared();
        self.reconcile_groups();
        self.follow_consoles();
        self.share_quotas();
        self.rebalance_if_due();
        self.shed_vms();
        self.fill_new_bricks();
        self.sample_vms();
    }
}
