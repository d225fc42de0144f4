//! The fuzz targets for a brick.

#![allow(clippy::unwrap_used, reason = "a panic is how a fuzz target fails")]

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

use fuzz_support::{Input, with_peer};
use net::Endpoint;
use nix::sys::memfd::{MFdFlags, memfd_create};

use super::handover::{FileId, SavedLedger};
use super::ledger::Ledger;
use super::memory::LeaseMemory;
use super::{Brick, BrickHandover, BrickSettings, admin};
use crate::fuzzing::{next_connection, stream};
use crate::host::HostMemory;
use crate::identity::{BrickId, Key, random};
use crate::protocol::shared::{Member, Membership};
use crate::protocol::{Address, LendRequest, Run};
use crate::{Channel, Epoch, LeaseId, PAGE_SIZE, SEGMENT_SIZE};

const SEGMENTS: usize = 4;
/// What fills the bystander's page.
const MARK: [u8; PAGE_SIZE] = [3; _];

fn settings() -> BrickSettings {
    BrickSettings { overcommit: true, ..BrickSettings::new(SEGMENTS * SEGMENT_SIZE) }
}

fn delete_checkpoints(ledger: &Ledger) {
    for id in ledger.checkpoints().into_keys() {
        ledger.reclaim_for_operator(id).unwrap();
    }
}

/// Makes the brick the primary of shared segment 1, whose key is all ones.
fn add_shared_segment(ledger: &Arc<Ledger>, url: &Endpoint) {
    let members = vec![Member { brick: ledger.id, url: url.clone(), since: 1 }];
    let (id, membership) = (LeaseId(1), Membership { term: 1, losses: 0, members });
    ledger.create_shared(id, "data", Key([1; _]), 1 << 20, Some(membership)).unwrap();
    while !ledger.find_shared(id).unwrap().view().is_primary {
        std::thread::yield_now();
    }
}

/// Serves the connections in `data` one after another, on brick 1. They must not harm lease 1, whose
/// key they lack, and must leak no segment.
pub fn brick_server(data: &[u8]) {
    let budget = settings().memory_budget(HostMemory::new()).unwrap();
    let mut ledger = Ledger::new(settings(), budget, None).unwrap();
    (ledger.id, ledger.is_isolated) = (BrickId(1), true);
    let ledger = Arc::new(ledger);

    let (id, key, epoch) = (LeaseId(1), Key(random()), Epoch { counter: 1, nonce: 1 });
    let name = "bystander".into();
    let request = LendRequest {
        brick: ledger.id,
        lease: id,
        key,
        epoch,
        name,
        in_use: 0,
        total: 1,
        lineage: None,
    };
    let segments = ledger.lend(&request, |_| Ok(())).unwrap();
    let page = Run { first: Address::new(segments[0], 0), pages: 1 };
    let bystander = ledger.open(id, &key).unwrap();
    let owner = Arc::new(stream(UnixStream::pair().unwrap().0));
    bystander.attach(owner.clone(), 1, Channel::Control).unwrap();
    bystander.bid(&owner, epoch, 0).unwrap();
    let piece = |memory: &LeaseMemory| {
        let (segment, bytes) = memory.locate(page).unwrap();
        segment.piece_for_write(bytes)
    };
    bystander.with_memory(piece).slice().copy_from(&MARK);

    let (mut input, url) = (Input(data), Endpoint::Unix("brick".into()));
    if data.windows(6).any(|word| word == b"Shared") {
        add_shared_segment(&ledger, &url);
    }
    while !input.is_empty() {
        with_peer(&next_connection(&mut input), |socket| {
            admin::serve(&ledger, stream(socket), &url)
        });
    }

    for lease in ledger.status().leases {
        let _ = ledger.reclaim(lease.id, Duration::ZERO);
    }
    delete_checkpoints(&ledger);
    ledger.set_shared(&BTreeMap::new());
    assert_eq!(ledger.status().free_segments, SEGMENTS - 1);
    let mut found = [0_u8; PAGE_SIZE];
    bystander
        .with_memory_as_owner(epoch, |memory| piece(memory))
        .unwrap()
        .slice()
        .copy_to(&mut found);
    assert!(found == MARK);
}

/// Starts a brick from the ledger in `data`. Each lease in it gets a new file for its memory.
pub fn brick_ledger(data: &[u8]) {
    let Ok(mut ledger) = net::decode::<SavedLedger>(data) else { return };
    let mut files = Vec::new();
    for lease in ledger.leases.values_mut() {
        let file = File::from(memfd_create("lease", MFdFlags::MFD_CLOEXEC).unwrap());
        file.set_len(((SEGMENTS + 1) * SEGMENT_SIZE) as u64).unwrap();
        lease.file = FileId::of(&file).unwrap();
        files.push(Arc::new(file));
    }
    let sent = BrickHandover::new(ledger, files).unwrap();
    let files = sent.files().map(|file| file.try_clone().unwrap()).collect();
    let received = BrickHandover::from_files(files).unwrap();
    if let Ok(brick) = Brick::take_over(settings(), Vec::new(), received.as_ref()) {
        brick.reclaim_orphans(Duration::ZERO);
        delete_checkpoints(&brick.ledger);
        let status = brick.status();
        // The merger thread may hold a generation for another moment.
        assert!(status.is_empty() && (status.free_segments == SEGMENTS || status.sealed_bytes > 0));
    }
}
