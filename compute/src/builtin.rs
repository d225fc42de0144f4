//! The built-in functions, which run on the brick's CPU.

use std::ops::Range;
use std::str::FromStr;

use memchr::memmem::Finder;
use serde::{Deserialize, Serialize};

use crate::{Call, Data, Engine, Error, Function, MAX_ARGUMENT_SIZE, Output, Result};

/// The bytes that a function takes at once. They stay in the CPU's cache while it works on them.
const CHUNK_SIZE: usize = 256 << 10;
const WORD_SIZE: usize = size_of::<u64>();

/// A function that needs no module.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Builtin {
    /// Adds little-endian 64-bit words, wrapping. A last, partial word is padded with zeros.
    Sum,
    /// Returns the offset in the segment at which the argument first occurs, or
    /// [`Builtin::NOT_FOUND`].
    Search,
    /// Returns the CRC-32 that gzip and zlib use.
    Checksum,
    /// Repeats the argument over the range, or with none writes zeros.
    Fill,
    /// Copies the range to the offset in the argument, a little-endian 64-bit number. The two may
    /// overlap.
    Copy,
}

impl FromStr for Builtin {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        Ok(match name {
            "sum" => Self::Sum,
            "search" => Self::Search,
            "checksum" => Self::Checksum,
            "fill" => Self::Fill,
            "copy" => Self::Copy,
            _ => {
                return Err(Error::Argument(format!(
                    "{name:.64?} is none of sum, search, checksum, fill and copy"
                )));
            }
        })
    }
}

impl Builtin {
    /// What [`Self::Search`] returns if there is no match.
    pub const NOT_FOUND: u64 = u64::MAX;

    pub(crate) fn check_argument(self, argument: &[u8]) -> Result<()> {
        let rule = match (self, argument.len()) {
            (Self::Sum | Self::Checksum, 1..) => "sum and checksum take no argument",
            (Self::Search, 0) => "search needs the bytes to look for",
            (Self::Copy, size) if size != WORD_SIZE => "copy needs the offset to copy to",
            _ => return Ok(()),
        };
        Err(Error::Argument(rule.into()))
    }
}

/// Splits `size` bytes into ranges of `step` bytes.
fn chunks(size: usize, step: usize) -> impl DoubleEndedIterator<Item = Range<usize>> {
    (0..size).step_by(step).map(move |start| start..size.min(start + step))
}

/// Calls `consume` with each chunk of the `size` bytes of `data`.
fn scan(data: &mut dyn Data, size: usize, mut consume: impl FnMut(&[u8])) -> Result<()> {
    let mut buffer = vec![0; CHUNK_SIZE];
    for chunk in chunks(size, CHUNK_SIZE) {
        data.read(chunk.start, &mut buffer[..chunk.len()])?;
        consume(&buffer[..chunk.len()]);
    }
    Ok(())
}

fn sum(data: &mut dyn Data, size: usize) -> Result<u64> {
    let mut total = 0;
    scan(data, size, |bytes| {
        let (words, rest) = bytes.as_chunks();
        let mut last = [0; WORD_SIZE];
        last[..rest.len()].copy_from_slice(rest);
        let words = words.iter().chain([&last]).map(|word| u64::from_le_bytes(*word));
        total = words.fold(total, u64::wrapping_add);
    })?;
    Ok(total)
}

fn search(data: &mut dyn Data, range: &Range<usize>, needle: &[u8]) -> Result<u64> {
    let finder = Finder::new(needle);
    let mut buffer = vec![0; CHUNK_SIZE + MAX_ARGUMENT_SIZE];
    for chunk in chunks(range.len(), CHUNK_SIZE) {
        // A match that starts in this chunk may end in the next.
        let end = range.len().min(chunk.end + needle.len() - 1);
        let bytes = &mut buffer[..end - chunk.start];
        data.read(chunk.start, bytes)?;
        if let Some(index) = finder.find(bytes) {
            return Ok((range.start + chunk.start + index) as u64);
        }
    }
    Ok(Builtin::NOT_FOUND)
}

fn checksum(data: &mut dyn Data, size: usize) -> Result<u64> {
    let mut hasher = crc32fast::Hasher::new();
    scan(data, size, |bytes| hasher.update(bytes))?;
    Ok(hasher.finalize().into())
}

fn fill(data: &mut dyn Data, size: usize, pattern: &[u8]) -> Result<u64> {
    let pattern = if pattern.is_empty() { &[0] } else { pattern };
    let bytes = pattern.repeat(CHUNK_SIZE / pattern.len());
    chunks(size, bytes.len())
        .try_for_each(|chunk| data.write(chunk.start, &bytes[..chunk.len()]))?;
    Ok(size as u64)
}

