//! Parsers for the values of options and environment variables.
//!
//! They are made to be clap `value_parser`s, so each error tells the user what to write instead.

use std::num::NonZeroU64;
use std::time::Duration;

use anyhow::anyhow;
use parse_size::Config;

const MIB: usize = 1 << 20;

/// Parses a size in bytes. Units are binary however they are spelled, so `512M`, `512MiB`, `512mb`
/// and `0.5G` are equal.
pub fn parse_bytes(text: &str) -> Result<usize, String> {
    let size = crate::parse_size(text.trim(), Config::new().with_binary());
    let size = size.map_err(|error| format!("{error}; write a size like 512M or 1.5G"))?;
    size.try_into().map_err(|_| "it is too large".into())
}

/// Writes a size in the largest binary unit that divides it.
pub fn format_bytes(bytes: usize) -> String {
    let units = [(30, "GiB"), (20, "MiB"), (10, "KiB")];
    let unit = units.into_iter().find(|(shift, _)| bytes > 0 && bytes.is_multiple_of(1 << shift));
    unit.map_or(format!("{bytes} bytes"), |(shift, unit)| format!("{} {unit}", bytes >> shift))
}

/// Parses a size such as `512M` or `1.5G`, and returns it in MiB, rounded up.
///
/// Fails for a fraction of one MiB. A number without a unit counts bytes, and must be a whole
/// number of MiB, so that a forgotten unit is noticed.
pub fn parse_mib(text: &str) -> Result<usize, String> {
    match parse_bytes(text)? {
        bytes if bytes % MIB == 0 => Ok(bytes / MIB),
        _ if text.trim().parse::<f64>().is_ok() => {
            Err(format!("it has no unit; write {}M for MiB", text.trim()))
        }
        // Decimal fractions of a GiB are seldom whole MiB.
        bytes if bytes > MIB => Ok(bytes.div_ceil(MIB)),
        _ => Err("it is less than 1 MiB".into()),
    }
}

/// Parses a rate above zero, and returns it in bytes per second.
///
/// Units of bytes are binary (`500M`, `1GiB/s`). Units of bits are decimal, as they are for network
/// links (`10Gbit`, `10Gbps`).
pub fn parse_rate(text: &str) -> Result<NonZeroU64, String> {
    let text = text.trim();
    let amount = text.strip_suffix("/s").unwrap_or(text);
    let lowercase = amount.to_lowercase();
    // The case of `bps` matters, because `Bps` means bytes.
    let bits = lowercase
        .strip_suffix("bit")
        .or(lowercase.strip_suffix("bits"))
        .or(amount.strip_suffix("bps"));
    let bytes = match bits {
        Some(bits) => crate::parse_size(bits, Config::new()).ok().map(|bits| bits / 8),
        None => {
            parse_bytes(amount.strip_suffix("ps").unwrap_or(amount)).ok().map(|bytes| bytes as u64)
        }
    };
    bytes
        .and_then(NonZeroU64::new)
        .ok_or_else(|| "write a rate like 500M (bytes a second) or 10Gbit".into())
}

/// Parses a percentage from 0 to 100, with or without a `%`.
pub fn parse_percent(text: &str) -> Result<f64, String> {
    match text.trim().trim_end_matches('%').trim_end().parse() {
        Ok(percent) if (0.0..=100.0).contains(&percent) => Ok(percent),
        _ => Err("write a percentage from 0 to 100, like 1 or 0.5%".into()),
    }
}

/// Parses a duration with a unit, such as `20ms`.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(text.trim())
        .map_err(|error| format!("{error}; write a time like 5us, 20ms or 10s"))
}

/// Parses how long to wait for a silent peer, from 1 second to 24 hours.
///
/// Peers send four heartbeats a second, so a shorter timeout could expire for a healthy one.
pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    let timeout = parse_duration(text)?;
    if !(Duration::from_secs(1)..=Duration::from_secs(24 * 3600)).contains(&timeout) {
        return Err("it must be from 1s to 24h".into());
    }
    Ok(timeout)
}

/// Parses the environment variable `name` with `parse`, or returns `None` if it is unset or blank.
///
/// The error names the variable and its value.
pub fn parse_env<T, E: std::fmt::Display>(
    name: &str,
    parse: impl Fn(&str) -> Result<T, E>,
) -> anyhow::Result<Option<T>> {
    let value = std::env::var_os(name).unwrap_or_default();
    match value.to_string_lossy().trim() {
        "" => Ok(None),
        text => parse(text).map(Some).map_err(|cause| anyhow!("{name}={text:?}: {cause}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_spelled() {
        for text in ["512M", "512MiB", "512mb", "0.5G", " 512 m ", "524288K", "536870912"] {
            assert_eq!(parse_mib(text), Ok(512), "{text}");
        }
        assert_eq!(parse_mib("1.1G"), Ok(1127));
        for (text, cause) in
            [("512", "no unit"), ("4K", "less than"), ("lots", "like 512M"), ("-1G", "like 512M")]
        {
            assert!(parse_mib(text).unwrap_err().contains(cause), "{text}");
        }
    }

    #[test]
    fn rates_are_in_bytes_unless_they_say_bits() {
        for text in ["1G", "1GiB/s", "1gb/s", "1GBps"] {
            assert_eq!(parse_rate(text).unwrap().get(), 1 << 30, "{text}");
        }
        for text in ["8Gbit", "8 gbit/s", "8Gbps"] {
            assert_eq!(parse_rate(text).unwrap().get(), 1_000_000_000, "{text}");
        }
        assert!(parse_rate("0").is_err());
    }

    #[test]
    fn a_number_that_overflows_when_rounded_is_rejected() {
        let text = format!("{}9", u64::MAX);
        assert!(parse_mib(&text).is_err());
        assert!(parse_rate(&format!("{text}bit")).is_err());
    }
}
