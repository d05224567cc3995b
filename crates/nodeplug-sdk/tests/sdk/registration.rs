//! Tests of `Registration`: the handshake, refusals, and the lifecycle of its socket.

use std::error::Error as _;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use futures_util::FutureExt;
use nodeplug_sdk::proto::registration::{PluginInfo, RegistrationStatus};
use nodeplug_sdk::{ErrorKind, Registration, SocketFile, Status, StatusStream};
use nodeplug_testkit::eventually_async;
use nodeplug_wire::is_listening;
use tempfile::TempDir;
use tokio::time::timeout;

use crate::fixture::{CapturedLog, RunningTask, expect_in_time, expect_status, wait_and_connect};

const SOCKET_NAME: &str = "a-reg.sock";
/// The back-off's delay after a first refusal.
const FIRST_RETRY_DELAY: Duration = Duration::from_secs(1);

fn start_registration(registration: Registration, dir: &Path) -> RunningTask {
    RunningTask::start(|shutdown| registration.run(dir.to_owned(), shutdown))
}

/// An instance of the CSI driver `a`. The methods call its registration socket, as a kubelet would.
struct Driver {
    running: RunningTask,
    statuses: StatusStream,
    path: PathBuf,
}

impl Driver {
    /// Starts an instance, and returns once it has bound its socket in place of any existing one.
    async fn start(dir: &Path, endpoint: &str) -> Self {
        let path = dir.join(SOCKET_NAME);
        let previous_socket = SocketFile::at(&path).await;

        let registration = Registration::csi("a", endpoint);
        let statuses = registration.status();
        let running = start_registration(registration, dir);

        if let Ok(previous_socket) = previous_socket {
            expect_in_time("the path is taken over", previous_socket.displaced()).await;
        }
        wait_and_connect(&path).await;
        Self {
            running,
            statuses,
            path,
        }
    }

    async fn socket_file(&self) -> SocketFile {
        SocketFile::at(&self.path).await.unwrap()
    }

    /// Returns the endpoint reported by the instance that currently owns the path.
    async fn endpoint_at_path(&self) -> String {
        let client = wait_and_connect(&self.path).await;
        client.get_info().await.unwrap().endpoint
    }

    async fn notify_accepted(&mut self) {
        self.notify(RegistrationStatus {
            plugin_registered: true,
            error: String::new(),
        })
        .await;
        self.expect_status(Status::Registered).await;
    }

    async fn notify_refused(&self, reason: &str) {
        self.notify(RegistrationStatus {
            plugin_registered: false,
            error: reason.into(),
        })
        .await;
    }

    /// Refuses the current socket, and returns how long the plugin took to bind a new one.
    async fn refuse_and_time_the_retry(&self) -> Duration {
        let refused_socket = self.socket_file().await;
        let started = Instant::now();
        self.notify_refused("no").await;
        expect_in_time("it binds again", refused_socket.displaced()).await;
        started.elapsed()
    }

    async fn notify(&self, status: RegistrationStatus) {
        let client = wait_and_connect(&self.path).await;
        client.notify_registration_status(status).await.unwrap();
    }

    async fn expect_status(&mut self, status: Status) {
        expect_status(&mut self.statuses, status).await;
    }
}

#[tokio::test]
async fn each_plugin_type_serves_its_info_on_the_expected_socket() {
    let info = |kind: &str, name: &str, versions: &[&str]| PluginInfo {
        r#type: kind.into(),
        name: name.into(),
        endpoint: "/e.sock".into(),
        supported_versions: versions.iter().map(|&version| version.into()).collect(),
    };
    let cases = [
        (
            Registration::csi("a", "/e.sock"),
            "a-reg.sock",
            info("CSIPlugin", "a", &["1.0.0"]),
        ),
        (
            Registration::device("a/b", "/e.sock"),
            "a_b-reg.sock",
            info("DevicePlugin", "a/b", &["v1beta1"]),
        ),
        (
            Registration::dra("a", "/e.sock"),
            "a-reg.sock",
            info("DRAPlugin", "a", &["v1.DRAPlugin", "v1beta1.DRAPlugin"]),
        ),
        (
            Registration::new("Logger", "a", "/e.sock", &["v2"]).socket_name("chosen"),
            "chosen",
            info("Logger", "a", &["v2"]),
        ),
    ];

    for (registration, socket, expected) in cases {
        let dir = TempDir::new().unwrap();
        let _running = start_registration(registration, dir.path());

        let client = wait_and_connect(&dir.path().join(socket)).await;
        assert_eq!(client.get_info().await.unwrap(), expected);
    }
}

