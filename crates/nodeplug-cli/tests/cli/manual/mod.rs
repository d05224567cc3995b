//! Runs the commands in the docs exactly as written, and checks that they print the output shown.

mod page;
mod shell;

use std::fs;
use std::path::Path;
use std::process::Command;

use nodeplug_testkit::isolation::{in_docker_lab, in_lab, repository_root};
use nodeplug_testkit::{Process, eventually};
use page::Page;

use crate::examples::{build_example, in_lab_with_example};
use crate::fixture::{CommandOutput, NODEPLUG};
use crate::pods::with_images;

const README: &str = "README.md";
const DEVICES: &str = "docs/devices.md";
const VOLUMES: &str = "docs/volumes.md";
const AGENT: &str = "docs/guides/agent.md";
const OPERATOR: &str = "docs/guides/operator.md";
const PLUGIN: &str = "docs/guides/plugin.md";
const PODMAN: &str = "docs/guides/podman.md";

/// Runs a page's commands in a lab. The pages use system directories that belong to the root
/// user, and the lab has private copies of those directories.
fn run_page_without_cluster(page: &str) {
    in_lab(&["--podman"], || Page::read(page).run_commands(&[]));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_readme_output_matches() {
    run_page_without_cluster(README);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_devices_page_output_matches() {
    run_page_without_cluster(DEVICES);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_volumes_page_output_matches() {
    run_page_without_cluster(VOLUMES);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_podman_guide_output_matches() {
    run_page_without_cluster(PODMAN);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_podman_guide_output_matches_with_docker() {
    let for_docker = |text: &str| {
        // The lab's Docker is too old for CDI devices.
        let (volumes, _) = text.split_once("## A device").unwrap();
        volumes
            .replace("$ podman run", "$ docker run --network none")
            .replace("$ podman", "$ docker")
            .replace(
                "/run/nodeplug/volumes.sock",
                "/run/docker/plugins/nodeplug.sock",
            )
    };
    in_docker_lab(|| Page::read(PODMAN).map(for_docker).run_commands(&[]));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_agent_guide_output_matches() {
    in_lab_with_example(&["--controller-manager"], "pod_agent", |program| {
        Page::read(AGENT).run_commands(&[Path::new(program)]);
    });
}

#[test]
#[ignore = "needs the images: run scripts/cluster-tests"]
fn the_operator_guide_output_matches() {
    with_images(|| Page::read(OPERATOR).run_commands(&[]));
}

#[test]
fn the_plugin_guide_output_matches() {
    Page::read(PLUGIN).run_commands(&[&build_example("device_plugin")]);
}

#[test]
fn every_page_that_shows_output_has_a_test() {
    let tested = [DEVICES, VOLUMES, AGENT, OPERATOR, PLUGIN, PODMAN];
    for dir in ["docs", "docs/guides"] {
        for file in fs::read_dir(repository_root().join(dir)).unwrap() {
            let name = format!("{dir}/{}", file.unwrap().file_name().display());
            if name.ends_with(".md") && !Page::read(&name).blocks("console").is_empty() {
                assert!(tested.contains(&name.as_str()), "{name}");
            }
        }
    }
}

#[test]
fn the_readme_quotes_doctors_output_from_the_operator_guide() {
    let readme = Page::read(README);
    let sessions = Page::read(OPERATOR).blocks("console").concat();
    assert!(sessions.contains(readme.blocks("text")[0]));
}

#[test]
fn the_readme_example_prints_the_documented_output_and_exits() {
    let readme = Page::read(README);
    let example = Page::read("crates/nodeplug/examples/list_drivers.rs");
    assert!(example.text().ends_with(readme.blocks("rust,no_run")[0]));

    let project = tempfile::tempdir().unwrap();
    let mut mock = Command::new(NODEPLUG);
    mock.args(["mock", "csi", "--root-dir", "demo"]);
    let _mock = Process::spawn(mock.current_dir(&project));
    let socket = "demo/plugins_registry/csi.example.com-reg.sock";
    eventually("the mock listens", || project.path().join(socket).exists());

    let output =
        CommandOutput::run(Command::new(build_example("list_drivers")).current_dir(&project))
            .succeeds();

    assert_eq!(output.stdout, "csi.example.com calls this node mock-node\n");
    assert!(readme.text().contains(output.stdout.trim_end()));
}
