//! The state in which a kernel expects the first vCPU.

use kvm_bindings::{kvm_dtable, kvm_regs, kvm_segment};
use zerocopy::IntoBytes;

use super::low;
use crate::kvm::Vcpu;
use crate::{Error, Result};

const CR0_PROTECTED: u64 = 0x11;
const CR0_PAGING: u64 = 1 << 31;
const CR4_PAE: u64 = 1 << 5;
const EFER_LONG_MODE: u64 = 0x500;
/// Linux's boot protocol fixes the selectors of code and data at 0x10 and 0x18.
const GDT: [u64; 4] = [0, 0, 0x00af_9b00_0000_ffff, 0x00cf_9300_0000_ffff];

/// A kernel's first instruction.
#[derive(Clone, Copy)]
pub(super) enum Entry {
    /// In 32-bit mode, without paging.
    Pvh(u64),
    /// In 64-bit mode, with the first 4 GiB mapped one to one.
    Linux(u64),
}

impl Entry {
    /// What must be in memory, and where.
    pub(super) fn tables(self) -> Vec<(u64, Vec<u8>)> {
        const WRITABLE: u64 = 3;
        const HUGE: u64 = 0x80;
        if let Self::Pvh(_) = self {
            return Vec::new();
        }
        let table = |index: u64| (low::PAGE_TABLES + (index << 12)) | WRITABLE;
        let mut entries = vec![0; 2 * 512];
        entries[0] = table(1);
        entries[512..516].copy_from_slice(&[2, 3, 4, 5].map(table));
        entries.extend((0..4 * 512).map(|page: u64| page << 21 | HUGE | WRITABLE));
        vec![(low::GDT, GDT.as_bytes().to_vec()), (low::PAGE_TABLES, entries.as_bytes().to_vec())]
    }

    pub(super) fn point(self, vcpu: &Vcpu) -> Result<()> {
        let failed = Error::system("set the registers");
        let mut sregs = vcpu.fd.get_sregs().map_err(&failed)?;
        let flat =
            kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, db: 1, ..Default::default() };
        sregs.cs = kvm_segment { selector: 0x10, type_: 11, ..flat };
        [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] =
            [kvm_segment { selector: 0x18, type_: 3, ..flat }; 5];
        sregs.tr = kvm_segment { limit: 0x67, type_: 11, present: 1, ..Default::default() };
        sregs.cr0 = CR0_PROTECTED;
        let regs = kvm_regs { rflags: 2, ..Default::default() };
        let regs = match self {
            Self::Pvh(rip) => kvm_regs { rip, rbx: low::BOOT_INFO, ..regs },
            Self::Linux(rip) => {
                (sregs.cs.l, sregs.cs.db) = (1, 0);
                sregs.gdt = kvm_dtable { base: low::GDT, limit: 31, ..Default::default() };
                (sregs.cr0, sregs.cr3) = (CR0_PROTECTED | CR0_PAGING, low::PAGE_TABLES);
                (sregs.cr4, sregs.efer) = (CR4_PAE, EFER_LONG_MODE);
                kvm_regs { rip, rsi: low::BOOT_INFO, rsp: low::PAGE_TABLES, ..regs }
            }
        };
        vcpu.fd.set_sregs(&sregs).and_then(|()| vcpu.fd.set_regs(&regs)).map_err(failed)
    }
}
