//! A resource quantity.

use std::fmt;

use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// A resource quantity, such as `2`, `1k` or `500m`. A manifest may write it as a number.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize)]
pub struct Quantity(String);

impl Quantity {
    /// Returns the quantity as it was written.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Returns the quantity as a whole number, or `None` if it is not written as one. A suffix is
    /// allowed, because the API server writes 1,000 devices as `1k`. A count that is too large
    /// becomes `u64::MAX`.
    pub fn count(&self) -> Option<u64> {
        let end = self.0.find(|c: char| !c.is_ascii_digit());
        let (digits, suffix) = self.0.split_at(end.unwrap_or(self.0.len()));
        let factor = match suffix {
            "" => 1,
            "k" => 10_u64.pow(3),
            "M" => 10_u64.pow(6),
            "G" => 10_u64.pow(9),
            "T" => 10_u64.pow(12),
            "P" => 10_u64.pow(15),
            "E" => 10_u64.pow(18),
            "Ki" => 1 << 10,
            "Mi" => 1 << 20,
            "Gi" => 1 << 30,
            "Ti" => 1 << 40,
            "Pi" => 1 << 50,
            "Ei" => 1 << 60,
            _ => 10_u64.saturating_pow(suffix.strip_prefix(['e', 'E'])?.parse().ok()?),
        };
        Some(digits.parse::<u64>().ok()?.saturating_mul(factor))
    }
}

impl fmt::Display for Quantity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl<'de> Deserialize<'de> for Quantity {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(text) => Ok(Self(text)),
            Value::Number(number) => Ok(Self(number.to_string())),
            _ => Err(D::Error::custom("a quantity must be a string or a number")),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse_count(quantity: impl Serialize) -> Option<u64> {
        Quantity::deserialize(json!(quantity)).unwrap().count()
    }

    #[test]
    fn a_count_may_have_a_suffix() {
        let counts = ["0", "12", "1k", "2Ki", "1e3", "1G"].map(parse_count);
        assert_eq!(counts, [0, 12, 1000, 2048, 1000, 1_000_000_000].map(Some));
    }

    #[test]
    fn a_count_may_be_a_json_number() {
        assert_eq!(parse_count(3), Some(3));
    }

    #[test]
    fn only_a_whole_number_is_a_count() {
        assert_eq!(["", "x", "500m", "1.5", "-1"].map(parse_count), [None; 5]);
    }
}