fn copy(data: &mut dyn Data, size: usize, is_upwards: bool) -> Result<u64> {
    let mut buffer = vec![0; CHUNK_SIZE];
    let copy_chunk = |chunk: Range<usize>| {
        let bytes = &mut buffer[..chunk.len()];
        data.read(chunk.start, bytes)?;
        data.write(chunk.start, bytes)
    };
    // As in `memmove`, no byte is overwritten before it has been read.
    match is_upwards {
        true => chunks(size, CHUNK_SIZE).rev().try_for_each(copy_chunk),
        false => chunks(size, CHUNK_SIZE).try_for_each(copy_chunk),
    }?;
    Ok(size as u64)
}

/// The engine for every [`Builtin`].
pub struct BuiltinEngine;

impl Engine for BuiltinEngine {
    fn accepts(&self, call: &Call) -> bool {
        matches!(call.function, Function::Builtin(_))
    }

    fn run(&self, call: &Call, mut data: Box<dyn Data>) -> Result<Output> {
        let (data, size) = (&mut *data, call.range.len());
        let value = match call.function {
            Function::Builtin(Builtin::Sum) => sum(data, size),
            Function::Builtin(Builtin::Search) => search(data, &call.range, &call.argument),
            Function::Builtin(Builtin::Checksum) => checksum(data, size),
            Function::Builtin(Builtin::Fill) => fill(data, size, &call.argument),
            Function::Builtin(Builtin::Copy) => copy(data, size, call.target() > call.range.start),
            Function::Module(_) => unreachable!("the engine accepts no module"),
        };
        value.map(Output::from)
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Arc, Mutex};

    use super::*;

    struct InMemory(Arc<Mutex<Vec<u8>>>, Call);

    impl Data for InMemory {
        fn read(&mut self, offset: usize, bytes: &mut [u8]) -> Result<()> {
            let segment = self.0.lock().unwrap();
            bytes.copy_from_slice(&segment[self.1.range.clone()][offset..][..bytes.len()]);
            Ok(())
        }

        fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
            let target = &mut self.0.lock().unwrap()[self.1.target()..][..self.1.range.len()];
            target[offset..][..bytes.len()].copy_from_slice(bytes);
            Ok(())
        }
    }

    /// Returns the function's value, and the segment afterwards.
    fn run(
        builtin: Builtin,
        segment: &[u8],
        range: &Range<usize>,
        argument: &[u8],
    ) -> (u64, Vec<u8>) {
        let call = Call {
            function: Function::Builtin(builtin),
            range: range.clone(),
            argument: argument.into(),
        };
        call.validate(segment.len()).unwrap();
        let segment = Arc::new(Mutex::new(segment.to_vec()));
        let output = BuiltinEngine.run(&call, Box::new(InMemory(segment.clone(), call.clone())));
        (output.unwrap().value, segment.lock().unwrap().clone())
    }

    #[test]
    fn every_function_agrees_with_a_plain_loop_on_ranges_of_any_alignment() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut segment = vec![0; 4 * CHUNK_SIZE];
        rng.fill(&mut segment);
        for _ in 0..20 {
            let start = rng.usize(..CHUNK_SIZE);
            let range = start..start + rng.usize(CHUNK_SIZE + 9..3 * CHUNK_SIZE);
            let bytes = segment[range.clone()].iter().enumerate();
            let sum = bytes.map(|(index, byte)| u64::from(*byte) << (index % 8 * 8));
            assert_eq!(run(Builtin::Sum, &segment, &range, &[]).0, sum.fold(0, u64::wrapping_add));

            let across_chunks = start + CHUNK_SIZE - rng.usize(1..9);
            for (at, expected) in [(across_chunks, across_chunks as u64), (range.end - 8, u64::MAX)]
            {
                assert_eq!(run(Builtin::Search, &segment, &range, &segment[at..][..9]).0, expected);
            }

            let mut filled = segment.clone();
            filled[range.clone()]
                .iter_mut()
                .zip(b"abc".iter().cycle())
                .for_each(|(to, from)| *to = *from);
            assert!(run(Builtin::Fill, &segment, &range, b"abc").1 == filled);

            let (mut copied, target) = (segment.clone(), rng.usize(..CHUNK_SIZE));
            copied.copy_within(range.clone(), target);
            assert!(run(Builtin::Copy, &segment, &range, &target.to_le_bytes()).1 == copied);
        }
        assert_eq!(run(Builtin::Checksum, b"_123456789", &(1..10), &[]).0, 0xcbf4_3926);
    }

    #[test]
    fn a_call_that_reaches_beyond_the_segment_or_lacks_its_argument_is_refused() {
        for (builtin, range, argument, cause) in [
            (Builtin::Sum, 8..17, &[][..], "not within the 16 bytes"),
            (Builtin::Copy, 0..8, &9_usize.to_le_bytes(), "8 bytes at offset 9"),
            (Builtin::Copy, 0..8, &usize::MAX.to_le_bytes(), "not within"),
            (Builtin::Copy, 0..8, &[], "needs the offset"),
            (Builtin::Search, 0..8, &[], "needs the bytes"),
        ] {
            let call =
                Call { function: Function::Builtin(builtin), range, argument: argument.into() };
            assert!(call.validate(16).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
