//! Tests of the store, with a small format of their own.

use std::error::Error;
use std::fs;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tempfile::TempDir;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::*;
use crate::disk::Revision;

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Note {
    version: u64,
    name: String,
    text: String,
}

struct NoteFormat;

impl Format for NoteFormat {
    type Record = Note;

    const SUBJECT: &'static str = "note";
    const FILE_KIND: FileKind = FileKind {
        max_bytes: 100,
        removal_condition: "it has been read",
        effect_while_unusable: "the note is ignored",
    };

    fn is_valid_name(name: &str) -> bool {
        !name.starts_with('.')
    }

    fn name(note: &Note) -> &str {
        &note.name
    }

    fn parse(&self, bytes: &[u8]) -> Result<Note, Box<dyn Error>> {
        Ok(from_json(bytes, 2)?)
    }

    fn to_json(&self, note: &Note) -> serde_json::Result<Vec<u8>> {
        to_json(note)
    }

    fn is_obsolete(note: &Note) -> bool {
        note.text.is_empty()
    }
}

fn note(text: &str) -> Note {
    Note {
        version: 2,
        name: "a".into(),
        text: text.into(),
    }
}

fn open(dir: &TempDir) -> RecordStore<NoteFormat> {
    RecordStore::open(dir.path().to_owned(), NoteFormat)
}

fn load_all(store: &RecordStore<NoteFormat>) -> Vec<Note> {
    let mut notes = Vec::new();
    store.load_all(|note, _| {
        notes.push(note);
        Ok(())
    });
    notes
}

fn read_all_files(dir: &TempDir) -> Vec<String> {
    let files = fs::read_dir(dir).unwrap();
    let read = files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap());
    read.collect()
}

#[tokio::test]
async fn a_saved_record_is_loaded_after_a_restart() {
    let dir = TempDir::new().unwrap();

    open(&dir).save(note("x"), Revision::Missing).await.unwrap();

    assert_eq!(load_all(&open(&dir)), [note("x")]);
}

#[tokio::test]
async fn saving_an_obsolete_record_deletes_its_file() {
    let dir = TempDir::new().unwrap();
    let store = open(&dir);
    let revision = store.save(note("x"), Revision::Missing).await.unwrap();

    store.save(note(""), revision).await.unwrap();

    assert_eq!(read_all_files(&dir), [""; 0]);
}

#[tokio::test]
async fn a_file_from_another_program_is_neither_overwritten_nor_deleted() {
    for text in ["y", ""] {
        let dir = TempDir::new().unwrap();
        let store = open(&dir);
        let revision = store.save(note("x"), Revision::Missing).await.unwrap();
        fs::write(dir.path().join("a.json"), "backup").unwrap();
        assert!(!store.is_unchanged("a", revision).await);

        store.save(note(text), revision).await.unwrap();

        assert!(read_all_files(&dir).contains(&"backup".into()));
    }
}

#[test]
fn the_warning_for_an_unusable_file_names_the_file_the_cause_and_the_fix() {
    for (content, cause) in [
        ("{\n secret", "is damaged at line 2, column 2. Restore"),
        (r#"{"version":0}"#, "is damaged: there is no version 0"),
        (r#"{"version":3,"secret":1}"#, "has version 3, but"),
        (r#"{"version":2,"secret":1}"#, "is damaged at line 1"),
        (&" ".repeat(101), "cannot be read (it is larger than 100"),
        (
            r#"{"version":1,"name":"b","text":"x"}"#,
            "is the record of another note",
        ),
    ] {
        let dir = TempDir::new().unwrap();
        fs::write(dir.path().join("a.json"), content).unwrap();
        let store = open(&dir);

        assert_eq!(load_all(&store), []);

        let warning = store.warnings().concat();
        assert!(warning.contains(&format!("a.json {cause}")), "{warning}");
        assert!(warning.contains("move it away once it has"), "{warning}");
        assert!(!warning.contains("secret"), "{warning}");
    }
}

#[tokio::test]
async fn a_rejected_record_is_unusable_until_it_is_adopted() {
    let dir = TempDir::new().unwrap();
    let store = open(&dir);
    store.save(note("x"), Revision::Missing).await.unwrap();

    let rejected = store.load("a", |_, _| Err("it is a twin".into())).await;

    assert_eq!(store.warnings(), [rejected.unwrap_err().0]);
    store.load("a", |_, _| Ok(())).await.unwrap();
    assert_eq!(store.warnings(), [""; 0]);
}

#[tokio::test]
async fn the_watch_checks_a_record_whose_directory_was_deleted() {
    let dir = TempDir::new().unwrap();
    let store = open(&dir);
    let (checked, mut checks) = mpsc::unbounded_channel();
    let check = |name| {
        checked.send(name).unwrap();
        async {}
    };
    let test = async {
        assert_eq!(checks.recv().await.unwrap(), "a");
        fs::remove_dir(&dir).unwrap();
        assert_eq!(checks.recv().await.unwrap(), "a");
    };

    tokio::select! {
        never = store.watch(|| vec!["a".into()], check) => match never {},
        result = timeout(Duration::from_secs(30), test) => result.unwrap(),
    }

    assert!(dir.path().exists());
}

#[tokio::test]
async fn the_watch_lists_the_directory_while_its_checks_occupy_every_thread() {
    const RECORDS: usize = 200;
    let dir = TempDir::new().unwrap();
    let store = &open(&dir);
    let names = || Vec::from_iter((0..RECORDS).map(|number| number.to_string()));
    let (checked, mut checks) = mpsc::unbounded_channel();
    let endless_check = |name: String| {
        checked.send(()).unwrap();
        async move { while store.is_unchanged(&name, Revision::Missing).await {} }
    };
    let test = async {
        for _ in 0..RECORDS {
            checks.recv().await.unwrap();
        }
        fs::remove_dir(&dir).unwrap();
        checks.recv().await.unwrap();
    };

    tokio::select! {
        never = store.watch(names, endless_check) => match never {},
        result = timeout(Duration::from_secs(30), test) => result.unwrap(),
    }

    assert!(dir.path().exists());
}
