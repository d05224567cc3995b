//! Tests the errors that broken drivers cause, and the redaction of secrets from those errors.

use std::path::Path;
use std::time::Duration;

use nodeplug::ErrorKind;
use nodeplug::flex::{Driver, Executable, Options};

use crate::fixture::{SUCCESS, TestDriver};

/// Asserts that loading the driver fails with an error of the given `kind`, and that the message
/// contains the driver's path and `cause`.
async fn assert_load_fails(driver: TestDriver, kind: ErrorKind, cause: &str) {
    let error = Driver::load(driver.executable.clone()).await.unwrap_err();
    let message = error.to_string();
    let path = driver.executable.path().to_str().unwrap();
    assert!(message.contains(cause), "{message}");
    assert!(message.contains(path), "{message}");
    assert_eq!(error.kind(), kind, "{message}");
}

/// A driver that runs `body` for every call, `init` included.
fn shell_script(body: &str) -> TestDriver {
    TestDriver::with_file("755", &format!("#!/bin/sh\n{body}"))
}

#[tokio::test]
async fn a_missing_executable_fails_as_absent() {
    assert_load_fails(
        TestDriver::missing(),
        ErrorKind::Absent,
        "the file is missing",
    )
    .await;
}

#[tokio::test]
async fn an_executable_that_cannot_run_fails_as_absent() {
    for (mode, content, cause) in [
        ("644", "#!/bin/sh", "chmod +x"),
        (
            "755",
            "#!/no/such/shell\n",
            "interpreter /no/such/shell is missing",
        ),
        ("755", "#!/usr/bin/env sh\r\n", "CRLF"),
        ("755", "\u{feff}#!/bin/sh\n", "byte order mark"),
        ("755", SUCCESS, "no #! line"),
        ("755", "", "the file is empty"),
    ] {
        let driver = TestDriver::with_file(mode, content);
        assert_load_fails(driver, ErrorKind::Absent, cause).await;
    }
}

#[tokio::test]
async fn a_hung_driver_times_out() {
    let mut driver = shell_script("sleep 600");
    driver.executable = driver.executable.deadline(Duration::from_millis(100));
    assert_load_fails(driver, ErrorKind::TimedOut, "init timed out after 100ms").await;
}

#[tokio::test]
async fn a_failure_status_is_a_refusal() {
    let driver = shell_script(r#"echo '{"status":"Failure","message":"no luck"}'"#);
    assert_load_fails(driver, ErrorKind::Refused, "init failed: no luck").await;
}

#[tokio::test]
async fn an_unsupported_init_is_a_refusal() {
    let driver = shell_script(r#"echo '{"status":"Not supported"}'"#);
    assert_load_fails(driver, ErrorKind::Refused, "every driver must").await;
}

#[tokio::test]
async fn a_driver_with_an_invalid_reply_is_broken() {
    for (body, cause) in [
        ("echo hello", "not one JSON object (exit status: 0): hello"),
        (&format!("{SUCCESS}; exit 3"), "exit status: 3"),
        (r#"echo '{"status":"success"}'"#, "must be Success"),
        (
            r#"echo '{"status":"Success","capabilities":{"attach":"no"}}'"#,
            r#""attach" is not true or false"#,
        ),
        ("yes", "over 1 MiB"),
    ] {
        assert_load_fails(shell_script(body), ErrorKind::Broken, cause).await;
    }
}

#[tokio::test]
async fn a_driver_with_no_reply_is_reported_with_its_standard_error() {
    let driver = TestDriver::with_file("755", "#!/usr/bin/env no-such-shell\n");
    assert_load_fails(driver, ErrorKind::Broken, "no-such-shell").await;
}

#[test]
fn a_malformed_driver_name_fails_as_invalid() {
    let error = Executable::new("/plugins", "a/b/c").unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Invalid);
}

#[tokio::test]
async fn secrets_are_redacted_from_errors() {
    // The driver decodes its secret into `raw`, and `set -x` prints that value to standard error.
    let decode =
        r#"LC_ALL=C; set -x; raw=$(sed 's/.*secret\/key":"\([^"]*\).*/\1/' <<<"$3" | base64 -d)"#;
    let print_secret = r#"echo "$raw $3""#;
    let reply_with_secret = r#"echo "{\"status\":\"Failure\",\"message\":\"${raw%$'\n'*}\"}""#;
    let options = Options::new("v").secret("key", "it's-hunter2\nsecond-line\nпароль");

    for ending in [print_secret, reply_with_secret] {
        let script = TestDriver::with_script(&format!("{decode}; {ending}"));
        let driver = script.load().await;
        let error = driver.mount(Path::new("/x"), &options).await.unwrap_err();

        let text = format!("{error} {error:?}");
        assert!(text.contains("[redacted]"), "{text}");
        // The last two are parts of the secret in octal and in base64.
        for part in ["hunter2", "second-line", "пароль", "\\277", "aXQncy1o"] {
            assert!(!text.contains(part), "{text}");
        }
    }
}
