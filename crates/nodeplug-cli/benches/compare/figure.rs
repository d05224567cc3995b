//! A measured value, and the statistics that are used to compute it.

use std::time::Duration;

/// A measured value, with the label of its row in the table.
pub(crate) struct Figure {
    pub(crate) label: String,
    /// The unit, which is empty for a count.
    pub(crate) unit: &'static str,
    pub(crate) value: f64,
}

impl Figure {
    pub(crate) fn new(label: impl Into<String>, value: f64, unit: &'static str) -> Self {
        Self {
            label: label.into(),
            unit,
            value,
        }
    }

    pub(crate) fn time(label: impl Into<String>, time: Duration) -> Self {
        Self::new(label, time.as_secs_f64() * 1e3, "ms")
    }

    pub(crate) fn count(label: impl Into<String>, count: u64) -> Self {
        Self::new(label, count as f64, "")
    }

    pub(crate) fn is_time(&self) -> bool {
        self.unit == "ms"
    }
}

/// Returns the sample at this percentile, rounding the rank down.
pub(crate) fn percentile<T: Copy + PartialOrd>(samples: &[T], percent: usize) -> T {
    let mut sorted = samples.to_vec();
    sorted.sort_by(|a, b| a.partial_cmp(b).unwrap());
    sorted[(sorted.len() - 1) * percent / 100]
}

pub(crate) fn median<T: Copy + PartialOrd>(samples: &[T]) -> T {
    percentile(samples, 50)
}

/// Formats a count below one million with a thousands separator, such as `10,000`.
pub(crate) fn format_count(count: usize) -> String {
    if count < 1000 {
        return count.to_string();
    }
    format!("{},{:03}", count / 1000, count % 1000)
}
