//! Tests of the Debian package's files. The package is unpacked, and never installed.

use std::fs;
use std::process::Command;

use nodeplug_testkit::isolation::repository_root;

use crate::fixture::{CommandOutput, NODEPLUG, Root};

/// Builds the package and unpacks it in the subdirectory `files`. A script stands in for the program,
/// because compressing a debug build takes long.
fn unpack_package() -> Root {
    let root = Root::new();
    let script = r#"
        printf '#!/bin/sh\nexec "%s" "$@"\n' "$1" >program
        "$0/scripts/make-deb" program 1.0.0 nodeplug.deb
        dpkg-deb --extract nodeplug.deb files"#;
    let mut shell = Command::new("sh");
    shell
        .args(["-ec", script])
        .arg(repository_root())
        .arg(NODEPLUG);
    CommandOutput::run(shell.current_dir(root.path(""))).succeeds();
    root
}

#[test]
#[ignore = "needs dpkg and systemd: run scripts/cluster-tests"]
fn systemd_accepts_the_units() {
    let root = unpack_package();
    let units = ["nodeplug.service", "nodeplug.socket"]
        .map(|unit| root.path("files/lib/systemd/system").join(unit));
    // systemd checks that the program exists.
    let service = fs::read_to_string(&units[0]).unwrap();
    fs::write(&units[0], service.replace("/usr/bin/nodeplug", NODEPLUG)).unwrap();

    let output = CommandOutput::run(
        Command::new("systemd-analyze")
            .args(["verify", "--man=no"])
            .args(units),
    )
    .succeeds();

    assert!(!output.stderr.contains("nodeplug"), "{output:?}");
}

#[test]
#[ignore = "needs dpkg and systemd: run scripts/cluster-tests"]
fn the_package_has_manual_pages_completions_and_a_config_file_that_starts_a_host() {
    let root = unpack_package();
    for file in [
        "man/man1/nodeplug-volume-create.1.gz",
        "bash-completion/completions/nodeplug",
    ] {
        assert!(root.path("files/usr/share").join(file).exists(), "{file}");
    }

    let _host = root.start_host(&format!(
        "--config {}",
        root.path("files/etc/nodeplug/config.yaml").display()
    ));
}
