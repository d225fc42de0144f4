//! Uses the binary as a user does: with the probe guest on this host's KVM, and with Linux in the lab.

mod api;
mod apps;
mod benchmarks;
mod debian;
mod direct;
mod elastic;
mod failures;
mod firecracker;
mod life_cycle;
mod limits;
mod linux;
mod migration;
mod package;
mod paging;
mod qemu;
mod rack;
mod rdma;
mod refusals;
mod replicas;
mod resizing;
mod security;
mod snapshots;
mod storage;
mod watching;