#[tokio::test]
async fn the_status_is_waiting_until_the_host_confirms() {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::start(dir.path(), "/e.sock").await;
    assert_eq!(driver.statuses.next().await, Some(Status::Waiting));

    driver.notify_accepted().await;
}

#[tokio::test]
async fn a_probe_does_not_count_as_a_call_from_the_host() {
    let dir = TempDir::new().unwrap();
    let registration = Registration::csi("a", "/e.sock");
    let mut called = registration.called().boxed();
    let _running = start_registration(registration, dir.path());
    let client = wait_and_connect(&dir.path().join(SOCKET_NAME)).await;

    client.get_info_as_probe().await.unwrap();
    assert!((&mut called).now_or_never().is_none());

    client.get_info().await.unwrap();
    expect_in_time("the call is noticed", called).await;
}

#[tokio::test]
async fn a_refusal_is_reported_with_its_reason_escaped() {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::start(dir.path(), "/e.sock").await;

    driver.notify_refused("two\nlines").await;

    driver
        .expect_status(Status::Refused(r"two\nlines".into()))
        .await;
}

#[tokio::test]
async fn each_refusal_rebinds_the_socket_after_a_longer_delay() {
    let dir = TempDir::new().unwrap();
    let driver = Driver::start(dir.path(), "/e.sock").await;

    assert!(driver.refuse_and_time_the_retry().await >= FIRST_RETRY_DELAY);
    assert!(driver.refuse_and_time_the_retry().await >= 2 * FIRST_RETRY_DELAY);
}

#[tokio::test]
async fn the_status_stays_refused_until_a_retry_succeeds() {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::start(dir.path(), "/e.sock").await;

    driver.refuse_and_time_the_retry().await;
    // A response proves that the new socket is being served.
    driver.endpoint_at_path().await;

    let status = driver.statuses.next().await;
    assert_eq!(status, Some(Status::Refused("no".into())));
    driver.notify_accepted().await;
}

#[tokio::test]
async fn the_socket_stays_if_the_host_accepts_soon_after_refusing() {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::start(dir.path(), "/e.sock").await;
    let file = driver.socket_file().await;

    driver.notify_refused("not yet").await;
    driver.notify_accepted().await;

    assert!(
        timeout(2 * FIRST_RETRY_DELAY, file.displaced())
            .await
            .is_err()
    );
}

#[tokio::test]
async fn a_removed_socket_is_bound_again() {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::start(dir.path(), "/e.sock").await;
    driver.notify_accepted().await;

    fs::remove_file(&driver.path).unwrap();

    driver.expect_status(Status::Waiting).await;
    driver.notify_accepted().await;
}

#[tokio::test]
async fn the_socket_is_bound_again_when_its_directory_is_recreated() {
    let root = TempDir::new().unwrap();
    let dir = root.path().join("registry");
    fs::create_dir(&dir).unwrap();
    let log = CapturedLog::capture();
    let driver = Driver::start(&dir, "/e.sock").await;

    fs::remove_dir_all(&dir).unwrap();
    log.wait_for_text("trying again").await;
    fs::create_dir(&dir).unwrap();

    assert_eq!(driver.endpoint_at_path().await, "/e.sock");
}

#[tokio::test]
async fn a_replaced_instance_stands_by() {
    let dir = TempDir::new().unwrap();
    let mut old = Driver::start(dir.path(), "/old.sock").await;

    let _new = Driver::start(dir.path(), "/new.sock").await;

    old.expect_status(Status::StandingBy).await;
    assert_eq!(old.endpoint_at_path().await, "/new.sock");
}

