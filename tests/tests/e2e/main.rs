//! End-to-end tests, which use the `brickvm` binary as a user does.
//!
//! Most boot the probe guest on this host's KVM, and those that need Linux run in the lab.
//! `scripts/test` and CONTRIBUTING.md select tests by the start of their names.

mod api;
mod apps;
mod benchmarks;
mod brick_lifecycle;
mod checkpoints;
mod cloud;
mod cpu_baseline;
mod debian;
mod direct;
mod disks;
mod doubt;
mod drift;
mod elastic;
mod failures;
mod firecracker;
mod firmware;
mod first_steps;
mod hotplug;
mod libvirt;
mod lifecycle;
mod limits;
mod linux;
mod migration;
mod monitoring;
mod package;
mod paging;
mod python_clients;
mod qemu;
mod rack;
mod rdma;
mod refusals;
mod replicas;
mod resizing;
mod security;
mod shared;
mod snapshots;
mod storage;
