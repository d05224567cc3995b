//! The plugins of `--with-samples`.

use std::fs;

use crate::fixture::Root;

/// The samples that have a socket.
const SAMPLES: [&str; 3] = ["csi.example.com", "example.com/widget", "dra.example.com"];

#[test]
fn every_sample_registers() {
    let root = Root::new();
    let _host = root.spawn("run --with-samples");
    for name in SAMPLES {
        root.run(&format!("wait {name}")).succeeds();
        root.run("status").succeeds().prints(name);
    }
}

#[test]
fn the_samples_remove_their_sockets_when_the_host_stops() {
    let root = Root::new();
    let mut host = root.spawn("run --with-samples");
    for name in SAMPLES {
        root.run(&format!("wait {name}")).succeeds();
    }

    assert_eq!(host.terminate(), Some(0));

    let remaining = fs::read_dir(root.path("plugins_registry")).unwrap();
    assert_eq!(remaining.count(), 0);
}
