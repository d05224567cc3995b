//! The manual's commands, as they are written, print what it shows.

mod page;
mod shell;

use std::fs;
use std::path::Path;
use std::process::Command;

use nodeplug_testkit::isolation::{in_lab, repository};
use nodeplug_testkit::{Process, eventually};
use page::Page;

use crate::examples::{build_example, in_lab_with_example};
use crate::fixture::{NODEPLUG, Ran};
use crate::pods::with_images;

const README: &str = "README.md";
const DEVICES: &str = "docs/devices.md";
const VOLUMES: &str = "docs/volumes.md";
const AGENT: &str = "docs/guides/agent.md";
const OPERATOR: &str = "docs/guides/operator.md";
const PLUGIN: &str = "docs/guides/plugin.md";
const PODMAN: &str = "docs/guides/podman.md";

/// The pages use root's own directories, of which the lab has private ones.
fn follow_with_no_cluster(page: &str) {
    in_lab(&["--podman"], || Page::read(page).follow(&[]));
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_readme() {
    follow_with_no_cluster(README);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_page_on_devices() {
    follow_with_no_cluster(DEVICES);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_page_on_volumes() {
    follow_with_no_cluster(VOLUMES);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_guide_for_podman() {
    follow_with_no_cluster(PODMAN);
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_guide_for_agents() {
    in_lab_with_example(&["--controller-manager"], "pod_agent", |program| {
        Page::read(AGENT).follow(&[Path::new(program)]);
    });
}

#[test]
#[ignore = "needs the images: run scripts/cluster-tests"]
fn the_guide_for_operators() {
    with_images(|| Page::read(OPERATOR).follow(&[]));
}

#[test]
fn the_guide_for_plugins() {
    Page::read(PLUGIN).follow(&[&build_example("device_plugin")]);
}

#[test]
fn every_page_that_shows_output_has_a_test() {
    let tested = [DEVICES, VOLUMES, AGENT, OPERATOR, PLUGIN, PODMAN];
    for dir in ["docs", "docs/guides"] {
        for file in fs::read_dir(repository().join(dir)).unwrap() {
            let name = format!("{dir}/{}", file.unwrap().file_name().display());
            if name.ends_with(".md") && !Page::read(&name).blocks("console").is_empty() {
                assert!(tested.contains(&name.as_str()), "{name}");
            }
        }
    }
}

#[test]
fn the_readme_quotes_doctor_from_the_guide_for_operators() {
    let readme = Page::read(README);
    let sessions = Page::read(OPERATOR).blocks("console").concat();
    assert!(sessions.contains(readme.blocks("text")[0]));
}

#[test]
fn the_readmes_program_prints_what_it_says_and_ends() {
    let readme = Page::read(README);
    let example = Page::read("crates/nodeplug/examples/list_drivers.rs");
    assert!(example.text().ends_with(readme.blocks("rust,no_run")[0]));

    let project = tempfile::tempdir().unwrap();
    let mut mock = Command::new(NODEPLUG);
    mock.args(["mock", "csi", "--root-dir", "demo"]);
    let _mock = Process::spawn(mock.current_dir(&project));
    let socket = "demo/plugins_registry/csi.example.com-reg.sock";
    eventually("the mock listens", || project.path().join(socket).exists());

    let ran = Ran::of(Command::new(build_example("list_drivers")).current_dir(&project)).ok();

    assert_eq!(ran.stdout, "csi.example.com calls this node mock-node\n");
    assert!(readme.text().contains(ran.stdout.trim_end()));
}
