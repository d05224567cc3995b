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

    /// Returns the quantity if it is a whole number. A suffix is allowed, because the API server
    /// writes 1,000 devices as `1k`. A count that is too large becomes `u64::MAX`.
    pub fn count(&self) -> Option<u64> {
        let (numerator, denominator) = self.to_fraction()?;
        self.rounded_up().filter(|_| numerator % denominator == 0)
    }

    /// Returns the smallest whole number that is not less than the quantity. The API server writes a
    /// size such as `1.2Gi` in thousandths of a byte.
    pub fn rounded_up(&self) -> Option<u64> {
        let (numerator, denominator) = self.to_fraction()?;
        Some(u64::try_from(numerator.div_ceil(denominator)).unwrap_or(u64::MAX))
    }

    fn to_fraction(&self) -> Option<(u128, u128)> {
        let end = self.0.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, suffix) = self.0.split_at(end.unwrap_or(self.0.len()));
        let (whole, decimals) = number.split_once('.').unwrap_or((number, ""));
        let position = |suffixes: &[&str]| {
            suffixes
                .iter()
                .position(|it| *it == suffix)
                .map(|index| index as i32)
        };
        let (bits, exponent) = if let Some(index) = position(&["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"])
        {
            (10 * (index + 1), 0)
        } else if let Some(index) = position(&["n", "u", "m", "", "k", "M", "G", "T", "P", "E"]) {
            (0, 3 * (index - 3))
        } else {
            (0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?)
        };

        let exponent = exponent.checked_sub(i32::try_from(decimals.len()).ok()?)?;
        let power = 10_u128.saturating_pow(exponent.unsigned_abs());
        let digits = format!("{whole}{decimals}")
            .parse::<u128>()
            .ok()?
            .saturating_mul(1 << bits);
        Some(if exponent < 0 {
            (digits, power)
        } else {
            (digits.saturating_mul(power), 1)
        })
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
    fn a_fraction_is_a_count_only_if_it_is_whole_and_is_otherwise_rounded_up() {
        assert_eq!(
            ["1.5Ki", "2000m", "1.0"].map(parse_count),
            [1536, 2, 1].map(Some)
        );
        let sizes = ["1288490188800m", "1.2Gi"].map(|text| Quantity(text.into()).rounded_up());
        assert_eq!(sizes, [Some(1_288_490_189); 2]);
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
