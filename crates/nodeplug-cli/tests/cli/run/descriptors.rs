//! A host under a low limit on open files.

use std::fs;
use std::process::Command;

use nodeplug_testkit::{Fake, Process, Script, eventually};

use crate::fixture::{NODEPLUG, Root};

fn host_with_limits(root: &Root, soft: u32, hard: u32) -> Process {
    let script = format!(r#"ulimit -Sn {soft}; ulimit -Hn {hard}; exec "$0" run --root-dir "$1""#);
    Process::spawn(
        Command::new("sh")
            .args(["-c", &script, NODEPLUG])
            .arg(root.path("")),
    )
}

#[test]
fn the_soft_limit_is_raised_to_the_hard_one() {
    let root = Root::new();
    let host = host_with_limits(&root, 64, 900);
    host.wait_for_log("watching");

    let limits = fs::read_to_string(format!("/proc/{}/limits", host.id())).unwrap();
    let line = limits
        .lines()
        .find_map(|line| line.strip_prefix("Max open files"));
    let soft_and_hard: Vec<_> = line.unwrap().split_whitespace().take(2).collect();
    assert_eq!(soft_and_hard, ["900", "900"]);
}

/// Serves 150 plugins, `d0` to `d149`, which is more than a host with 64 descriptors can hold.
fn serve_too_many(root: &Root) -> Vec<Fake> {
    fs::create_dir(root.path("plugins_registry")).unwrap();
    (0..150)
        .map(|index| root.serve(&index.to_string(), Script::dra(&format!("d{index}"))))
        .collect()
}

fn wait_until_told_once(fakes: &[Fake]) {
    eventually("all are registered", || {
        fakes.iter().all(|fake| fake.verdicts() == [true])
    });
}

#[test]
fn a_host_that_lacks_descriptors_registers_every_plugin() {
    let root = Root::new();
    let fakes = serve_too_many(&root);

    let _host = host_with_limits(&root, 64, 64);

    wait_until_told_once(&fakes);
}

#[test]
fn a_host_that_lacks_descriptors_notices_a_crash() {
    let root = Root::new();
    let mut fakes = serve_too_many(&root);
    let _host = host_with_limits(&root, 64, 64);
    wait_until_told_once(&fakes);

    drop(fakes.pop());

    root.expect("d149", "unreachable");
}
