//! Prints objects as they are produced. A single object is printed on its own, and several are
//! printed as a `List`.

use serde_json::{Value, json};

use crate::terminal::output::{self, Format, print_data};

pub(super) struct Printer {
    is_json: bool,
    state: State,
}

enum State {
    Empty,
    /// The first object is buffered until it is known whether more follow.
    First(Value),
    InList,
}

impl Printer {
    pub(super) fn new(format: Format) -> Self {
        Self {
            // A manifest cannot be shown as a table, so the table format prints YAML too.
            is_json: matches!(format, Format::Json),
            state: State::Empty,
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        matches!(self.state, State::Empty)
    }

    pub(super) fn add(&mut self, object: Value) -> anyhow::Result<()> {
        match std::mem::replace(&mut self.state, State::InList) {
            State::Empty => {
                self.state = State::First(object);
                return Ok(());
            }
            State::First(first) => {
                print_data(if self.is_json {
                    "{\n  \"apiVersion\": \"v1\",\n  \"kind\": \"List\",\n  \"items\": ["
                } else {
                    "apiVersion: v1\nkind: List\nitems:\n"
                })?;
                self.print_item(first, "\n")?;
            }
            State::InList => {}
        }
        self.print_item(object, ",\n")
    }

    pub(super) fn finish(&self) -> anyhow::Result<()> {
        match &self.state {
            State::Empty => {
                self.print_document(&json!({"apiVersion": "v1", "kind": "List", "items": []}))
            }
            State::First(object) => self.print_document(object),
            State::InList if self.is_json => print_data("\n  ]\n}\n"),
            State::InList => Ok(()),
        }
    }

    fn print_item(&self, object: Value, json_separator: &str) -> anyhow::Result<()> {
        if self.is_json {
            let item = textwrap::indent(&format!("{object:#}"), "    ");
            return print_data(&format!("{json_separator}{item}"));
        }
        // Concatenated one-item YAML sequences form a single sequence.
        print_data(&output::to_yaml(&[object])?)
    }

    fn print_document(&self, value: &Value) -> anyhow::Result<()> {
        if self.is_json {
            return print_data(&format!("{value:#}\n"));
        }
        print_data(&output::to_yaml(value)?)
    }
}
