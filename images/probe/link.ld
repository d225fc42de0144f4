ENTRY(linux_entry)

PHDRS {
  image PT_LOAD FLAGS(7);
  note PT_NOTE;
}

SECTIONS {
  . = 1M;
  .text : { *(.text .text.*) } :image
  .note : { KEEP(*(.note.pvh)) } :image :note
  .rodata : { *(.rodata .rodata.*) } :image
  .data : { *(.data .data.* .got .got.* .bss .bss.*) } :image
  . = ALIGN(4K);
  . += 128K;
  stack_top = .;
  directories = .;
  ASSERT(directories + 512K <= 2M, "the probe is too large")
  protection_fault_low = ABSOLUTE(protection_fault) & 0xffff;
  protection_fault_high = ABSOLUTE(protection_fault) >> 16;
  interrupt_low = ABSOLUTE(interrupt) & 0xffff;
  interrupt_high = ABSOLUTE(interrupt) >> 16;
  /DISCARD/ : { *(.eh_frame .eh_frame_hdr .comment .note.*) }
}
