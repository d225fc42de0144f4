//! The crate's fuzz targets. They stop short of building a machine, which needs KVM and opens the
//! files that the input names.

use crate::Overrides;
use crate::checkpoint::file;
use crate::machine::Manifest;
pub use crate::migration::fuzzing::migration_message;
use crate::snapshot::{Snapshot, StreamHeader, frame_state};

/// Parses `data` as a state file, as the body of one whose checksum is right, and as a stream.
pub fn snapshot(data: &[u8]) {
    for bytes in [data, &frame_state(data)] {
        if let Ok(snapshot) = Snapshot::parse_state(bytes, "state".as_ref()) {
            check_manifest(snapshot.manifest);
        }
    }
    let mut stream = data;
    if let Ok(header) = StreamHeader::read(&mut stream)
        && header.manifest.config.validate().is_ok()
    {
        let _ = header.read_ram(stream, |_, _| Ok(()));
    }
}

/// Parses `data` as a checkpoint's file, and as the body of one whose checksum is right.
pub fn checkpoint_file(data: &[u8]) {
    for bytes in [data, &file::FORMAT.frame(data)] {
        if let Ok(checkpoint) = file::parse(bytes, "checkpoint".as_ref()) {
            let written = file::FORMAT.frame(&net::encode(&checkpoint));
            assert!(
                file::parse(&written, "checkpoint".as_ref()).is_ok_and(|read| read == checkpoint)
            );
        }
    }
}

/// Parses `data` as a shared segment's file, as the body of one whose checksum is right, and as a guest's
/// command to its ivshmem device.
pub fn shared_memory(data: &[u8]) {
    use crate::shared_memory::{decode, file};

    for bytes in [data, &file::FORMAT.frame(data)] {
        if let Ok(segment) = file::parse(bytes, "shared".as_ref()) {
            assert!(segment.for_reading().validate().is_ok() && segment.segments() > 0);
        }
    }
    if let [code, id, input @ ..] = data {
        let request = devices::ChannelRequest {
            code: *code,
            id: (*id).into(),
            operand: 0,
            input: input.into(),
        };
        drop(decode(request));
    }
}

/// Validates `manifest` as a VMM does, and derives from it what needs no host.
pub(crate) fn check_manifest(Manifest { mut config, cpu, .. }: Manifest) {
    if Overrides::default().apply(&mut config).is_ok() {
        config.command_line();
        let _ = cpu.without_unusable_features().check(&cpu, false, config.memory_size() as u64);
    }
}

#[cfg(test)]
fuzz_support::replay!(checkpoint_file, migration_message, shared_memory, snapshot);
