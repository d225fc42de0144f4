//! A brick's accounts: who has which segments.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::BrickSettings;
use super::loan::Loan;
use super::memory::Memory;
use super::store::Store;
use crate::identity::{BrickId, Key, SegmentId, random};
use crate::protocol::{Refusal, holder};
use crate::{BrickStatus, Epoch, Error, LeaseId, SEGMENT_SIZE};

pub(super) struct Ledger {
    pub(super) id: BrickId,
    pub(super) settings: BrickSettings,
    store: Option<Arc<Store>>,
    accounts: Mutex<Accounts>,
}

struct Accounts {
    loans: BTreeMap<LeaseId, Arc<Loan>>,
    free: usize,
    next_segment: u32,
    /// Who may borrow, and what is set aside for each. Without any, everybody may.
    grants: Option<BTreeMap<String, usize>>,
}

impl Accounts {
    /// The segments that a lease called `name` could have more.
    fn room_for(&self, name: &str) -> Result<usize, Refusal> {
        let Some(grants) = &self.grants else { return Ok(self.free) };
        let mut unfilled: BTreeMap<_, _> = grants.iter().map(|(it, all)| (&**it, *all)).collect();
        for loan in self.loans.values() {
            if let Some(rest) = unfilled.get_mut(holder(&loan.name)).filter(|rest| **rest > 0) {
                *rest = rest.saturating_sub(loan.with_memory(Memory::segments));
            }
        }
        let own = unfilled.remove(holder(name)).ok_or(Refusal::NoGrant)?;
        let others = unfilled.into_values().fold(0, usize::saturating_add);
        Ok(self.free.saturating_sub(others).max(own.min(self.free)))
    }
}

impl Ledger {
    pub(super) fn new(settings: BrickSettings) -> Result<Self, Error> {
        let free = settings.capacity / SEGMENT_SIZE;
        let grants = settings.needs_grants.then(BTreeMap::new);
        let accounts =
            Mutex::new(Accounts { loans: BTreeMap::new(), free, next_segment: 1, grants });
        let open = |path: &std::path::PathBuf| {
            Store::open(path, free)
                .map(Arc::new)
                .map_err(|cause| Error::Store { path: path.clone(), cause })
        };
        let store = settings.memory.as_ref().map(open).transpose()?;
        Ok(Self { id: BrickId(random()), settings, store, accounts })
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

    pub(super) fn offer(&self, name: &str) -> BrickStatus {
        let free_segments = self.accounts.lock().room_for(name).unwrap_or(0);
        BrickStatus { free_segments, ..self.status() }
    }

    pub(super) fn grant(&self, grants: BTreeMap<String, usize>) {
        let mut accounts = self.accounts.lock();
        let mut revoked = accounts.loans.clone();
        revoked.retain(|_, loan| !grants.contains_key(holder(&loan.name)));
        accounts.grants = Some(grants);
        drop(accounts);
        // All are fenced before any is freed, which takes longer.
        revoked.values().for_each(|loan| loan.end());
        revoked.iter().for_each(|(lease, loan)| self.settle(*lease, loan, "revoked"));
    }

    /// Makes a lease, or lets it grow, so that it has `total` segments.
    pub(super) fn lend(
        &self,
        lease: LeaseId,
        key: Key,
        epoch: Epoch,
        name: String,
        total: usize,
    ) -> Result<Arc<Loan>, Refusal> {
        let unmappable = |error| Refusal::Other(format!("it cannot map memory: {error}"));
        let mut accounts = self.accounts.lock();
        if total == 0 || epoch.nonce == 0 {
            return Err(Refusal::Invalid);
        }
        let room = accounts.room_for(&name)?;
        let loan = match accounts.loans.get(&lease) {
            Some(loan) if loan.key.matches(&key) => loan.clone(),
            Some(_) => return Err(Refusal::WrongKey),
            None => {
                Loan::new(name, key, epoch, Memory::new(self.store.clone()).map_err(unmappable)?)
                    .into()
            }
        };
        loan.change_memory(epoch, |memory| {
            let count = total.saturating_sub(memory.segments());
            room.checked_sub(count).ok_or(Refusal::Full)?;
            accounts.loans.insert(lease, loan.clone());
            for _ in 0..count {
                let id = accounts.next_segment;
                accounts.next_segment = id.checked_add(1).ok_or(Refusal::Full)?;
                memory.add(SegmentId(id)).map_err(unmappable)?;
                accounts.free -= 1;
            }
            log::info!("lent {count} segments to {:?}, lease {lease}", loan.name);
            Ok(loan.clone())
        })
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

    pub(super) fn take_back(
        &self,
        lease: LeaseId,
        key: &Key,
        epoch: Epoch,
        segments: &[SegmentId],
    ) -> Result<(), Refusal> {
        let loan = self.open(lease, key)?;
        // Freed outside the loan's lock, which its faults wait for.
        let removed = loan.change_memory(epoch, |memory| Ok(memory.remove(segments)))?;
        let freed = removed.free();
        self.accounts.lock().free += freed;
        log::info!("{:?} has returned {freed} segments, lease {lease}", loan.name);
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
        let freed = loan.free();
        let mut accounts = self.accounts.lock();
        accounts.loans.remove(&lease);
        accounts.free += freed;
        log::info!("lease {lease} {how}");
    }

    pub(super) fn each_loan(&self, visit: impl Fn(&Loan)) {
        self.accounts.lock().loans.values().for_each(|loan| visit(loan));
    }
}
