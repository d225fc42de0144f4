//! Orders in which to visit pages. The probe and its host both compile this file, so that the host
//! can tell what another cache would have made of the very same accesses.

/// SplitMix64's finaliser.
pub(crate) fn mix(mut x: u64) -> u64 {
    x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// An order in which to visit pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Pattern {
    /// Each page after the one before.
    Sequential,
    /// Every fourth page.
    Strided,
    /// Any page, each as likely as another.
    Uniform,
    /// Pages whose popularity follows Zipf's law, with an exponent of 0.99.
    Zipf,
    /// A scattered eighth of the pages, four times each on average; then a scan of the next quarter.
    HotAndScans,
}

/// A pattern over so many pages.
#[derive(Clone, Copy, Debug)]
pub struct Accesses {
    pub(crate) pattern: Pattern,
    pub(crate) span: u64,
    pub(crate) first_page: usize,
    /// The hundredth roots of the bounds of Zipf's ranks.
    roots: [f64; 2],
}

/// The probe has no library of mathematics, and its host must get the same bits.
fn hundredth_power(x: f64) -> f64 {
    let fourth = (x * x) * (x * x);
    let twentieth = (fourth * fourth) * (fourth * fourth) * fourth;
    (twentieth * twentieth) * (twentieth * twentieth) * twentieth
}

fn hundredth_root(x: f64) -> f64 {
    let halve = |(low, high): (f64, f64), _| match low.midpoint(high) {
        middle if hundredth_power(middle) < x => (middle, high),
        middle => (low, middle),
    };
    (0..60).fold((0.5, 2.0), halve).0
}

impl Pattern {
    /// Each, at the index of its number.
    pub const ALL: [Self; 5] =
        [Self::Sequential, Self::Strided, Self::Uniform, Self::Zipf, Self::HotAndScans];

    /// Its accesses to the first `span` pages, which must be at least 8.
    pub fn over(self, span: usize) -> Accesses {
        let roots = [0.5, span as f64 + 0.5].map(hundredth_root);
        Accesses { pattern: self, span: span as u64, first_page: 0, roots }
    }
}

impl Accesses {
    /// The same accesses, to the pages from `first_page` on.
    pub fn starting_at(self, first_page: usize) -> Self {
        Self { first_page, ..self }
    }

    /// The page of the access with this number.
    #[allow(
        clippy::cast_possible_truncation,
        clippy::cast_sign_loss,
        reason = "all are below `span`"
    )]
    pub fn page(&self, step: u64) -> usize {
        let (span, dice) = (self.span, mix(step));
        // Times a prime, so that popular pages are no neighbours.
        let scattered = |rank: u64| rank * 2_654_435_761;
        let page = match self.pattern {
            Pattern::Sequential => step,
            Pattern::Strided => 4 * step,
            Pattern::Uniform => dice,
            Pattern::Zipf => {
                // The inverse of the distribution whose density is x to the power of -0.99.
                let ([low, high], share) = (self.roots, (dice >> 11) as f64 / (1_u64 << 53) as f64);
                scattered((hundredth_power(low + share * (high - low)) - 0.5) as u64)
            }
            Pattern::HotAndScans => match (step / (span / 4), step % (span / 4)) {
                (phase, offset) if phase % 3 == 2 => phase / 3 * (span / 4) + offset,
                _ => scattered(dice % (span / 8)),
            },
        };
        self.first_page + (page % span) as usize
    }
}
