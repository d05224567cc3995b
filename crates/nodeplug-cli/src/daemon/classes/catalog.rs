//! Reads the files of `run --classes`, and looks up the objects in them.
#![expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]

use std::fs;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{anyhow, bail};
use nodeplug::csi::Secrets;
use nodeplug::volume::{SecretRef, parse_secrets};
use nodeplug_util::disk::StateFile;
use nodeplug_util::spelling::{closest_match, suggest};
use serde_json::Value;

use super::class::{Class, Kind};
use crate::input::{self, manifests};

const MAX_FILE_BYTES: u64 = 2 << 20;
const MAX_FILES: usize = 1000;
const KINDS: [&str; 3] = ["StorageClass", "VolumeSnapshotClass", "Secret"];

/// The content of the files at one moment.
#[derive(Default)]
pub(super) struct Catalog {
    /// `None` if the host has no `--classes`.
    path: Option<PathBuf>,
    classes: Vec<ClassEntry>,
    secrets: Vec<SecretEntry>,
    /// The mistakes that may hide any object, such as syntax errors. Each names its file.
    file_errors: Vec<String>,
    /// The names of the files that were skipped because of their extension.
    skipped_files: Vec<String>,
}

struct ClassEntry {
    kind: Kind,
    name: String,
    file: PathBuf,
    is_default: bool,
    class: Result<Class, String>,
}

struct SecretEntry {
    /// `None` matches any namespace, since `kubectl apply -n` would choose one.
    namespace: Option<String>,
    name: String,
    file: PathBuf,
    values: Result<Secrets, String>,
}

impl Catalog {
    /// Returns an error only if `path` itself is unusable.
    pub(super) fn read(path: PathBuf) -> io::Result<Self> {
        let mut catalog = Self::default();
        for file in catalog.list_files(&path)? {
            if let Err(error) = catalog.add_file(&file) {
                catalog
                    .file_errors
                    .push(format!("cannot read {}: {error:#}", file.display()));
            }
        }
        catalog.path = Some(path);
        Ok(catalog)
    }

    fn list_files(&mut self, path: &Path) -> io::Result<Vec<PathBuf>> {
        if !check_not_world_writable(path)?.is_dir() {
            return Ok(vec![path.to_owned()]);
        }
        let mut files = Vec::new();
        for (index, entry) in fs::read_dir(path)?.enumerate() {
            if index == MAX_FILES {
                return Err(io::Error::other(format!(
                    "it has over {MAX_FILES} files; check the path"
                )));
            }
            let entry = entry?;
            let name = entry.file_name().to_string_lossy().into_owned();
            // Editors keep their lock files and swap files under such names.
            if name.starts_with('.') {
                continue;
            } else if input::has_manifest_extension(&entry.path()) {
                files.push(entry.path());
            } else {
                self.skipped_files.push(name);
            }
        }
        files.sort();
        self.skipped_files.sort();
        Ok(files)
    }

    fn add_file(&mut self, file: &Path) -> anyhow::Result<()> {
        check_not_world_writable(file)?;
        let text = input::into_text(StateFile::new(file.to_owned()).read(MAX_FILE_BYTES)?)?;
        // A full disk or a crash may have truncated the file of the default class.
        let is_blank = |line: &str| line.is_empty() || line == "---" || line.starts_with('#');
        if text.lines().map(str::trim).all(is_blank) {
            bail!("it is empty, or has only comments; restore it, or delete it");
        }
        for (first_line, document) in manifests::documents(&text) {
            if let Err(error) = self.add_document(file, document) {
                let error = format!(
                    "{}, in the document at line {first_line}: {error}",
                    file.display()
                );
                // After a stray `---`, this document has the last settings of the class before it.
                if let Some(previous) = self.classes.last_mut().filter(|it| it.file == file)
                    && error.contains("it has no kind")
                {
                    previous.class = Err(error.clone());
                }
                self.file_errors.push(error);
            }
        }
        Ok(())
    }

    fn add_document(&mut self, file: &Path, document: &str) -> anyhow::Result<()> {
        manifests::for_each_object(document, &mut |object| match object {
            Ok(object) => self.add_object(file, document, &object),
            Err(error) if format!("{error:#}").contains("has no kind") => {
                bail!("it has no kind, such as StorageClass")
            }
            // The parser's message may quote the document.
            Err(_) if document.contains("Secret") => bail!(
                "it is not valid YAML; check its indentation, and put quotes around a value that \
                 starts with a symbol"
            ),
            Err(error) => bail!(
                "it is not valid YAML: {} of the document",
                explain_syntax_error(&error)
            ),
        })
    }

