//! Packs the relocations, which every process reads as it starts: half a MiB of a VMM's size otherwise.

fn main() {
    println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
}
