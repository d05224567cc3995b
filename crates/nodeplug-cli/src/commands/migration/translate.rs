//! `nodeplug migration translate`: translates the manifests in files, with no cluster.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::ValueEnum;
use nodeplug_kube::migration::{manifest_to_csi, manifest_to_in_tree};
use nodeplug_wire::text::printable;
use serde_json::{Value, json};

use crate::input::{self, manifests};
use crate::terminal::exit;
use crate::terminal::output::{self, Format, Output, print_data};

#[derive(Debug, clap::Args)]
#[command(mut_arg("format", |arg| arg.default_value("yaml")))]
pub(crate) struct Args {
    /// What to translate to
    #[arg(long)]
    to: Direction,
    /// YAML or JSON manifests, or - for standard input
    #[arg(value_name = "FILE", default_value = "-")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Direction {
    Csi,
    InTree,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut results = Results::default();
    for file in &args.files {
        results.add_file(file, args.to);
    }

    if results.left_out > 0 {
        let count = results.left_out;
        let plural = if count == 1 { "" } else { "s" };
        output::note(&format!(
            "left out {count} object{plural} with nothing to translate"
        ));
    }
    // After nothing but errors, an empty list would pass for an answer.
    if !results.objects.is_empty() || results.exit_status == 0 {
        match args.output.format {
            Format::Json => print_json(&results.objects)?,
            // A manifest has no form as a table.
            Format::Yaml | Format::Table => print_yaml(&results.objects)?,
        }
    }
    Ok(results.exit_status.into())
}

/// What has been translated so far. Warnings and errors are printed as they come.
#[derive(Default)]
struct Results {
    /// As JSON text, which takes a twentieth of the memory of a parsed object.
    objects: Vec<String>,
    /// How many objects had nothing to translate.
    left_out: usize,
    /// The highest of any error so far.
    exit_status: u8,
}

impl Results {
    fn add_file(&mut self, path: &Path, direction: Direction) {
        let file = input::name_of(path);
        let text = match input::read_text(path) {
            Ok(text) => text,
            Err(error) => {
                self.report(error, &file);
                return;
            }
        };
        for object in manifests::objects(&text) {
            match object {
                Ok(object) => self.add_object(&object, direction, &file),
                Err(error) => self.report(error, &file),
            }
        }
    }

    fn add_object(&mut self, object: &Value, direction: Direction, file: &str) {
        let translations = match direction {
            Direction::Csi => manifest_to_csi(object),
            Direction::InTree => Vec::from_iter(manifest_to_in_tree(object)),
        };
        if translations.is_empty() {
            self.left_out += 1;
            return;
        }

        let kind = object["kind"].as_str().unwrap_or_default();
        let name = object["metadata"]["name"]
            .as_str()
            .unwrap_or("with no name");
        let subject = format!("{file}: {kind} {name}");
        for translation in translations {
            match translation {
                Ok(translated) => {
                    for warning in translated.warnings() {
                        output::warn(&printable(&format!("{subject}: {warning}")));
                    }
                    self.objects.push(translated.into_object().to_string());
                }
                Err(error) => self.report(error.into(), &subject),
            }
        }
    }

    fn report(&mut self, error: anyhow::Error, subject: &str) {
        let status = exit::report(&error.context(subject.to_owned()));
        self.exit_status = self.exit_status.max(status);
    }
}

/// Prints one object, or else a `List`. To save memory, only one item is parsed at a time.
fn print_json(objects: &[String]) -> anyhow::Result<()> {
    if let Some(whole) = whole_output(objects)? {
        return print_data(&format!("{whole:#}\n"));
    }

    print_data("{\n  \"apiVersion\": \"v1\",\n  \"kind\": \"List\",\n  \"items\": [")?;
    let mut separator = "\n";
    for object in objects {
        let object: Value = serde_json::from_str(object)?;
        let item = textwrap::indent(&format!("{object:#}"), "    ");
        print_data(&format!("{separator}{item}"))?;
        separator = ",\n";
    }
    print_data("\n  ]\n}\n")
}

/// Prints the same as [`print_json`], as YAML.
fn print_yaml(objects: &[String]) -> anyhow::Result<()> {
    if let Some(whole) = whole_output(objects)? {
        return print_data(&output::yaml(&whole)?);
    }

    print_data("apiVersion: v1\nkind: List\nitems:\n")?;
    for object in objects {
        let object: Value = serde_json::from_str(object)?;
        // Sequences of one item each, joined, are one sequence.
        print_data(&output::yaml(&[object])?)?;
    }
    Ok(())
}

/// What to print, unless it is a list that has items.
fn whole_output(objects: &[String]) -> serde_json::Result<Option<Value>> {
    match objects {
        [] => Ok(Some(
            json!({"apiVersion": "v1", "kind": "List", "items": []}),
        )),
        [object] => Ok(Some(serde_json::from_str(object)?)),
        _ => Ok(None),
    }
}
