//! A brick's accounts: who has which segments.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::BrickSettings;
use super::loan::Loan;
use super::memory::Memory;
use crate::identity::{BrickId, Key, SegmentId, random};
use crate::protocol::Refusal;
use crate::{BrickStatus, Epoch, LeaseId, SEGMENT_SIZE};

pub(super) struct Ledger {
    pub(super) id: BrickId,
    pub(super) settings: BrickSettings,
    accounts: Mutex<Accounts>,
}

struct Accounts {
    loans: BTreeMap<LeaseId, Arc<Loan>>,
    free: usize,
    next_segment: u32,
}

impl Ledger {
    pub(super) fn new(settings: BrickSettings) -> Self {
        let free = settings.capacity / SEGMENT_SIZE;
        let accounts = Mutex::new(Accounts { loans: BTreeMap::new(), free, next_segment: 1 });
        Self { id: BrickId(random()), settings, accounts }
    }

    pub(super) fn status(&self) -> BrickStatus {
        let accounts = self.accounts.lock();
        BrickStatus {
            id: self.id,
            capacity_segments: self.settings.capacity / SEGMENT_SIZE,
            free_segments: accounts.free,
            leases: accounts.loans.iter().map(|(id, loan)| loan.status(*id)).collect(),
        }
    }

    /// Reserves `count` segments, all or none.
    pub(super) fn lend(
        &self,
        lease: LeaseId,
        key: Key,
        epoch: Epoch,
        name: String,
        count: usize,
    ) -> Result<Vec<SegmentId>, Refusal> {
        let mut accounts = self.accounts.lock();
        if count == 0 || epoch.nonce == 0 || accounts.loans.contains_key(&lease) {
            return Err(Refusal::Invalid);
        }
        let free = accounts.free.checked_sub(count).ok_or(Refusal::Full)?;
        let first = accounts.next_segment;
        let end = u32::try_from(first as usize + count).map_err(|_| Refusal::Full)?;
        let segments: Vec<_> = (first..end).map(SegmentId).collect();
        let memory = Memory::new(&segments)
            .map_err(|error| Refusal::Other(format!("it cannot map memory: {error}")))?;
        log::info!("lent {count} segments to {name:?}, lease {lease}");
        accounts.loans.insert(lease, Arc::new(Loan::new(name, key, epoch, memory)));
        (accounts.free, accounts.next_segment) = (free, end);
        Ok(segments)
    }

    fn loan(&self, lease: LeaseId) -> Result<Arc<Loan>, Refusal> {
        self.accounts.lock().loans.get(&lease).cloned().ok_or(Refusal::UnknownLease)
    }

    pub(super) fn open(&self, lease: LeaseId, key: &Key) -> Result<Arc<Loan>, Refusal> {
        Some(self.loan(lease)?).filter(|loan| loan.key.matches(key)).ok_or(Refusal::WrongKey)
    }

    pub(super) fn release(&self, lease: LeaseId, key: &Key, epoch: Epoch) -> Result<(), Refusal> {
        let loan = self.open(lease, key)?;
        loan.end_for_owner(epoch)?;
        self.settle(lease, &loan, "released");
        Ok(())
    }

    pub(super) fn reclaim(&self, lease: LeaseId, age: Duration) -> Result<(), Refusal> {
        let loan = self.loan(lease)?;
        loan.end_if_orphaned(age)?;
        self.settle(lease, &loan, "reclaimed");
        Ok(())
    }

    /// The RAM is freed before the segments can be lent again, so that the brick never holds more
    /// than its capacity.
    fn settle(&self, lease: LeaseId, loan: &Loan, how: &str) {
        loan.memory.free();
        let mut accounts = self.accounts.lock();
        accounts.loans.remove(&lease);
        accounts.free += loan.memory.segments();
        log::info!("lease {lease} {how}");
    }

    pub(super) fn each_loan(&self, visit: impl Fn(&Loan)) {
        self.accounts.lock().loans.values().for_each(|loan| visit(loan));
    }
}
