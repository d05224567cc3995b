//! What the program says about itself.

use crate::fixture::Root;

#[test]
fn the_version_is_the_packages() {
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
