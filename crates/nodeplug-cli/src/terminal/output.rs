//! Prints results on standard output, as text, JSON or YAML, and warnings on standard error.

use std::io::{self, Write};

use anstyle::{AnsiColor, Style};
use anyhow::Context;
use clap::ValueEnum;
use comfy_table::{ContentArrangement, Table, presets};
use serde::Serialize;

use super::logging;

pub(crate) const SUCCESS: Style = AnsiColor::Green.on_default();
pub(crate) const WARN: Style = AnsiColor::Yellow.on_default();
pub(crate) const ERROR: Style = AnsiColor::Red.on_default();
pub(crate) const DIMMED: Style = Style::new().dimmed();

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Format {
    Table,
    Json,
    Yaml,
}

#[derive(Debug, Clone, Copy, clap::Args)]
pub(crate) struct Output {
    /// The output format
    #[arg(short = 'o', long = "output", global = true, default_value = "table")]
    pub(crate) format: Format,
}

impl Output {
    /// Prints `value` as JSON or YAML, or else as the text that `render` returns.
    ///
    /// A closed standard output is not an error here, so the command still exits with the status of
    /// its result.
    pub(crate) fn print<T: Serialize>(
        self,
        value: &T,
        render: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        let printed = match self.format {
            Format::Table => print(&render(value)),
            Format::Json => print_data(&(serde_json::to_string_pretty(value)? + "\n")),
            Format::Yaml => print_data(&to_yaml(value)?),
        };
        match printed {
            Err(error) if error.is::<StdoutClosedError>() => Ok(()),
            printed => printed,
        }
    }
}

/// Standard output was closed, for example by `head`. This does not count as a failure.
#[derive(Debug, thiserror::Error)]
#[error("standard output is closed")]
pub(crate) struct StdoutClosedError;

/// Prints human-readable text. Colours are stripped unless the output is a terminal.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    write(anstream::stdout().lock(), text)
}

/// Prints machine-readable text, with every byte unchanged.
pub(crate) fn print_data(text: &str) -> anyhow::Result<()> {
    write(io::stdout().lock(), text)
}

pub(crate) fn to_yaml(value: &impl Serialize) -> anyhow::Result<String> {
    // kubectl cannot parse some block scalars, such as one that starts with a tab.
    let options = serde_saphyr::ser_options! { prefer_block_scalars: false };
    Ok(serde_saphyr::to_string_with_options(value, options)?)
}

fn write(mut stdout: impl Write, text: &str) -> anyhow::Result<()> {
    let written = stdout.write_all(text.as_bytes());
    match written.and_then(|()| stdout.flush()) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Err(StdoutClosedError.into()),
        Err(error) => Err(error).context("cannot write the result"),
    }
}

pub(crate) fn paint(style: Style, text: &str) -> String {
    format!("{style}{text}{style:#}")
}

/// Formats a number with its noun: "1 error", "2 errors".
pub(crate) fn format_count(number: usize, noun: &str) -> String {
    match number {
        1 => format!("1 {noun}"),
        _ => format!("{number} {noun}s"),
    }
}

/// Formats a table in the style of kubectl, wrapped to fit the terminal.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    table_with_width(terminal_width().unwrap_or(usize::MAX), header, rows)
}

/// Like [`table`], but wrapped to `width`.
pub(crate) fn table_with_width<const N: usize>(
    width: usize,
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_width(u16::try_from(width).unwrap_or(u16::MAX))
        .set_content_arrangement(ContentArrangement::Dynamic);
    table.set_header(header).add_rows(rows);
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt() + "\n"
}

/// Wraps text to the terminal's width, with `label` before the first line and a matching indent
/// before the others.
pub(crate) fn paragraph(label: &str, text: &str) -> String {
    paragraph_with_width(terminal_width().unwrap_or(usize::MAX), label, text)
}

/// Returns the terminal's width, or `None` if the output is not a terminal.
pub(crate) fn terminal_width() -> Option<usize> {
    Table::new().width().map(usize::from)
}

/// Like [`paragraph`], but wrapped to `width`.
pub(crate) fn paragraph_with_width(width: usize, label: &str, text: &str) -> String {
    let indent = " ".repeat(textwrap::core::display_width(label));
    let options = textwrap::Options::new(width)
        .initial_indent(label)
        .subsequent_indent(&indent)
        // Paths and commands stay whole, so that they can be copied.
        .break_words(false)
        .word_separator(textwrap::WordSeparator::AsciiSpace)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(text, options) + "\n"
}

/// Formats the host's warnings for printing below a table, each after a blank line.
pub(crate) fn warning_paragraphs(warnings: &[String]) -> String {
    let mut text = String::new();
    for warning in warnings {
        text += "\n";
        text += &paragraph(&paint(WARN, "warning: "), warning);
    }
    text
}

/// Prints a warning on standard error, so that it does not mix with the result.
pub(crate) fn warn(text: &str) {
    print_to_stderr(&format!("{} {text}", paint(WARN, "warning:")));
}

/// Prints a line on standard error.
pub(crate) fn print_to_stderr(text: &str) {
    if let Some(queue) = logging::queue() {
        queue.push(format!("{}\n", anstream::adapter::strip_str(text)).as_bytes());
        return;
    }
    // If standard error is closed, there is nowhere to report the failure.
    let _ = writeln!(anstream::stderr(), "{text}");
}
