//! Tests of `doctor` on the root of `nodeplug run`, which reports its registered plugins through
//! its control API.

use nodeplug_testkit::eventually;

use super::{assert_findings, healthy_plugins, unconfirmed_plugins};
use crate::fixture::Root;

const DOCTOR: &str = "doctor -o json --kubeconfig /no/cluster --run-flex-init";

#[test]
fn plugins_that_the_host_has_registered_are_healthy() {
    let root = Root::new();
    let _host = root.start_host("--with-samples");
    let _mock = root.spawn("mock device --kubelet-socket --name a.com/b --socket x.sock");

    eventually("every plugin is healthy", || {
        let output = root.run(DOCTOR);
        let names = healthy_plugins(&output);
        names.contains(&"a.com/b".into())
            && names.len() == root.plugins().len()
            && unconfirmed_plugins(&output).is_empty()
    });
    assert_findings(&root.run(DOCTOR).succeeds(), &[]);
}

#[test]
fn a_host_that_has_stopped_is_an_error() {
    let root = Root::new();
    root.start_host("").terminate();

    assert_findings(
        &root.run(DOCTOR).fails(1, ""),
        &["error kubelet-down the plugin host"],
    );
}

#[test]
fn a_host_that_hangs_is_an_error() {
    let root = Root::new();
    let host = root.start_host("");

    host.signal(rustix::process::Signal::STOP);

    assert_findings(
        &root.run(DOCTOR).fails(1, ""),
        &["error kubelet-down the plugin host"],
    );
}
