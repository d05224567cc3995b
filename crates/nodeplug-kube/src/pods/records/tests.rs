//! Tests of failed writes, and of files that another program changes.

use std::fs;

use futures_util::future::join_all;
use nodeplug_testkit::eventually_async;
use serde_json::json;
use tempfile::TempDir;
use tokio_util::task::AbortOnDropHandle;

use super::*;

const UID: &str = "uid-a";

struct Fixture {
    records: Arc<Records>,
    dir: TempDir,
}

fn pod() -> Pod {
    let metadata = json!({"uid": UID, "namespace": "shop", "name": "a"});
    Pod::new(&json!({"metadata": metadata, "spec": {}})).unwrap()
}

/// Returns the record's `no_longer_in_use`. These tests could change any field, and use this one
/// because it is a plain set of names.
fn names_in(records: &Records) -> Option<Vec<String>> {
    Some(Vec::from_iter(records.get(UID)?.no_longer_in_use))
}

impl Fixture {
    async fn with(names: &[&str]) -> Self {
        let dir = TempDir::new().unwrap();
        let records = Arc::new(Records::open(dir.path().to_owned()));
        let fixture = Self { records, dir };
        for name in names {
            fixture.set_up(name).await.unwrap();
        }
        fixture
    }

    fn maintain_files(&self) -> AbortOnDropHandle<Infallible> {
        let records = self.records.clone();
        AbortOnDropHandle::new(tokio::spawn(async move { records.maintain_files().await }))
    }

    async fn set_up(&self, name: &str) -> Result<(), Error> {
        let insert = |record: &mut Record| record.no_longer_in_use.extend([name.to_owned()]);
        self.records.add(&pod(), insert).await
    }

    async fn tear_down(&self, name: &str) {
        let remove = |record: &mut Record| record.no_longer_in_use.retain(|other| other != name);
        self.records.edit_for_teardown(UID, remove).await;
    }

    /// Makes every write fail, by putting a directory in the place of the temporary file. As on a
    /// full disk, the file can still be deleted.
    fn block_writes(&self) -> PathBuf {
        let obstacle = self.file().with_added_extension("new");
        fs::create_dir(&obstacle).unwrap();
        obstacle
    }

    fn file(&self) -> PathBuf {
        self.dir.path().join("uid-a.json")
    }

    fn in_memory(&self) -> Vec<String> {
        names_in(&self.records).unwrap()
    }

    fn on_disk(&self) -> Vec<String> {
        let record = Record::parse(&fs::read(self.file()).unwrap_or_default());
        record.map_or(Vec::new(), |record| Vec::from_iter(record.no_longer_in_use))
    }
}

#[tokio::test]
async fn a_deleted_record_is_written_again() {
    let fixture = Fixture::with(&["a"]).await;
    let _task = fixture.maintain_files();

    // The first deletion may be found by the check at the start, but the second needs the watch.
    for _ in 0..2 {
        fs::remove_file(fixture.file()).unwrap();

        eventually_async("the record is rewritten", || fixture.on_disk() == ["a"]).await;
    }
}

#[tokio::test]
async fn a_replaced_record_is_kept_aside() {
    let fixture = Fixture::with(&["a"]).await;
    let _task = fixture.maintain_files();

    fs::write(fixture.file(), "backup").unwrap();

    eventually_async("the record is rewritten", || fixture.on_disk() == ["a"]).await;
    let mut files = fs::read_dir(&fixture.dir).unwrap().flatten();
    assert!(files.any(|file| fs::read(file.path()).is_ok_and(|found| found == b"backup")));
}

#[tokio::test]
async fn the_restored_record_of_a_released_pod_is_not_loaded() {
    let fixture = Fixture::with(&["a"]).await;
    let backup = fs::read(fixture.file()).unwrap();
    fixture.tear_down("a").await;
    fs::write(fixture.file(), backup).unwrap();

    fixture.records.repair_file(UID.into()).await;

    assert_eq!(names_in(&fixture.records), None);
}

