//! Checks each Rust program of the docs as a crate of its own, with the dependencies that its page lists.
//!
//! A doctest or an example can use every dependency of its crate, so it does not notice a missing one.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use nodeplug_testkit::isolation::repository_root;

use crate::fixture::CommandOutput;

fn read(file: &str) -> String {
    fs::read_to_string(repository_root().join(file)).unwrap()
}

/// Returns the first code block of a page that is in this language.
fn code_block(page: &str, language: &str) -> String {
    let text = read(page);
    let (_, rest) = text.split_once(&format!("```{language}")).unwrap();
    let (_, rest) = rest.split_once('\n').unwrap();
    rest.split_once("```").unwrap().0.to_owned()
}

#[test]
#[ignore = "compiles the dependencies again: run scripts/cluster-tests"]
fn each_program_compiles_with_the_dependencies_of_its_page() {
    let check_dependency =
        "[dev-dependencies]\nnodeplug-check.path = '../nodeplug/crates/nodeplug-check'";
    let crates = [
        (
            "library",
            code_block("README.md", "toml"),
            vec![
                ("src/main.rs", code_block("README.md", "rust")),
                ("src/lib.rs", code_block("docs/hosting.md", "rust")),
            ],
        ),
        (
            "agent",
            code_block("docs/guides/agent.md", "toml"),
            vec![
                (
                    "src/main.rs",
                    read("crates/nodeplug-kube/examples/pod_agent.rs"),
                ),
                (
                    "src/bin/node_agent.rs",
                    read("crates/nodeplug-kube/examples/node_agent.rs"),
                ),
                ("src/lib.rs", code_block("docs/pods.md", "rust")),
            ],
        ),
        (
            "my-plugin",
            code_block("docs/plugins.md", "toml") + check_dependency,
            vec![
                (
                    "src/main.rs",
                    read("crates/nodeplug-sdk/examples/device_plugin.rs"),
                ),
                ("tests/check.rs", code_block("docs/plugins.md", "rust")),
            ],
        ),
    ];
    // The directory is kept, so that the next run compiles only what has changed.
    let dir = Path::new(env!("CARGO_TARGET_TMPDIR")).join("documented-programs");
    fs::create_dir_all(&dir).unwrap();
    let _ = fs::remove_file(dir.join("nodeplug"));
    symlink(repository_root(), dir.join("nodeplug")).unwrap();

    for (name, dependencies, sources) in crates {
        let manifest =
            format!("[package]\nname = '{name}'\nedition = '2024'\n[workspace]\n{dependencies}");
        let _ = fs::remove_dir_all(dir.join(name));
        for (file, text) in [("Cargo.toml", manifest), ("Cargo.lock", read("Cargo.lock"))]
            .into_iter()
            .chain(sources)
        {
            let path = dir.join(name).join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }

        // The lab tests that run at the same time have deadlines, so leave the processor to them.
        let mut cargo = Command::new("nice");
        cargo
            .args([
                "-n",
                "19",
                env!("CARGO"),
                "check",
                "--all-targets",
                "--target-dir",
            ])
            .arg(dir.join("target"));
        CommandOutput::run(cargo.current_dir(dir.join(name))).succeeds();
    }
}