#[tokio::test]
async fn a_replaced_instance_does_not_remove_the_new_socket_when_it_stops() {
    let dir = TempDir::new().unwrap();
    let mut old = Driver::start(dir.path(), "/old.sock").await;
    let new = Driver::start(dir.path(), "/new.sock").await;
    let new_socket = new.socket_file().await;
    old.expect_status(Status::StandingBy).await;

    old.running.shut_down().await;

    assert!(!new_socket.is_displaced().await);
}

#[tokio::test]
async fn the_path_is_taken_back_from_a_replacement_that_stops() {
    let dir = TempDir::new().unwrap();
    let mut old = Driver::start(dir.path(), "/old.sock").await;
    let new = Driver::start(dir.path(), "/new.sock").await;
    old.expect_status(Status::StandingBy).await;

    new.running.shut_down().await;

    old.expect_status(Status::Waiting).await;
    assert_eq!(old.endpoint_at_path().await, "/old.sock");
}

#[tokio::test]
async fn the_path_is_taken_back_from_a_replacement_that_crashes() {
    let dir = TempDir::new().unwrap();
    let mut old = Driver::start(dir.path(), "/old.sock").await;
    let new = Driver::start(dir.path(), "/new.sock").await;
    old.expect_status(Status::StandingBy).await;

    new.running.crash().await;

    old.expect_status(Status::Waiting).await;
    assert_eq!(old.endpoint_at_path().await, "/old.sock");
}

#[tokio::test]
async fn shutdown_removes_the_socket() {
    let dir = TempDir::new().unwrap();
    let driver = Driver::start(dir.path(), "/e.sock").await;

    driver.running.shut_down().await;

    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[tokio::test]
async fn shutdown_ends_the_status_stream() {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::start(dir.path(), "/e.sock").await;
    driver.notify_accepted().await;

    driver.running.shut_down().await;

    let last = expect_in_time("the stream ends", driver.statuses.next()).await;
    assert_eq!(last, None);
}

#[tokio::test]
async fn dropping_the_future_leaves_a_dead_socket() {
    let dir = TempDir::new().unwrap();
    let driver = Driver::start(dir.path(), "/e.sock").await;

    driver.running.crash().await;

    assert!(driver.path.exists());
    eventually_async("nothing listens", || !is_listening(&driver.path)).await;
}

#[tokio::test]
async fn a_socket_name_that_a_host_would_not_find_is_an_error() {
    let dir = TempDir::new().unwrap();
    for name in ["", ".hidden", "sub/a.sock"] {
        let registration = Registration::csi("a", "/e.sock").socket_name(name);

        let error = start_registration(registration, dir.path())
            .wait_for_error()
            .await;

        assert_eq!(error.kind(), ErrorKind::Invalid, "{name}: {error:?}");
    }
}

#[tokio::test]
async fn a_directory_that_is_missing_at_the_start_is_an_error() {
    let root = TempDir::new().unwrap();
    let registration = Registration::csi("a", "/e.sock");

    let error = start_registration(registration, &root.path().join("no"))
        .wait_for_error()
        .await;

    assert_eq!(error.kind(), ErrorKind::Disk, "{error:?}");
    assert!(!error.should_retry());
    let cause = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(cause.kind(), io::ErrorKind::NotFound);
}

#[tokio::test]
async fn a_regular_file_that_replaces_the_socket_is_an_error_and_is_kept() {
    let dir = TempDir::new().unwrap();
    let driver = Driver::start(dir.path(), "/e.sock").await;

    fs::remove_file(&driver.path).unwrap();
    fs::write(&driver.path, "data").unwrap();

    let error = driver.running.wait_for_error().await;
    assert_eq!(error.kind(), ErrorKind::Conflict, "{error:?}");
    assert_eq!(fs::read(&driver.path).unwrap(), b"data");
}
