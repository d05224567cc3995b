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
use crate::terminal::exit::{self, Inconclusive};
use crate::terminal::output::{self, Output};
use for_apply::ForApply;
use printer::Printer;

const PROCEDURE: &str = "\"Converting a volume\" in docs/migration.md";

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
        Inconclusive("--for-apply requires --to csi".into())
    );
    let mut job = Job {
        direction: args.to,
        for_apply: args.for_apply.then(|| ForApply::new(&args.for_apply_flags)),
        printer: Printer::new(args.output.format),
        skipped: 0,
        exit_status: 0,
    };
    for argument in &args.files {
        for entry in input::manifest_files(argument) {
            match entry {
                Ok(file) => job.add_file(&file)?,
                Err(error) => job.report(error, &input::name_of(argument)),
            }
        }
    }
    job.finish()
}

/// The state of one run. Objects, warnings and errors are printed as they occur, so the methods
/// return an error only if printing fails.
struct Job {
    direction: Direction,
    for_apply: Option<ForApply>,
    printer: Printer,
    /// How many objects had no in-tree volume.
    skipped: usize,
    /// The highest exit status of any error so far.
    exit_status: u8,
}

impl Job {
    fn add_file(&mut self, path: &Path) -> anyhow::Result<()> {
        let file = input::name_of(path);
        let text = match input::read_text(path) {
            Ok(text) => text,
            Err(error) => {
                self.report(error, &file);
                return Ok(());
            }
        };
        manifests::for_each(&text, &mut |object| match object {
            Ok(object) => self.add_object(&object, &file),
            Err(error) => {
                self.report(error, &file);
                Ok(())
            }
        })
    }

    fn add_object(&mut self, object: &Value, file: &str) -> anyhow::Result<()> {
        let (translations, untranslated) = match self.direction {
            Direction::Csi if self.for_apply.is_some() => {
                let object = for_apply::with_trimmed_zones(object);
                (manifest_to_csi(&object), untranslated::find(&object))
            }
            Direction::Csi => (manifest_to_csi(object), untranslated::find(object)),
            Direction::InTree => (Vec::from_iter(manifest_to_in_tree(object)), Vec::new()),
        };
        if translations.is_empty() && untranslated.is_empty() {
            self.skipped += 1;
            return Ok(());
        }

        let subject = format!("{file}: {}", name_of(object));
        if self.for_apply.is_some() {
            // After `--for-apply`, the user deletes the original object (see `PROCEDURE`). So an
            // untranslated volume is an error here, and not only a warning.
            for reason in untranslated {
                self.report(anyhow!(reason), &subject);
            }
        } else {
            warn(&subject, untranslated);
        }
        for translation in translations {
            let result = translation.map_err(anyhow::Error::from);
            match result.and_then(|translated| self.objects_for(translated, object, &subject)) {
                Ok(objects) => objects
                    .into_iter()
                    .try_for_each(|object| self.printer.add(object))?,
                Err(error) => self.report(error, &subject),
            }
        }
        Ok(())
    }

    /// Returns the objects to print for one translation of `original`.
    fn objects_for(
        &mut self,
        translated: Translated,
        original: &Value,
        subject: &str,
    ) -> anyhow::Result<Vec<Value>> {
        if let Some(for_apply) = &mut self.for_apply {
            return for_apply.objects_for(translated, original);
        }
        warn(subject, translated.warnings());
        Ok(vec![translated.into_object()])
    }

    fn report(&mut self, error: anyhow::Error, subject: &str) {
        let status = exit::report(&error.context(subject.to_owned()));
        self.exit_status = self.exit_status.max(status);
    }

    fn finish(mut self) -> anyhow::Result<ExitCode> {
        let for_apply = self.for_apply.take();
        for volume in for_apply.iter().flat_map(ForApply::unused_claims) {
            let error = anyhow!("no inline volume of an in-tree plugin is named {volume}");
            self.report(error, "--claim");
        }
        if for_apply.is_some() && self.printer.is_empty() && self.exit_status == 0 {
            let error = anyhow!(
                "the input has nothing to convert, so do not delete anything; it may already be \
                 converted"
            );
            self.report(error, "--for-apply");
        }
        // If there were only errors, do not print an empty list, which would look like a valid
        // result.
        if !self.printer.is_empty() || self.exit_status == 0 {
            self.printer.finish()?;
        }

        if self.skipped > 0 {
            let objects = output::counted(self.skipped, "object");
            output::note(&format!("skipped {objects} with nothing to translate"));
        }
        if for_apply.is_none() && !self.printer.is_empty() {
            output::note(&format!(
                "this output shows how Kubernetes sees the volumes, and cannot be applied over the \
                 existing objects. Do not force it: `kubectl replace --force` can delete a disk. \
                 Follow {PROCEDURE}"
            ));
        }
        Ok(self.exit_status.into())
    }
}

/// Returns an object's kind and name for messages, such as `PersistentVolume disk`.
fn name_of(object: &Value) -> String {
    let kind = object["kind"].as_str().unwrap_or_default();
    let name = object["metadata"]["name"]
        .as_str()
        .unwrap_or("with no name");
    // Truncate both, since they are repeated in each message. No real kind or name is longer.
    format!("{kind:.63} {name:.253}")
}

fn warn(subject: &str, warnings: impl IntoIterator<Item = impl std::fmt::Display>) {
    for warning in warnings {
        output::warn(&printable(&format!("{subject}: {warning}")));
    }
}
