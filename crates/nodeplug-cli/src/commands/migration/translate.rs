use std::path::{Path, PathBuf};
use std::process::ExitCode;

use clap::ValueEnum;
use nodeplug_kube::migration::{manifest_to_csi, manifest_to_in_tree};
use nodeplug_wire::text::printable;
use serde_json::{Value, json};

use crate::input::manifests;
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

#[derive(Default)]
struct Results {
    /// As JSON text, which takes a twentieth of the memory of a parsed object.
    objects: Vec<String>,
    left_out: usize,
    exit_status: u8,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    let mut results = Results::default();
    for file in &args.files {
        let name = if file == Path::new("-") {
            "standard input".into()
        } else {
            file.display().to_string()
        };
        match manifests::read_text(file) {
            Ok(text) => {
                manifests::objects(&text).for_each(|object| results.add(object, args.to, &name))
            }
            Err(error) => results.fail(error, &name),
        }
    }
    if results.left_out > 0 {
        let plural = if results.left_out == 1 { "" } else { "s" };
        output::note(&format!(
            "left out {} object{plural} with nothing to translate",
            results.left_out
        ));
    }
    if !results.objects.is_empty() || results.exit_status == 0 {
        print(&results.objects, args.output.format)?;
    }
    Ok(results.exit_status.into())
}

/// One object, or a `List` that is printed an item at a time. A manifest has no form as a table.
fn print(objects: &[String], format: Format) -> anyhow::Result<()> {
    let format = if format == Format::Json {
        Format::Json
    } else {
        Format::Yaml
    };
    let whole = |value: &Value| Output { format }.print(value, |_| String::new());
    match objects {
        [] => return whole(&json!({"apiVersion": "v1", "kind": "List", "items": []})),
        [object] => return whole(&serde_json::from_str(object)?),
        _ if format == Format::Json => {
            print_data("{\n  \"apiVersion\": \"v1\",\n  \"kind\": \"List\",\n  \"items\": [\n")?
        }
        _ => print_data("apiVersion: v1\nkind: List\nitems:\n")?,
    }
    for (index, object) in objects.iter().enumerate() {
        let object: Value = serde_json::from_str(object)?;
        let ending = if index + 1 < objects.len() {
            ",\n"
        } else {
            "\n  ]\n}\n"
        };
        print_data(&match format {
            Format::Json => textwrap::indent(&format!("{object:#}"), "    ") + ending,
            _ => output::yaml(&[object])?,
        })?;
    }
    Ok(())
}

impl Results {
    fn add(&mut self, object: anyhow::Result<Value>, direction: Direction, file: &str) {
        let object = match object {
            Ok(object) => object,
            Err(error) => return self.fail(error, file),
        };
        let translations = match direction {
            Direction::Csi => manifest_to_csi(&object),
            Direction::InTree => Vec::from_iter(manifest_to_in_tree(&object)),
        };
        self.left_out += usize::from(translations.is_empty());
        let [kind, name] = [&object["kind"], &object["metadata"]["name"]]
            .map(|text| text.as_str().unwrap_or("with no name"));
        let subject = format!("{file}: {kind} {name}");
        for translation in translations {
            match translation {
                Ok(translated) => {
                    translated.warnings().iter().for_each(|warning| {
                        output::warn(&printable(&format!("{subject}: {warning}")))
                    });
                    self.objects.push(translated.into_object().to_string());
                }
                Err(error) => self.fail(error.into(), &subject),
            }
        }
    }

    fn fail(&mut self, error: anyhow::Error, subject: &str) {
        self.exit_status = self
            .exit_status
            .max(exit::report(&error.context(subject.to_owned())));
    }
}
