//! The mock CSI driver behind a registrar. The tests in `pods` mount its volumes.

use crate::fixture::Root;
use crate::registrar::spawn_registrar;

#[test]
fn with_an_endpoint_the_driver_is_registered_by_a_registrar() {
    let root = Root::new();
    let _host = root.start_host("");
    let endpoint = root.path("csi.sock");
    let _driver = root.spawn(&format!(
        "mock csi --name a --endpoint unix://{}",
        endpoint.display()
    ));

    let _registrar = spawn_registrar(&root);

    assert_eq!(
        root.wait_for_state("a", "registered")["endpoint"],
        endpoint.to_str().unwrap()
    );
    assert_eq!(root.plugins().len(), 1);
}

#[test]
fn an_endpoint_that_is_not_a_unix_socket_is_refused() {
    Root::new()
        .run("mock csi --endpoint tcp://a:1")
        .fails(2, "Unix socket");
}
