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
fn recorded_names(records: &Records) -> Option<Vec<String>> {
    Some(Vec::from_iter(records.get(UID)?.no_longer_in_use))
}

impl Fixture {
    async fn with_names(names: &[&str]) -> Self {
        let dir = TempDir::new().unwrap();
        let records = Arc::new(Records::open(dir.path().to_owned()));
        let fixture = Self { records, dir };
        for name in names {
            fixture.add_as_setup(name).await.unwrap();
        }
        fixture
    }

    fn spawn_file_maintenance(&self) -> AbortOnDropHandle<Infallible> {
        let records = self.records.clone();
        AbortOnDropHandle::new(tokio::spawn(async move { records.maintain_files().await }))
    }

    async fn add_as_setup(&self, name: &str) -> Result<(), Error> {
        let insert = |record: &mut Record| record.no_longer_in_use.extend([name.to_owned()]);
        self.records.upsert(&pod(), insert).await
    }

    async fn remove_as_teardown(&self, name: &str) {
        let remove = |record: &mut Record| record.no_longer_in_use.retain(|other| other != name);
        self.records.edit_for_teardown(UID, remove).await;
    }

    /// Makes every write fail, by putting a directory in the place of the temporary file. As on a
    /// full disk, the record's file can still be deleted. Returns the path of the directory.
    fn block_writes(&self) -> PathBuf {
        let blocking_dir = self.record_path().with_added_extension("new");
        fs::create_dir(&blocking_dir).unwrap();
        blocking_dir
    }

    fn record_path(&self) -> PathBuf {
        self.dir.path().join("uid-a.json")
    }

    fn names_in_memory(&self) -> Vec<String> {
        recorded_names(&self.records).unwrap()
    }

    fn names_on_disk(&self) -> Vec<String> {
        let record = Record::parse(&fs::read(self.record_path()).unwrap_or_default());
        record.map_or(Vec::new(), |record| Vec::from_iter(record.no_longer_in_use))
    }
}

#[tokio::test]
async fn a_deleted_record_is_written_again() {
    let fixture = Fixture::with_names(&["a"]).await;
    let _task = fixture.spawn_file_maintenance();

    // Delete the file twice. The task's initial check may notice the first deletion, but only its
    // watch on the directory can notice the second.
    for _ in 0..2 {
        fs::remove_file(fixture.record_path()).unwrap();

        eventually_async("the record is rewritten", || {
            fixture.names_on_disk() == ["a"]
        })
        .await;
    }
}

#[tokio::test]
async fn a_replaced_record_is_rewritten_and_the_replacement_is_preserved() {
    let fixture = Fixture::with_names(&["a"]).await;
    let _task = fixture.spawn_file_maintenance();

    fs::write(fixture.record_path(), "backup").unwrap();

    eventually_async("the record is rewritten", || {
        fixture.names_on_disk() == ["a"]
    })
    .await;
    let mut files = fs::read_dir(&fixture.dir).unwrap().flatten();
    assert!(files.any(|file| fs::read(file.path()).is_ok_and(|found| found == b"backup")));
}

#[tokio::test]
async fn the_restored_record_of_a_released_pod_is_not_loaded() {
    let fixture = Fixture::with_names(&["a"]).await;
    let backup = fs::read(fixture.record_path()).unwrap();
    fixture.remove_as_teardown("a").await;
    fs::write(fixture.record_path(), backup).unwrap();

    fixture.records.repair_file(UID.into()).await;

    assert_eq!(recorded_names(&fixture.records), None);
}

#[tokio::test]
async fn a_damaged_record_is_loaded_once_it_is_repaired() {
    let fixture = Fixture::with_names(&["a"]).await;
    let valid = fs::read(fixture.record_path()).unwrap();
    fs::write(fixture.record_path(), "{").unwrap();
    let records = Records::open(fixture.dir.path().to_owned());
    fs::write(fixture.record_path(), valid).unwrap();

    records.repair_file(UID.into()).await;

    assert_eq!(recorded_names(&records).unwrap(), ["a"]);
}

