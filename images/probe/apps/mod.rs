//! Whole programs with checked results. Each makes its input, runs and is checked in separate steps,
//! so that only the run is timed. All use every vCPU.

mod first_touch;
mod graph;
mod key_value;
mod key_value_index;
mod kmeans;
mod sort;

use core::sync::atomic::AtomicU64;

use crate::pages::PAGE;

/// A program whose input has been made.
#[expect(clippy::large_enum_variant, reason = "there is one, and no heap")]
pub enum App {
    FirstTouch(first_touch::FirstTouch),
    Sort(sort::Sort),
    KMeans(kmeans::KMeans),
    Graph(graph::PageRank),
    KeyValue(key_value::Store),
}

impl App {
    /// Makes the input of the program called `name`, whose data then fills `memory`.
    pub fn prepare(name: &str, memory: &'static mut [u8]) -> Self {
        let arena = Arena(memory);
        match name {
            "first-touch" => Self::FirstTouch(first_touch::FirstTouch::new(arena)),
            "sort" => Self::Sort(sort::Sort::new(arena)),
            "k-means" => Self::KMeans(kmeans::KMeans::new(arena)),
            "graph" => Self::Graph(graph::PageRank::new(arena)),
            "key-value" => Self::KeyValue(key_value::Store::new(arena)),
            _ => panic!("there is no program called {name:?}"),
        }
    }

    pub fn run(&mut self) {
        match self {
            Self::FirstTouch(app) => app.run(),
            Self::Sort(app) => app.run(),
            Self::KMeans(app) => app.run(),
            Self::Graph(app) => app.run(),
            Self::KeyValue(app) => app.run(),
        }
    }

    /// Panics unless the result of the run is right.
    pub fn check(&self) {
        match self {
            Self::FirstTouch(app) => app.check(),
            Self::Sort(app) => app.check(),
            Self::KMeans(app) => app.check(),
            Self::Graph(app) => app.check(),
            Self::KeyValue(app) => app.check(),
        }
    }
}

/// A type that can be laid over any RAM.
///
/// # Safety
///
/// Any bytes must be a valid value, and the alignment at most a page.
unsafe trait Plain {}

// SAFETY: any bytes are a number.
unsafe impl Plain for u32 {}
// SAFETY: any bytes are a number.
unsafe impl Plain for u64 {}
// SAFETY: any bytes are a number.
unsafe impl Plain for f32 {}
// SAFETY: it is laid out as a `u64`.
unsafe impl Plain for AtomicU64 {}
// SAFETY: an array has no bytes but those of its items.
unsafe impl<T: Plain, const N: usize> Plain for [T; N] {}

/// The RAM that a program has not yet allocated.
struct Arena(&'static mut [u8]);

impl Arena {
    /// How many items of so many bytes fit, if they are spread over up to three arrays.
    fn room_for(&self, item_size: usize) -> usize {
        (self.0.len() - 2 * PAGE) / item_size
    }

    /// An array that starts at a page, and holds whatever the RAM held.
    fn allocate<T: Plain>(&mut self, count: usize) -> &'static mut [T] {
        let size = (count * size_of::<T>()).next_multiple_of(PAGE);
        let bytes = self.0.split_off_mut(..size).expect("the program's arrays fit its memory");
        // SAFETY: any bytes are a valid `T`.
        &mut unsafe { bytes.align_to_mut() }.1[..count]
    }
}

fn wrapping_sum(values: impl Iterator<Item = u64>) -> u64 {
    values.fold(0, u64::wrapping_add)
}
