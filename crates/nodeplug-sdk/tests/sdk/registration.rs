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

use crate::fixture::{Log, Running, connect, expect_in_time, expect_status};

const SOCKET: &str = "a-reg.sock";
/// The back-off's delay after a first refusal.
const FIRST_RETRY: Duration = Duration::from_secs(1);

fn run(registration: Registration, dir: &Path) -> Running {
    Running::start(|shutdown| registration.run(dir.to_owned(), shutdown))
}

/// An instance of the CSI driver `a`, and the calls that a kubelet would make to its path.
struct Driver {
    running: Running,
    statuses: StatusStream,
    path: PathBuf,
}

impl Driver {
    /// Starts an instance, and returns once it has bound its socket in place of any existing one.
    async fn start(dir: &Path, endpoint: &str) -> Self {
        let path = dir.join(SOCKET);
        let earlier = SocketFile::at(&path).await;

        let registration = Registration::csi("a", endpoint);
        let statuses = registration.status();
        let running = run(registration, dir);

        if let Ok(earlier) = earlier {
            expect_in_time("the path is taken over", earlier.displaced()).await;
        }
        connect(&path).await;
        Self {
            running,
            statuses,
            path,
        }
    }

    async fn file(&self) -> SocketFile {
        SocketFile::at(&self.path).await.unwrap()
    }

    /// Returns the endpoint reported by the instance that currently owns the path.
    async fn endpoint_at_path(&self) -> String {
        let client = connect(&self.path).await;
        client.get_info().await.unwrap().endpoint
    }

    async fn accept(&mut self) {
        self.notify(RegistrationStatus {
            plugin_registered: true,
            error: String::new(),
        })
        .await;
        self.expect(Status::Registered).await;
    }

    async fn refuse(&self, reason: &str) {
        self.notify(RegistrationStatus {
            plugin_registered: false,
            error: reason.into(),
        })
        .await;
    }

    /// Refuses the current socket, and returns how long the plugin took to bind a new one.
    async fn refuse_and_time_the_retry(&self) -> Duration {
        let refused_socket = self.file().await;
        let started = Instant::now();
        self.refuse("no").await;
        expect_in_time("it binds again", refused_socket.displaced()).await;
        started.elapsed()
    }

    async fn notify(&self, notice: RegistrationStatus) {
        let client = connect(&self.path).await;
        client.notify_registration_status(notice).await.unwrap();
    }

    async fn expect(&mut self, status: Status) {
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
        let _running = run(registration, dir.path());

        let client = connect(&dir.path().join(socket)).await;
        assert_eq!(client.get_info().await.unwrap(), expected);
    }
}

#[tokio::test]
async fn it_waits_until_the_host_confirms() {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::start(dir.path(), "/e.sock").await;
    assert_eq!(driver.statuses.next().await, Some(Status::Waiting));

    driver.accept().await;
}

#[tokio::test]
async fn a_probe_does_not_count_as_a_call_from_the_host() {
    let dir = TempDir::new().unwrap();
    let registration = Registration::csi("a", "/e.sock");
    let mut called = registration.called().boxed();
    let _running = run(registration, dir.path());
    let client = connect(&dir.path().join(SOCKET)).await;

    client.get_info_as_probe().await.unwrap();
    assert!((&mut called).now_or_never().is_none());

    client.get_info().await.unwrap();
    expect_in_time("the call is noticed", called).await;
}

#[tokio::test]
async fn a_refusal_is_reported_with_its_reason_escaped() {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::start(dir.path(), "/e.sock").await;

    driver.refuse("two\nlines").await;

    driver.expect(Status::Refused(r"two\nlines".into())).await;
}

#[tokio::test]
async fn each_refusal_rebinds_the_socket_after_a_longer_delay() {
    let dir = TempDir::new().unwrap();
    let driver = Driver::start(dir.path(), "/e.sock").await;

    assert!(driver.refuse_and_time_the_retry().await >= FIRST_RETRY);
    assert!(driver.refuse_and_time_the_retry().await >= 2 * FIRST_RETRY);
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
    driver.accept().await;
}