    fn add_object(&mut self, file: &Path, document: &str, object: &Value) -> anyhow::Result<()> {
        let kind = object["kind"].as_str().unwrap_or_default();
        if !KINDS.contains(&kind) {
            // A driver's examples have other objects too, which only a cluster needs.
            return match closest_match(kind, KINDS) {
                Some(closest) => bail!("unknown kind {kind:?}; did you mean {closest}?"),
                None => Ok(()),
            };
        }
        let metadata = &object["metadata"];
        let name = metadata["name"]
            .as_str()
            .ok_or_else(|| anyhow!("its {kind} has no metadata.name"))?;
        let subject = format!("the {kind} {name} in {}", file.display());
        let (name, file) = (name.to_owned(), file.to_owned());

        if kind == "Secret" {
            // Parse the Secret's own text, which keeps a password such as 0123 as it is written.
            // The items of a list have no text of their own.
            let is_in_list = document.lines().any(|line| line.starts_with("items:"))
                || document.contains("\"items\"");
            let text = if is_in_list {
                &object.to_string()
            } else {
                document
            };
            self.secrets.push(SecretEntry {
                namespace: metadata["namespace"].as_str().map(String::from),
                name,
                file,
                values: parse_secrets(text.as_bytes())
                    .map_err(|reason| format!("{subject} {reason}")),
            });
            return Ok(());
        }
        let kind = if kind == "StorageClass" {
            Kind::Storage
        } else {
            Kind::Snapshot
        };
        let class =
            check_policy_is_not_repeated(document).and_then(|()| Class::parse(kind, &name, object));
        self.classes.push(ClassEntry {
            kind,
            name,
            file,
            is_default: kind.is_marked_as_default(object),
            class: class.map_err(|error| format!("{subject} is not valid: {error:#}")),
        });
        Ok(())
    }

    pub(super) fn all_errors(&self) -> Vec<String> {
        let mut errors = self.file_errors.clone();
        let classes = self
            .classes
            .iter()
            .map(|entry| self.class(entry.kind, &entry.name));
        errors.extend(classes.filter_map(|class| Some(class.err()?.to_string())));
        errors.extend(
            self.secrets
                .iter()
                .filter_map(|entry| entry.values.clone().err()),
        );
        errors.sort();
        errors.dedup();
        errors
    }

    /// Returns false only if the class is certainly not in the files.
    pub(super) fn may_have(&self, kind: Kind, name: &str) -> bool {
        !self.file_errors.is_empty() || self.entries(kind).any(|entry| entry.name == name)
    }

    fn entries(&self, kind: Kind) -> impl Iterator<Item = &ClassEntry> {
        self.classes.iter().filter(move |entry| entry.kind == kind)
    }

    pub(super) fn class(&self, kind: Kind, name: &str) -> anyhow::Result<&Class> {
        match Vec::from_iter(self.entries(kind).filter(|entry| entry.name == name))[..] {
            [entry] => entry.class.as_ref().map_err(|error| anyhow!("{error}")),
            [] => {
                let names = Vec::from_iter(self.entries(kind).map(|entry| entry.name.as_str()));
                Err(self.missing_error(&format!("{kind} {name}"), suggest(name, "classes", &names)))
            }
            [first, second, ..] => Err(duplicate_error(
                &format!("{kind} {name}"),
                &first.file,
                &second.file,
            )),
        }
    }

    pub(super) fn default_storage_class(&self) -> anyhow::Result<Option<&Class>> {
        self.select_default(
            Kind::Storage,
            self.entries(Kind::Storage)
                .filter(|entry| entry.is_default)
                .collect(),
        )
    }

    /// Returns the class that is marked as the driver's default, or else its only class.
    pub(super) fn default_snapshot_class(&self, driver: &str) -> anyhow::Result<Option<&Class>> {
        let may_be_for_driver =
            |entry: &&ClassEntry| entry.class.as_ref().map_or(true, |it| it.driver == driver);
        let mut candidates = Vec::from_iter(self.entries(Kind::Snapshot).filter(may_be_for_driver));
        if candidates.iter().any(|entry| entry.is_default) {
            candidates.retain(|entry| entry.is_default);
        }
        self.select_default(Kind::Snapshot, candidates)
    }

