//! Firecracker's rate limiters.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vmm::RateLimit;

/// If `size` or `refill_time` is 0, it limits nothing.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
struct TokenBucket {
    size: u64,
    one_time_burst: Option<u64>,
    /// Milliseconds.
    refill_time: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
pub(super) struct RateLimiter {
    /// Its tokens are bytes.
    bandwidth: Option<TokenBucket>,
    /// Its tokens are requests.
    ops: Option<TokenBucket>,
}

impl RateLimiter {
    pub(super) fn of(limit: RateLimit) -> Option<Self> {
        let [bandwidth, ops] = [limit.bandwidth, limit.operations].map(|bucket| {
            let (size, one_time_burst, refill_time) =
                (bucket.size, Some(bucket.burst), bucket.refill_ms);
            (size > 0 && refill_time > 0).then_some(TokenBucket {
                size,
                one_time_burst,
                refill_time,
            })
        });
        bandwidth.or(ops).map(|_| Self { bandwidth, ops })
    }

    /// Replaces those buckets of `limit` that `limiter` has.
    pub(super) fn apply(limiter: Option<Self>, limit: &mut RateLimit) {
        let given = limiter.map_or([None; 2], |limiter| [limiter.bandwidth, limiter.ops]);
        for (given, bucket) in given.into_iter().zip([&mut limit.bandwidth, &mut limit.operations])
        {
            if let Some(TokenBucket { size, one_time_burst, refill_time }) = given {
                *bucket = vmm::TokenBucket {
                    size,
                    refill_ms: refill_time,
                    burst: one_time_burst.unwrap_or(0),
                };
            }
        }
    }
}
