use std::time::Duration;

pub(crate) struct Table {
    times: Vec<(String, f64, f64)>,
}

pub(crate) fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1e3
}

pub(crate) fn percentile(mut samples: Vec<f64>, percent: usize) -> f64 {
    samples.sort_by(f64::total_cmp);
    samples[(samples.len() - 1) * percent / 100]
}

fn number(value: f64) -> String {
    let decimals = if value.fract() == 0.0 || value >= 100.0 {
        0
    } else if value >= 10.0 {
        1
    } else {
        2
    };
    format!("{value:.decimals$}")
}

impl Table {
    pub(crate) fn new() -> Self {
        println!("| Measure | Upstream | nodeplug | Ratio |\n| --- | --- | --- | --- |");
        Self { times: Vec::new() }
    }

    pub(crate) fn row(&mut self, measure: &str, unit: &str, upstream: Option<f64>, ours: f64) {
        let cell = |value: f64| format!("{} {unit}", number(value)).trim_end().to_owned();
        let ratio = upstream
            .filter(|_| ours > 0.0)
            .map(|upstream| number(upstream / ours))
            .unwrap_or_default();
        println!(
            "| {measure} | {} | {} | {ratio} |",
            upstream.map(cell).unwrap_or_default(),
            cell(ours)
        );
        self.times.extend(
            upstream
                .filter(|_| unit == "ms")
                .map(|upstream| (measure.into(), upstream, ours)),
        );
    }

    /// A dot for each side, on a logarithmic axis from 0.1 ms to 100 s.
    pub(crate) fn chart(&self) -> String {
        let x = |millis: f64| 380.0 + 70.0 * (millis.log10() + 1.0);
        let bottom = 40 + 26 * self.times.len();
        let mut svg = format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="830" height="{}" font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="#fff"/>"##,
            bottom + 26
        );
        svg += r##"<text x="380" y="20" fill="#0a66c2">● nodeplug</text><text x="480" y="20" fill="#666">● upstream</text>"##;
        for (power, label) in
            (-1..).zip(["0.1 ms", "1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s"])
        {
            let x = x(10_f64.powi(power));
            svg += &format!(
                r##"<path d="M{x:.0} 30V{bottom}" stroke="#ddd"/><text x="{x:.0}" y="{}" text-anchor="middle">{label}</text>"##,
                bottom + 16
            );
        }
        for (index, (measure, upstream, ours)) in self.times.iter().enumerate() {
            let (y, theirs, ours) = (48 + 26 * index, x(*upstream), x(*ours));
            svg += &format!(
                r##"<text x="368" y="{}" text-anchor="end">{}</text><path d="M{ours:.0} {y}H{theirs:.0}" stroke="#999"/>"##,
                y + 4,
                measure.replace('`', "")
            );
            svg += &format!(
                r##"<circle cx="{theirs:.0}" cy="{y}" r="5" fill="#666"/><circle cx="{ours:.0}" cy="{y}" r="5" fill="#0a66c2"/>"##
            );
        }
        svg + "</svg>\n"
    }
}