    fn select_default(
        &self,
        kind: Kind,
        candidates: Vec<&ClassEntry>,
    ) -> anyhow::Result<Option<&Class>> {
        if let [first, second, ..] = candidates[..] {
            bail!(
                "both {} in {} and {} in {} could be the default {kind}; mark only one, or name a class",
                first.name,
                first.file.display(),
                second.name,
                second.file.display()
            );
        }
        // Without its class, a volume could end up on other storage, or be deleted instead of
        // retained.
        let invalid_classes = self
            .entries(kind)
            .filter_map(|entry| entry.class.as_ref().err());
        if candidates.is_empty()
            && let Some(error) = self.file_errors.iter().chain(invalid_classes).next()
        {
            bail!("the default {kind} may be in a file that has a mistake: {error}");
        }
        candidates
            .first()
            .map(|entry| self.class(kind, &entry.name))
            .transpose()
    }

    pub(super) fn secret(&self, secret: &SecretRef) -> anyhow::Result<Secrets> {
        let in_namespace = |namespace: Option<&str>| {
            let matches = |entry: &&SecretEntry| {
                entry.name == secret.name() && entry.namespace.as_deref() == namespace
            };
            Vec::from_iter(self.secrets.iter().filter(matches))
        };
        let mut found = in_namespace(Some(secret.namespace()));
        if found.is_empty() {
            found = in_namespace(None);
        }
        let what = format!("Secret {secret}");
        match found[..] {
            [entry] => entry.values.clone().map_err(|error| anyhow!(error)),
            [] => {
                let full_name = |it: &SecretEntry| {
                    format!(
                        "{}/{}",
                        it.namespace.as_deref().unwrap_or(secret.namespace()),
                        it.name
                    )
                };
                let names = Vec::from_iter(self.secrets.iter().map(full_name));
                let names = Vec::from_iter(names.iter().map(String::as_str));
                Err(self.missing_error(&what, suggest(&secret.to_string(), "Secrets", &names)))
            }
            [first, second, ..] => Err(duplicate_error(&what, &first.file, &second.file)),
        }
    }

    fn missing_error(&self, what: &str, advice: String) -> anyhow::Error {
        let Some(path) = &self.path else {
            return anyhow!("there is no {what}, because the host was started without --classes");
        };
        if let Some(error) = self.file_errors.first() {
            return anyhow!("the {what} may be in a file that has a mistake: {error}");
        }
        let mut message = format!("there is no {what} in {}", path.display());
        if !self.skipped_files.is_empty() {
            let skipped = self.skipped_files.join(", ");
            message += &format!(" (only .yaml, .yml and .json files are read, and not {skipped})");
        }
        anyhow!("{message}; {advice}")
    }
}

fn explain_syntax_error(error: &anyhow::Error) -> String {
    let cause = error.root_cause().to_string();
    match cause.split_once(": ") {
        Some((line, reason)) if line.starts_with("line ") => format!("{reason}, at {line}"),
        _ => format!("{cause}, in the text"),
    }
}

fn duplicate_error(what: &str, first: &Path, second: &Path) -> anyhow::Error {
    anyhow!(
        "the {what} is defined twice, in {} and in {}; remove one",
        first.display(),
        second.display()
    )
}

/// A class decides where data is stored and who receives a Secret, so not every user may write one.
fn check_not_world_writable(path: &Path) -> io::Result<fs::Metadata> {
    let metadata = fs::metadata(path)?;
    if metadata.mode() & 0o002 != 0 {
        return Err(io::Error::other(
            "every user can write to it; run chmod o-w on it",
        ));
    }
    Ok(metadata)
}

/// The parser keeps the last value of a repeated key, which might replace `Retain` with `Delete`.
fn check_policy_is_not_repeated(document: &str) -> anyhow::Result<()> {
    for key in ["reclaimPolicy", "deletionPolicy"] {
        if document
            .lines()
            .filter(|line| line.trim_start_matches(['"', '\'']).starts_with(key))
            .count()
            > 1
        {
            bail!("it has {key} twice; remove one of them");
        }
    }
    Ok(())
}
