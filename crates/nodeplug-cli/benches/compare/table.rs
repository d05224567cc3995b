//! The Markdown table of results. Each row is printed as soon as it is known.

use crate::chart::Comparison;
use crate::figure::Figure;

pub(crate) struct Table {
    /// The times that were measured for both nodeplug and upstream, for the chart.
    times: Vec<Comparison>,
}

impl Table {
    /// Prints the header.
    pub(crate) fn start() -> Self {
        println!("| Measure | Upstream | nodeplug | Ratio |");
        println!("| --- | --- | --- | --- |");
        Self { times: Vec::new() }
    }

    /// Prints a figure that has no counterpart upstream.
    pub(crate) fn add(&self, ours: &Figure) {
        println!("| {} |  | {} |  |", ours.label, format_cell(ours));
    }

    /// Prints a figure's floor (the minimum time that the same work could take), and the ratio of
    /// the figure to that floor.
    pub(crate) fn add_floor(&self, ours: &Figure, floor: &Figure) {
        self.add(floor);
        let ratio = ours.value / floor.value;
        self.add(&Figure::new("Ratio of nodeplug to that floor", ratio, ""));
    }

    /// Prints a figure beside upstream's, with their ratio.
    pub(crate) fn add_comparison(&mut self, upstream: &Figure, ours: &Figure) {
        assert_eq!(upstream.label, ours.label);
        let ratio = if ours.value > 0.0 {
            format_number(upstream.value / ours.value)
        } else {
            String::new()
        };
        println!(
            "| {} | {} | {} | {ratio} |",
            ours.label,
            format_cell(upstream),
            format_cell(ours)
        );

        if ours.is_time() {
            self.times.push(Comparison {
                label: ours.label.clone(),
                upstream_millis: upstream.value,
                our_millis: ours.value,
            });
        }
    }

    pub(crate) fn times(&self) -> &[Comparison] {
        &self.times
    }
}

fn format_cell(figure: &Figure) -> String {
    let text = format!("{} {}", format_number(figure.value), figure.unit);
    text.trim_end().into()
}

/// Formats a whole number without decimals, and any other with about three significant digits.
fn format_number(value: f64) -> String {
    let decimals = if value.fract() == 0.0 || value >= 100.0 {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}
