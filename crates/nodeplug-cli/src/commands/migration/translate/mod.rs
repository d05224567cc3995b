//! `nodeplug migration translate`: translates manifests from files. It needs no cluster.

mod for_apply;
mod printer;
mod source_fields;
mod untranslated;
mod zone_affinity;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{anyhow, ensure};
use clap::ValueEnum;
use nodeplug_kube::migration::{Translated, manifest_to_csi, manifest_to_in_tree};
use nodeplug_util::text::printable;
use serde_json::Value;

use crate::input::{self, manifests};
use crate::terminal::exit::{self, InconclusiveError};
use crate::terminal::output::{self, Output};
use for_apply::ApplyConverter;
use printer::Printer;

const CONVERSION_GUIDE: &str = "\"Converting a volume\" in docs/migration.md";

#[derive(Debug, clap::Args)]
#[command(mut_arg("format", |arg| arg.default_value("yaml")))]
pub(crate) struct Args {
    /// The form to translate to
    #[arg(long)]
    to: Direction,
    /// Print objects that can be created to replace the old ones; see docs/migration.md
    #[arg(long)]
    for_apply: bool,
    #[command(flatten)]
    for_apply_flags: for_apply::Flags,
    /// YAML or JSON manifests, directories of them, or - for standard input
    #[arg(value_name = "FILE", default_value = "-")]
    files: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Direction {
    Csi,
    InTree,
}

pub(crate) fn run(args: &Args) -> anyhow::Result<ExitCode> {
    ensure!(
        !args.for_apply || args.to == Direction::Csi,
        InconclusiveError("--for-apply requires --to csi".into())
    );
    let mut translator = Translator {
        direction: args.to,
        for_apply: args
            .for_apply
            .then(|| ApplyConverter::new(&args.for_apply_flags)),
        printer: Printer::new(args.output.format),
        skipped_count: 0,
        exit_status: 0,
    };
    for argument in &args.files {
        for entry in input::manifest_files(argument) {
            match entry {
                Ok(file) => translator.translate_file(&file)?,
                Err(error) => translator.report_error(error, &input::display_name(argument)),
            }
        }
    }
    translator.finish()
}

/// The state of one run. Objects, warnings and errors are printed as they occur, so the methods
/// return an error only if printing fails.
struct Translator {
    direction: Direction,
    for_apply: Option<ApplyConverter>,
    printer: Printer,
    /// How many objects had no in-tree volume.
    skipped_count: usize,
    /// The highest exit status of any error so far.
    exit_status: u8,
}

impl Translator {
    fn translate_file(&mut self, path: &Path) -> anyhow::Result<()> {
        let file = input::display_name(path);
        let text = match input::read_text(path) {
            Ok(text) => text,
            Err(error) => {
                self.report_error(error, &file);
                return Ok(());
            }
        };
        manifests::for_each_object(&text, &mut |object| match object {
            Ok(object) => self.translate_object(&object, &file),
            Err(error) => {
                self.report_error(error, &file);
                Ok(())
            }
        })
    }

    fn translate_object(&mut self, object: &Value, file: &str) -> anyhow::Result<()> {
        let (translations, untranslated) = match self.direction {
            Direction::Csi if self.for_apply.is_some() => {
                let object = for_apply::with_trimmed_zones(object);
                (manifest_to_csi(&object), untranslated::find(&object))
            }
            Direction::Csi => (manifest_to_csi(object), untranslated::find(object)),
            Direction::InTree => (Vec::from_iter(manifest_to_in_tree(object)), Vec::new()),
        };
        if translations.is_empty() && untranslated.is_empty() {
            self.skipped_count += 1;
            return Ok(());
        }

        let subject = format!("{file}: {}", kind_and_name(object));
        if self.for_apply.is_some() {
            // After `--for-apply`, the user deletes the original object (see `CONVERSION_GUIDE`).
            // So an untranslated volume is an error here, and not only a warning.
            for reason in untranslated {
                self.report_error(anyhow!(reason), &subject);
            }
        } else {
            print_warnings(&subject, untranslated);
        }
        for translation in translations {
            let result = translation.map_err(anyhow::Error::from);
            match result.and_then(|translated| self.prepare_output(translated, object, &subject)) {
                Ok(objects) => objects
                    .into_iter()
                    .try_for_each(|object| self.printer.add(object))?,
                Err(error) => self.report_error(error, &subject),
            }
        }
        Ok(())
    }

    /// Returns the objects to print for one translation of `original`.
    fn prepare_output(
        &mut self,
        translated: Translated,
        original: &Value,
        subject: &str,
    ) -> anyhow::Result<Vec<Value>> {
        if let Some(for_apply) = &mut self.for_apply {
            return for_apply.convert(translated, original);
        }
        print_warnings(subject, translated.warnings());
        Ok(vec![translated.into_object()])
    }

    fn report_error(&mut self, error: anyhow::Error, subject: &str) {
        let status = exit::report_error(&error.context(subject.to_owned()));
        self.exit_status = self.exit_status.max(status);
    }

    fn finish(mut self) -> anyhow::Result<ExitCode> {
        let for_apply = self.for_apply.take();
        for volume in for_apply
            .iter()
            .flat_map(ApplyConverter::unmatched_volume_names)
        {
            let error = anyhow!("no inline volume of an in-tree plugin is named {volume}");
            self.report_error(error, "--claim");
        }
        if for_apply.is_some() && self.printer.is_empty() && self.exit_status == 0 {
            let error = anyhow!(
                "the input has nothing to convert, so do not delete anything; it may already be \
                 converted"
            );
            self.report_error(error, "--for-apply");
        }
        // If there were only errors, do not print an empty list, which would look like a valid
        // result.
        if !self.printer.is_empty() || self.exit_status == 0 {
            self.printer.finish()?;
        }

        if self.skipped_count > 0 {
            let objects = output::format_count(self.skipped_count, "object");
            output::print_to_stderr(&format!("skipped {objects} with nothing to translate"));
        }
        if for_apply.is_none() && !self.printer.is_empty() {
            output::print_to_stderr(&format!(
                "this output shows how Kubernetes sees the volumes, and cannot be applied over the \
                 existing objects. Do not force it: `kubectl replace --force` can delete a disk. \
                 Follow {CONVERSION_GUIDE}"
            ));
        }
        Ok(self.exit_status.into())
    }
}

/// Returns an object's kind and name for messages, such as `PersistentVolume disk`.
fn kind_and_name(object: &Value) -> String {
    let kind = object["kind"].as_str().unwrap_or_default();
    let name = object["metadata"]["name"]
        .as_str()
        .unwrap_or("with no name");
    // Truncate both, since they are repeated in each message. No real kind or name is longer.
    format!("{kind:.63} {name:.253}")
}

fn print_warnings(subject: &str, warnings: impl IntoIterator<Item = impl std::fmt::Display>) {
    for warning in warnings {
        output::warn(&printable(&format!("{subject}: {warning}")));
    }
}
