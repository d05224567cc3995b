//! Tests of `run --config`.

use crate::fixture::Root;

#[test]
fn a_relative_path_starts_at_the_file_and_a_flag_overrides_its_key() {
    let root = Root::new();
    let file = root.write(
        "config.yaml",
        "with-samples: true\nserve-volumes: [a.sock, b.sock]\n",
    );
    let sockets =
        || ["a.sock", "b.sock", "c.sock"].map(|name| nodeplug_wire::is_listening(&root.path(name)));

    let mut host = root.start_host(&format!("--config {file}"));
    root.wait_for_state("csi.example.com", "registered");
    assert_eq!(sockets(), [true, true, false]);
    host.terminate();

    let _host = root.start_host(&format!(
        "--config {file} --serve-volumes {}",
        root.path("c.sock").display()
    ));
    assert_eq!(sockets(), [false, false, true]);
}

#[test]
fn a_mistake_names_the_file_and_the_key_and_creates_nothing() {
    let root = Root::new();
    for (text, expected) in [
        ("serve-volume: a.sock", "did you mean serve-volumes?"),
        ("engine-mount-wait: soon", "engine-mount-wait"),
        ("with-samples: [a]", "true or false"),
        ("max-depth: 1\nmax-depth: 2", "each key once"),
    ] {
        let file = root.write("config.yaml", text);

        root.run(&format!("run --config {file}"))
            .fails(2, &file)
            .fails(2, expected);
    }
    assert!(!root.path("plugins_registry").exists());
}

#[test]
fn a_file_with_only_comments_means_the_defaults() {
    let root = Root::new();
    let file = root.write("config.yaml", "# with-samples: true\n");

    let _host = root.start_host(&format!("--config {file}"));

    assert!(root.plugins().is_empty());
}
