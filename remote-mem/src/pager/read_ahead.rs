//! Decides what to fetch beside the page that a thread has missed.
//!
//! Three misses at one stride make a *stream*, for which ever more pages are fetched ahead. Once it
//! has gone on for long enough, it continues in windows of whole extents. A stream that keeps up with
//! its windows causes no misses, so the first extent of each window is a *marker*: it arrives parked,
//! and the fault that maps it asks for the next window. A marker carries all that is known of its
//! stream, so there can be any number of those.

use super::table::Table;
use crate::Page;
use crate::extent::{EXTENT_PAGES, Extent};

const MAX_PAGES: u8 = 31;
const MAX_STRIDE: u32 = 16;
/// With a longer stride, too little of an extent would be used.
const MAX_DENSE_STRIDE: u32 = 8;
/// The steps after which a stream continues in extents, and the same in a crowded cache.
const LONG: u16 = 16;
const LONG_IF_CROWDED: u16 = 96;
/// The most extents in one window.
const MAX_WINDOW: u8 = 4;

/// Whether a stream could have entered its extent at `page`.
pub(super) fn is_near_edge(page: Page) -> bool {
    page.place().min(EXTENT_PAGES - 1 - page.place()) < MAX_STRIDE as usize
}

/// The extents that a stream will want next.
#[derive(Clone, Copy, Debug)]
pub(super) struct Window {
    /// The extent just before them.
    after: Extent,
    /// 1 for ascending addresses, and -1 for descending ones.
    direction: i32,
    /// The size of the window before, and the pages admitted by the time that was asked for.
    size: u8,
    since: u32,
}

impl Window {
    /// The first window of a stream that has reached `extent`, when so many `admissions` were made.
    pub(super) fn after(extent: Extent, direction: i32, admissions: u32) -> Self {
        Self { after: extent, direction, size: 0, since: admissions }
    }

    /// Queues the next window. It grows while windows are used long before they would be evicted,
    /// so that all streams together take a bounded share of the cache.
    fn queue_next(self, table: &mut Table) {
        let size = match table.age(self.since) * 16 / table.room.capacity() {
            0 | 1 => MAX_WINDOW.min(self.size * 2),
            2 | 3 => self.size,
            _ => self.size / 2,
        };
        let step = |steps| self.after.0.checked_add_signed(self.direction * steps).map(Extent);
        let extents = Vec::from_iter((1..=size.max(1).into()).map_while(step));
        let Some(&after) = extents.last() else { return };
        let mut marker = Some(Self { after, size: size.max(1), since: table.admissions(), ..self });
        for extent in extents {
            if table.queue_fill(extent, false, marker) {
                marker = None;
            }
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Stream {
    /// The last page that was missed or fetched ahead.
    last: u32,
    stride: i32,
    /// The pages that were fetched ahead at its last miss, and all of its steps until then.
    window: u8,
    steps: u16,
}

/// What to fetch for a miss.
#[derive(Default)]
pub(super) struct Plan {
    /// Single pages to fetch after the one that was missed. They may be beyond the region.
    pub(super) pages: Vec<Page>,
    /// Whether to fetch the rest of its extent in the background.
    pub(super) promotes: bool,
}

/// Follows a few streams of pages at once, so that other misses in between do not break one.
#[derive(Default)]
pub(super) struct ReadAhead {
    /// Most recently used first.
    streams: [Stream; 16],
}

impl ReadAhead {
    /// Adds a miss to the stream that it continues, or starts one with it.
    fn follow(&mut self, Page(page): Page, limit: u8) -> Stream {
        let near = |stream: &Stream| (1..=MAX_STRIDE).contains(&stream.last.abs_diff(page));
        let step = |stream: &Stream| page.wrapping_sub(stream.last).cast_signed();
        let continued =
            self.streams.iter().position(|stream| near(stream) && step(stream) == stream.stride);
        let index = continued.or_else(|| self.streams.iter().position(near));
        let stride = index.map_or(0, |index| step(&self.streams[index]));
        let (window, steps) = continued.map(|index| self.streams[index]).map_or((0, 0), |old| {
            ((old.window * 2 + 3).min(limit), old.steps.saturating_add(u16::from(old.window) + 3))
        });
        let last = page.wrapping_add_signed(stride * i32::from(window));
        let oldest = self.streams.len() - 1;
        self.streams[..=index.unwrap_or(oldest)].rotate_right(1);
        self.streams[0] = Stream { last, stride, window, steps };
        self.streams[0]
    }

    /// Notes a miss of the absent `page`. If that is best served by its whole extent, the extent is
    /// queued, and the plan is empty.
    pub(super) fn miss(&mut self, table: &mut Table, page: Page) -> Plan {
        let limit = (table.room.capacity() / 16).clamp(1, MAX_PAGES.into());
        let stream = self.follow(page, limit.try_into().expect("it is small"));
        let (extent, is_dense) = (page.extent(), table.is_presumed_dense(page.extent()));
        let long = if table.is_crowded() { LONG_IF_CROWDED } else { LONG };
        let direction = match page.place() {
            _ if stream.steps >= long && stream.stride.unsigned_abs() <= MAX_DENSE_STRIDE => {
                Some(stream.stride.signum())
            }
            0 if is_dense => Some(1),
            place if is_dense && place == EXTENT_PAGES - 1 => Some(-1),
            _ => None,
        };
        // Zeros cost no traffic, so their extent is worth it wherever nothing has to make room.
        let is_free = is_dense && !table.is_in_use(extent) && table.room.has_unused(EXTENT_PAGES);
        if (direction.is_some() || is_free) && table.queue_fill(extent, false, None) {
            table.await_extent(extent);
            if let Some(direction) = direction {
                Window::after(extent, direction, table.admissions()).queue_next(table);
            }
            return Plan::default();
        }
        let ahead = |steps| Page(page.0.wrapping_add_signed(stream.stride * i32::from(steps)));
        Plan {
            pages: (1..=stream.window).map(ahead).collect(),
            promotes: stream.window == 0 && table.note_random_miss(page),
        }
    }
}

/// Notes that a thread waits for `page`, whose extent is one unit and is not resident.
pub(super) fn touch(table: &mut Table, page: Page) {
    let marker = table.await_extent(page.extent());
    // A marker that is touched at random has outlived its stream.
    let is_entered = |window: &Window| (page.place() < EXTENT_PAGES / 2) == (window.direction > 0);
    if let Some(window) = marker.filter(is_entered).filter(|_| is_near_edge(page)) {
        window.queue_next(table);
    }
}
