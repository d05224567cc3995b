//! The lifetime of a driver's processes.

use std::path::Path;
use std::time::Duration;

use nodeplug::flex::Outcome;
use nodeplug_testkit::{eventually_async, skip_time};

use crate::fixture::{SUCCESS, TestDriver, read_or_empty};

fn is_running(pid: &str) -> bool {
    let status = read_or_empty(format!("/proc/{pid}/status"));
    !status.is_empty() && !status.contains("zombie")
}

#[tokio::test]
async fn a_timeout_kills_the_whole_process_group() {
    let script = TestDriver::with_script("sleep 600 & echo $$ $! >pids; wait");
    let deadline = Duration::from_secs(300);
    let executable = script.executable.clone().deadline(deadline);
    let skip_past_deadline = async {
        let has_started = || read_or_empty(script.path("pids")).ends_with('\n');
        eventually_async("the driver has started its child", has_started).await;
        skip_time(deadline).await;
    };

    let (result, ()) = tokio::join!(executable.call("mount", &[]), skip_past_deadline);

    let error = result.unwrap_err();
    assert_eq!(error.kind(), nodeplug::ErrorKind::TimedOut, "{error}");

    let pids = read_or_empty(script.path("pids"));
    let (leader, child) = pids.trim().split_once(' ').unwrap();
    assert!(
        !Path::new("/proc").join(leader).exists(),
        "the driver's process was not reaped"
    );
    eventually_async("the driver's child is dead", || !is_running(child)).await;
}

#[tokio::test]
async fn a_daemon_outlives_the_call_and_can_keep_writing() {
    // Once the file `go` exists, the daemon writes more than a pipe can buffer.
    let daemon = "for _ in {1..6000}; do [ -e go ] && break; sleep 0.01; done; \
                  head -c 1000000 /dev/zero && echo >&2 && touch alive";
    let script = TestDriver::with_script(&format!("({daemon}) & {SUCCESS}"));
    let outcome = script.load().await.unmount(Path::new("/x")).await.unwrap();
    assert_eq!(outcome, Outcome::Done(()));

    std::fs::write(script.path("go"), "").unwrap();
    eventually_async("the daemon has written", || script.path("alive").exists()).await;
}
