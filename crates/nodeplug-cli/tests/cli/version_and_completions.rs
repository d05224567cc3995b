//! Tests of `--version` and of shell completions.

use crate::fixture::Root;

#[test]
fn version_prints_the_package_version() {
    let output = Root::new().run("--version").succeeds();
    assert_eq!(
        output.stdout,
        format!("nodeplug {}\n", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn completions_have_the_flags_of_subcommands() {
    Root::new()
        .run("completions bash")
        .succeeds()
        .prints("--with-samples");
}
