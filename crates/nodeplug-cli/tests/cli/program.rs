//! Tests of `--version` and of shell completions.

use crate::fixture::Root;

#[test]
fn version_prints_the_package_version() {
    let ran = Root::new().run("--version").ok();
    assert_eq!(
        ran.stdout,
        format!("nodeplug {}\n", env!("CARGO_PKG_VERSION"))
    );
}

#[test]
fn completions_have_the_flags_of_subcommands() {
    Root::new()
        .run("completions bash")
        .ok()
        .prints("--with-samples");
}
