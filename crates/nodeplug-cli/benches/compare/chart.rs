//! Draws an SVG chart of times on a logarithmic axis. Each measurement is a row, with one dot for
//! nodeplug and one for upstream.

/// The tick labels of the axis. Each is ten times the previous one.
const TICKS: [&str; 7] = ["0.1 ms", "1 ms", "10 ms", "100 ms", "1 s", "10 s", "100 s"];
const FIRST_TICK_MILLIS: f64 = 0.1;

// Lengths are in pixels. The labels are to the left of the axis.
const WIDTH: usize = 830;
const AXIS_LEFT: f64 = 380.0;
const TICK_SPACING: f64 = 70.0;
const LEGEND_HEIGHT: usize = 40;
const ROW_HEIGHT: usize = 26;

const OUR_COLOUR: &str = "#0a66c2";
const UPSTREAM_COLOUR: &str = "#666";

/// A time that was measured for both nodeplug and upstream.
pub(crate) struct Comparison {
    pub(crate) label: String,
    pub(crate) upstream_millis: f64,
    pub(crate) our_millis: f64,
}

pub(crate) fn draw(rows: &[Comparison]) -> String {
    let bottom = LEGEND_HEIGHT + ROW_HEIGHT * rows.len();
    let height = bottom + ROW_HEIGHT;

    let mut svg = format!(r#"<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" "#);
    svg += &format!(r#"height="{height}" font-family="sans-serif" font-size="13">"#);
    svg += r##"<rect width="100%" height="100%" fill="#fff"/>"##;
    svg += &legend_entry(AXIS_LEFT, OUR_COLOUR, "nodeplug");
    svg += &legend_entry(AXIS_LEFT + 100.0, UPSTREAM_COLOUR, "upstream");
    for (index, label) in TICKS.iter().enumerate() {
        svg += &tick(AXIS_LEFT + TICK_SPACING * index as f64, bottom, label);
    }
    for (index, comparison) in rows.iter().enumerate() {
        svg += &row(LEGEND_HEIGHT + 8 + ROW_HEIGHT * index, comparison);
    }
    svg + "</svg>\n"
}

fn legend_entry(x: f64, colour: &str, name: &str) -> String {
    format!(r#"<text x="{x}" y="20" fill="{colour}">● {name}</text>"#)
}

/// Draws a vertical line through all rows, with its label below them.
fn tick(x: f64, bottom: usize, label: &str) -> String {
    let line = format!(r##"<path d="M{x:.0} 30V{bottom}" stroke="#ddd"/>"##);
    line + &text(x, bottom + 16, "middle", label)
}

fn row(y: usize, comparison: &Comparison) -> String {
    let ours = millis_to_x(comparison.our_millis);
    let upstream = millis_to_x(comparison.upstream_millis);

    // Labels are written in Markdown, so remove their backticks.
    let label = comparison.label.replace('`', "");
    let mut svg = text(AXIS_LEFT - 12.0, y + 4, "end", &label);
    svg += &format!(r##"<path d="M{ours:.0} {y}H{upstream:.0}" stroke="#999"/>"##);
    svg += &dot(upstream, y, UPSTREAM_COLOUR);
    svg += &dot(ours, y, OUR_COLOUR);
    svg
}

fn millis_to_x(millis: f64) -> f64 {
    AXIS_LEFT + TICK_SPACING * (millis / FIRST_TICK_MILLIS).log10()
}

fn text(x: f64, y: usize, anchor: &str, text: &str) -> String {
    format!(r#"<text x="{x:.0}" y="{y}" text-anchor="{anchor}">{text}</text>"#)
}

fn dot(x: f64, y: usize, colour: &str) -> String {
    format!(r#"<circle cx="{x:.0}" cy="{y}" r="5" fill="{colour}"/>"#)
}