#[tokio::test]
async fn a_damaged_record_is_loaded_once_it_is_repaired() {
    let fixture = Fixture::with(&["a"]).await;
    let valid = fs::read(fixture.file()).unwrap();
    fs::write(fixture.file(), "{").unwrap();
    let records = Records::open(fixture.dir.path().to_owned());
    fs::write(fixture.file(), valid).unwrap();

    records.repair_file(UID.into()).await;

    assert_eq!(names_in(&records).unwrap(), ["a"]);
}

#[tokio::test]
async fn a_damaged_record_is_loaded_if_it_is_moved_away_repaired_and_moved_back() {
    let fixture = Fixture::with(&["a"]).await;
    let valid = fs::read(fixture.file()).unwrap();
    fs::write(fixture.file(), "{").unwrap();
    let records = Records::open(fixture.dir.path().to_owned());
    fs::remove_file(fixture.file()).unwrap();
    records.repair_file(UID.into()).await;
    fs::write(fixture.file(), valid).unwrap();

    records.repair_file(UID.into()).await;

    assert_eq!(names_in(&records).unwrap(), ["a"]);
}

#[tokio::test]
async fn a_failed_write_is_rolled_back() {
    let fixture = Fixture::with(&["a"]).await;
    fixture.block_writes();

    fixture.set_up("b").await.unwrap_err();

    assert_eq!(fixture.in_memory(), ["a"]);
}

#[tokio::test]
async fn a_failed_first_write_leaves_no_record() {
    let fixture = Fixture::with(&[]).await;
    fixture.block_writes();

    fixture.set_up("a").await.unwrap_err();

    assert_eq!(names_in(&fixture.records), None);
}

#[tokio::test]
async fn every_change_that_shares_a_failed_write_gets_the_error() {
    let fixture = Fixture::with(&["a"]).await;
    fixture.block_writes();

    let results = join_all(["b", "c", "d"].map(|name| fixture.set_up(name))).await;

    assert!(results.iter().all(Result::is_err), "{results:?}");
    assert_eq!(fixture.in_memory(), ["a"]);
}

#[tokio::test]
async fn changes_that_queue_behind_a_write_share_the_next_write() {
    let fixture = Fixture::with(&[]).await;
    let file_lock = fixture.records.lock_file(UID).await;
    let first = async {
        fixture.set_up("a").await.unwrap();
        fixture.on_disk()
    };

    let (after_first, second, ()) = tokio::join!(first, fixture.set_up("b"), async {
        drop(file_lock);
    });

    second.unwrap();
    assert_eq!(after_first, ["a", "b"]);
}

#[tokio::test]
async fn a_rollback_does_not_undo_a_concurrent_teardown() {
    let fixture = Fixture::with(&["a", "b", "c"]).await;
    fixture.block_writes();
    let file_lock = fixture.records.lock_file(UID).await;

    let ((), result, (), ()) = tokio::join!(
        fixture.tear_down("a"),
        fixture.set_up("d"),
        fixture.tear_down("b"),
        async { drop(file_lock) },
    );

    result.unwrap_err();
    assert_eq!(fixture.in_memory(), ["c"]);
}

#[tokio::test]
async fn a_teardown_whose_write_fails_takes_effect_and_is_saved_later() {
    let fixture = Fixture::with(&["a", "b"]).await;
    let _task = fixture.maintain_files();
    let obstacle = fixture.block_writes();

    fixture.tear_down("a").await;

    assert_eq!(fixture.in_memory(), ["b"]);
    assert!(fixture.records.warnings()[0].contains("kept in memory"));
    fs::remove_dir(obstacle).unwrap();
    let is_saved = || fixture.records.warnings().is_empty();
    eventually_async("the record is saved", is_saved).await;
    assert_eq!(fixture.on_disk(), ["b"]);
}

#[tokio::test]
async fn all_records_are_loaded_once_their_directory_can_be_listed() {
    let fixture = Fixture::with(&["a"]).await;
    let (parent, saved) = (TempDir::new().unwrap(), fixture.dir.path());
    let dir = parent.path().join("records");
    fs::write(&dir, "").unwrap();
    let records = Records::open(dir.clone());
    records.check_all().await.unwrap_err();

    fs::remove_file(&dir).unwrap();
    fs::rename(saved, &dir).unwrap();
    records.check_all().await.unwrap();

    assert_eq!(names_in(&records).unwrap(), ["a"]);
}
