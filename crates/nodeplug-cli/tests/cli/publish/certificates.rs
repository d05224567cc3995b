//! Tests with node credentials in kubeadm's layout, which is a client certificate behind a symlink.

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, NODE};
use nodeplug_testkit::{Process, Script, eventually};

use super::expect_registered;
use crate::fixture::Root;

fn start_host_with_certificate(root: &Root) -> Process {
    let kubeconfig = lab::file_path("kubelet.conf");
    root.start_host(&format!("--node-name {NODE} --kubeconfig {kubeconfig}"))
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_certificate_that_is_renewed_before_it_expires_is_reloaded() {
    in_lab(&[], || {
        lab::create_node();
        lab::run_command("lab-certificate 10");
        let kubeconfig = lab::file_path("kubelet.conf");
        let with_old_certificate =
            lab::kubectl(&format!("config view --flatten --kubeconfig {kubeconfig}"));
        let root = Root::new();
        let old_kubeconfig = root.write("old.conf", with_old_certificate);
        let _host = start_host_with_certificate(&root);

        lab::run_command("lab-certificate");
        eventually("the old certificate has expired", || {
            let answer =
                lab::try_kubectl(&format!("get --raw /api --kubeconfig {old_kubeconfig}"), "");
            answer.is_err_and(|error| error.contains("You must be logged in"))
        });

        expect_registered(&root.serve("a", Script::csi("a")));
        assert_eq!(lab::csi_drivers(), ["a"]);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn an_expired_certificate_is_reported_and_its_renewal_ends_the_outage() {
    in_lab(&[], || {
        lab::create_node();
        lab::run_command("lab-certificate 0");
        let root = Root::new();
        let _host = start_host_with_certificate(&root);
        let driver = root.serve("a", Script::csi("a"));
        root.wait_for_warning("rejected the credentials");

        lab::run_command("lab-certificate");

        expect_registered(&driver);
    });
}
