//! Our plugins against the real kubelet.

use nodeplug_testkit::isolation::in_lab;
use nodeplug_testkit::lab::{self, KUBELET_ROOT};

use crate::fixture::Root;

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn the_kubelet_registers_the_mocks() {
    in_lab(&["--kubelet"], || {
        let root = Root::at(KUBELET_ROOT);
        let mut mocks = ["csi", "device", "dra"].map(|kind| root.spawn(&format!("mock {kind}")));
        mocks.iter().for_each(|mock| mock.wait_for_log("registered"));
        lab::expect_csi_drivers(&["csi.example.com"]);
        lab::expect_allocatable("example.com/widget", "4");
        root.run("run").fails(1, "a live kubelet owns");
        mocks[0].terminate();
        lab::expect_csi_drivers(&[]);
    });
}
