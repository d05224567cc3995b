//! Random histories of real sockets and directories.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use nodeplug::State;
use nodeplug_testkit::{Fake, eventually_async};
use nodeplug_wire::FileId;
use tonic::Status;

use crate::fixture::{Node, plugin};

const DIRS: [&str; 5] = [
    "registry",
    "registry/a",
    "registry/a/b",
    "registry/c",
    "outside",
];

fn files_below(dir: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(dir)
        .into_iter()
        .flatten()
        .map(|entry| entry.unwrap().path());
    paths
        .flat_map(|path| {
            if path.is_dir() {
                files_below(&path)
            } else {
                vec![path]
            }
        })
        .collect()
}

async fn run(seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    let node = Node::running().await;
    let mut alive: Vec<(FileId, Fake)> = Vec::new();
    for _ in 0..150 {
        let [dir, other_dir] = [(); 2].map(|()| rng.choice(DIRS).unwrap());
        let [path, other_path] =
            [dir, other_dir].map(|dir| node.path(dir).join(rng.u8(..3).to_string()));
        // Many of these fail, such as a move of a directory into itself. That is one more thing to survive.
        match rng.u8(..12) {
            0..5 => {
                node.mkdir(dir);
                let mut script = plugin(rng.choice(["x", "y", "z"]).unwrap());
                match rng.u8(..6) {
                    0 => script = script.hanging("GetInfo"),
                    1 => script = script.failing("GetInfo", Status::unavailable("not yet")),
                    _ => {}
                }
                let fake = script.serve(&path);
                alive.push((FileId::at(&path).unwrap(), fake));
            }
            5 => drop(fs::remove_file(path)),
            6 => drop(fs::rename(path, other_path)),
            7 => drop(fs::rename(node.path(dir), node.path(other_dir))),
            8 if dir != "registry" => drop(fs::remove_dir_all(node.path(dir))),
            9 if !alive.is_empty() => drop(alive.swap_remove(rng.usize(..alive.len()))),
            _ => tokio::time::sleep(std::time::Duration::from_millis(rng.u64(..4))).await,
        }
    }
    for (_, fake) in &alive {
        fake.edit(|script| (script.hanging, script.failing) = Default::default());
    }

    let on_disk = BTreeSet::from_iter(files_below(&node.path("registry")));
    let is_live = |path: &&PathBuf| alive.iter().any(|(id, _)| FileId::at(path).unwrap() == *id);
    let live: Vec<_> = on_disk
        .iter()
        .filter(is_live)
        .map(PathBuf::as_path)
        .collect();
    eventually_async(
        &format!("seed {seed} ends with {live:?} registered"),
        || {
            let snapshot = node.registry().snapshot();
            let registered = snapshot
                .plugins()
                .iter()
                .filter(|plugin| plugin.state() == State::Registered);
            snapshot.plugins().len() == on_disk.len()
                && BTreeSet::from_iter(registered.map(|p| p.path()))
                    .iter()
                    .eq(&live)
        },
    )
    .await;

    on_disk
        .iter()
        .for_each(|path| fs::remove_file(path).unwrap());
    node.expect(&[]).await;
    let [mut registered, mut deregistered] =
        ["register", "deregister"].map(|call| node.recorder.generations(call));
    registered.sort_unstable();
    deregistered.sort_unstable();
    assert!(!registered.is_empty());
    assert_eq!(registered, deregistered, "seed {seed}");
}

#[tokio::test(flavor = "multi_thread")]
async fn any_history_ends_with_the_live_sockets_registered() {
    for seed in 0..20 {
        run(seed).await;
    }
}
