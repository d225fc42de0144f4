//! Gives an ordinary program 256 MiB of memory, of which it keeps 16 MiB.
//!
//! ```sh
//! cargo run --release -p remote-mem --example outgrow [BRICK_URL]
//! ```
//!
//! Without a URL it starts a brick of its own. It needs access to `/dev/userfaultfd`, and no KVM.

use std::error::Error;
use std::sync::Arc;

use remote_mem::net::{Endpoint, Listener};
use remote_mem::{Brick, BrickSettings, Lease, LeaseSettings, Pager, PagerSettings, Region};

const SIZE: usize = 256 << 20;
const CACHE: usize = 16 << 20;

fn main() -> Result<(), Box<dyn Error>> {
    let (url, _brick): (Endpoint, _) = match std::env::args().nth(1) {
        Some(url) => (url.parse()?, None),
        None => {
            let listener = Listener::bind(&"tcp://127.0.0.1:0".parse()?, false)?;
            let url = listener.endpoint().clone();
            (url, Some(Brick::start(BrickSettings::new(SIZE), vec![listener])?))
        }
    };
    let region = Arc::new(Region::new(SIZE)?);
    let lease = Lease::reserve(&[url], SIZE, LeaseSettings::default())?;
    let pager = Pager::start(region.clone(), lease, PagerSettings::new(CACHE))?;

    #[allow(unsafe_code, reason = "`Region::read` and `write` are safe, but copy whole pages")]
    // SAFETY: the region is that large, aligned to a page, zeros at first, and used in no other way. The
    // slice is last used before the region and its pager go.
    let numbers =
        unsafe { std::slice::from_raw_parts_mut(region.as_ptr().cast::<u64>(), SIZE / 8) };
    numbers.iter_mut().zip(1..).for_each(|(place, number)| *place = number);
    let (sum, count) = (numbers.iter().sum::<u64>(), numbers.len() as u64);
    assert_eq!(sum, count * (count + 1) / 2);

    let statistics = pager.statistics();
    println!(
        "{count} numbers add up. {} pages are here and {} on the brick, after {} faults of {:.0?} each.",
        statistics.resident, statistics.stored, statistics.faults, statistics.fault_mean,
    );
    Ok(pager.lease().release()?)
}
