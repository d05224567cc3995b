use std::path::Path;
use std::process::Command;

use nodeplug_testkit::{Process, eventually};
use serde_json::Value;

use crate::fixture::{NODEPLUG, Ran, Root};

pub(crate) fn check(flags: &str, command: &[&str]) -> Ran {
    Ran::of(
        Command::new(NODEPLUG)
            .arg("check")
            .args(flags.split(' '))
            .arg("--")
            .args(command),
    )
}

/// Each case that did not pass, as `result name`.
pub(crate) fn blemishes(ran: &Ran) -> Vec<String> {
    let report = ran.json();
    let cases = report["cases"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|case| case["result"] != "pass");
    cases
        .map(|case: &Value| {
            format!(
                "{} {}",
                case["result"].as_str().unwrap(),
                case["name"].as_str().unwrap()
            )
        })
        .collect()
}

#[test]
fn every_mock_passes_every_case() {
    for (mock, cases) in [
        ("csi", 11),
        ("dra", 11),
        ("device", 12),
        ("device --kubelet-socket", 11),
    ] {
        let command = [NODEPLUG, "--root-dir", "{root}", "mock"]
            .into_iter()
            .chain(mock.split(' '));
        let ran = check("-o json", &Vec::from_iter(command)).ok();
        assert_eq!(
            (
                blemishes(&ran),
                ran.json()["cases"].as_array().unwrap().len()
            ),
            (vec![], cases),
            "{ran:?}"
        );
    }
}

#[test]
fn each_case_catches_its_defect() {
    let plugin = &Path::new(NODEPLUG).with_file_name("examples/defective-plugin");
    assert!(
        plugin.exists(),
        "the examples are not built; run cargo test with no choice of target"
    );
    let alone = [
        "registers",
        "name",
        "versions",
        "node-info",
        "device-list",
        "endpoint",
        "authority",
        "deadlines",
        "kill-9",
    ]
    .map(|case| vec![format!("fail {case}")]);
    let warned = ["deleted-socket", "overlap", "sigterm"].map(|case| vec![format!("warn {case}")]);
    // A device plugin that registers only for a new socket, or only once, misses several events.
    let lazy = ["warn dropped-stream", "warn overlap"]
        .map(String::from)
        .to_vec();
    let deaf = [
        "fail kubelet-restart",
        "warn dropped-stream",
        "warn deleted-socket",
        "warn overlap",
    ]
    .map(String::from)
    .to_vec();
    std::thread::scope(|scope| {
        for expected in alone.iter().chain(&warned).chain([&lazy, &deaf]) {
            scope.spawn(move || {
                let (result, defect) = expected[0].split_once(' ').unwrap();
                let ran = check(
                    "-o json --timeout 5s",
                    &[plugin.to_str().unwrap(), "{root}", defect],
                );
                assert_eq!(
                    (&blemishes(&ran), ran.code),
                    (expected, i32::from(result == "fail")),
                    "{ran:?}"
                );
            });
        }
    });
}

#[test]
fn an_early_exit_is_reported_with_the_last_output() {
    let ran = check("-o table", &["sh", "-c", "echo no such flag >&2; exit 3"]).fails(1, "");
    assert!(
        ran.stdout.contains("exit status: 3") && ran.stdout.contains("no such flag"),
        "{ran:?}"
    );
    check("-o table", &["/no/such/plugin"]).fails(2, "cannot start /no/such/plugin");
}

#[test]
fn no_process_is_left_after_an_interrupt() {
    let root = Root::new();
    let script =
        "setsid sleep 600 & echo $! $$ >{root}/new; mv {root}/new {root}/pids; exec sleep 600";
    let mut check = Process::spawn(
        root.command("check --timeout 1m --")
            .args(["sh", "-c", script]),
    );
    eventually("the plugin has started", || root.path("pids").exists());
    root.run("check -- true").fails(1, "another nodeplug owns");
    check.signal(rustix::process::Signal::INT);
    assert_eq!(check.wait(), Some(2));
    let pids = std::fs::read_to_string(root.path("pids")).unwrap();
    assert!(
        pids.split_whitespace()
            .all(|pid| !Path::new("/proc").join(pid).exists())
    );
}