#[tokio::test]
async fn the_socket_stays_if_the_host_accepts_soon_after_refusing() {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::start(dir.path(), "/e.sock").await;
    let file = driver.file().await;

    driver.refuse("not yet").await;
    driver.accept().await;

    assert!(timeout(2 * FIRST_RETRY, file.displaced()).await.is_err());
}

#[tokio::test]
async fn a_removed_socket_is_bound_again() {
    let dir = TempDir::new().unwrap();
    let mut driver = Driver::start(dir.path(), "/e.sock").await;
    driver.accept().await;

    fs::remove_file(&driver.path).unwrap();

    driver.expect(Status::Waiting).await;
    driver.accept().await;
}

#[tokio::test]
async fn the_socket_is_bound_again_when_its_directory_is_recreated() {
    let root = TempDir::new().unwrap();
    let dir = root.path().join("registry");
    fs::create_dir(&dir).unwrap();
    let log = Log::capture();
    let driver = Driver::start(&dir, "/e.sock").await;

    fs::remove_dir_all(&dir).unwrap();
    log.expect("trying again").await;
    fs::create_dir(&dir).unwrap();

    assert_eq!(driver.endpoint_at_path().await, "/e.sock");
}

#[tokio::test]
async fn a_replaced_instance_stands_by() {
    let dir = TempDir::new().unwrap();
    let mut old = Driver::start(dir.path(), "/old.sock").await;

    let _new = Driver::start(dir.path(), "/new.sock").await;

    old.expect(Status::StandingBy).await;
    assert_eq!(old.endpoint_at_path().await, "/new.sock");
}

#[tokio::test]
async fn a_replaced_instance_does_not_remove_the_new_socket_when_it_stops() {
    let dir = TempDir::new().unwrap();
    let mut old = Driver::start(dir.path(), "/old.sock").await;
    let new = Driver::start(dir.path(), "/new.sock").await;
    let new_socket = new.file().await;
    old.expect(Status::StandingBy).await;

    old.running.shut_down().await;

    assert!(!new_socket.is_displaced().await);
}

#[tokio::test]
async fn the_path_is_taken_back_from_a_replacement_that_stops() {
    let dir = TempDir::new().unwrap();
    let mut old = Driver::start(dir.path(), "/old.sock").await;
    let new = Driver::start(dir.path(), "/new.sock").await;
    old.expect(Status::StandingBy).await;

    new.running.shut_down().await;

    old.expect(Status::Waiting).await;
    assert_eq!(old.endpoint_at_path().await, "/old.sock");
}

#[tokio::test]
async fn the_path_is_taken_back_from_a_replacement_that_crashes() {
    let dir = TempDir::new().unwrap();
    let mut old = Driver::start(dir.path(), "/old.sock").await;
    let new = Driver::start(dir.path(), "/new.sock").await;
    old.expect(Status::StandingBy).await;

    new.running.crash().await;

    old.expect(Status::Waiting).await;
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
    driver.accept().await;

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

        let error = run(registration, dir.path()).error().await;

        assert_eq!(error.kind(), ErrorKind::Invalid, "{name}: {error:?}");
    }
}

#[tokio::test]
async fn a_directory_that_is_missing_at_the_start_is_an_error() {
    let root = TempDir::new().unwrap();
    let registration = Registration::csi("a", "/e.sock");

    let error = run(registration, &root.path().join("no")).error().await;

    assert_eq!(error.kind(), ErrorKind::Disk, "{error:?}");
    assert!(!error.should_retry());
    let cause = error.source().unwrap().downcast_ref::<io::Error>().unwrap();
    assert_eq!(cause.kind(), io::ErrorKind::NotFound);
}

#[tokio::test]
async fn a_regular_file_that_takes_the_path_is_an_error_and_is_kept() {
    let dir = TempDir::new().unwrap();
    let driver = Driver::start(dir.path(), "/e.sock").await;

    fs::remove_file(&driver.path).unwrap();
    fs::write(&driver.path, "data").unwrap();

    let error = driver.running.error().await;
    assert_eq!(error.kind(), ErrorKind::Conflict, "{error:?}");
    assert_eq!(fs::read(&driver.path).unwrap(), b"data");
}
