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
  /DISCARD/ : { *(.eh_frame .eh_frame_hdr .comment .note.*) }
}