#[tokio::test]
async fn a_damaged_record_is_loaded_if_it_is_moved_away_repaired_and_moved_back() {
    let fixture = Fixture::with_names(&["a"]).await;
    let valid = fs::read(fixture.record_path()).unwrap();
    fs::write(fixture.record_path(), "{").unwrap();
    let records = Records::open(fixture.dir.path().to_owned());
    fs::remove_file(fixture.record_path()).unwrap();
    records.repair_file(UID.into()).await;
    fs::write(fixture.record_path(), valid).unwrap();

    records.repair_file(UID.into()).await;

    assert_eq!(recorded_names(&records).unwrap(), ["a"]);
}

#[tokio::test]
async fn a_failed_write_is_rolled_back() {
    let fixture = Fixture::with_names(&["a"]).await;
    fixture.block_writes();

    fixture.add_as_setup("b").await.unwrap_err();

    assert_eq!(fixture.names_in_memory(), ["a"]);
}

#[tokio::test]
async fn a_failed_first_write_leaves_no_record() {
    let fixture = Fixture::with_names(&[]).await;
    fixture.block_writes();

    fixture.add_as_setup("a").await.unwrap_err();

    assert_eq!(recorded_names(&fixture.records), None);
}

#[tokio::test]
async fn every_change_that_shares_a_failed_write_gets_the_error() {
    let fixture = Fixture::with_names(&["a"]).await;
    fixture.block_writes();

    let results = join_all(["b", "c", "d"].map(|name| fixture.add_as_setup(name))).await;

    assert!(results.iter().all(Result::is_err), "{results:?}");
    assert_eq!(fixture.names_in_memory(), ["a"]);
}

#[tokio::test]
async fn changes_that_queue_behind_a_write_share_the_next_write() {
    let fixture = Fixture::with_names(&[]).await;
    let file_lock = fixture.records.lock_file(UID).await;
    let first = async {
        fixture.add_as_setup("a").await.unwrap();
        fixture.names_on_disk()
    };

    let (after_first, second, ()) = tokio::join!(first, fixture.add_as_setup("b"), async {
        drop(file_lock);
    });

    second.unwrap();
    assert_eq!(after_first, ["a", "b"]);
}

#[tokio::test]
async fn a_rollback_does_not_undo_a_concurrent_teardown() {
    let fixture = Fixture::with_names(&["a", "b", "c"]).await;
    fixture.block_writes();
    let file_lock = fixture.records.lock_file(UID).await;

    let ((), result, (), ()) = tokio::join!(
        fixture.remove_as_teardown("a"),
        fixture.add_as_setup("d"),
        fixture.remove_as_teardown("b"),
        async { drop(file_lock) },
    );

    result.unwrap_err();
    assert_eq!(fixture.names_in_memory(), ["c"]);
}

#[tokio::test]
async fn a_teardown_whose_write_fails_takes_effect_and_is_saved_later() {
    let fixture = Fixture::with_names(&["a", "b"]).await;
    let _task = fixture.spawn_file_maintenance();
    let blocking_dir = fixture.block_writes();

    fixture.remove_as_teardown("a").await;

    assert_eq!(fixture.names_in_memory(), ["b"]);
    assert!(fixture.records.warnings()[0].contains("kept in memory"));
    fs::remove_dir(blocking_dir).unwrap();
    let is_saved = || fixture.records.warnings().is_empty();
    eventually_async("the record is saved", is_saved).await;
    assert_eq!(fixture.names_on_disk(), ["b"]);
}

#[tokio::test]
async fn all_records_are_loaded_once_their_directory_can_be_listed() {
    let fixture = Fixture::with_names(&["a"]).await;
    let (parent, saved_dir) = (TempDir::new().unwrap(), fixture.dir.path());
    let dir = parent.path().join("records");
    fs::write(&dir, "").unwrap();
    let records = Records::open(dir.clone());
    records.ensure_all_loaded().await.unwrap_err();

    fs::remove_file(&dir).unwrap();
    fs::rename(saved_dir, &dir).unwrap();
    records.ensure_all_loaded().await.unwrap();

    assert_eq!(recorded_names(&records).unwrap(), ["a"]);
}
