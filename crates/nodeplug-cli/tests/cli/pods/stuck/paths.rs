//! Tests in which the chart has the wrong kubelet directory, or the wrong path for the driver's
//! socket.

use super::diagnosis::{all_clear, cause_of};
use super::manifests::Driver;
use super::wait_until_registered;
use crate::pods::with_images;

fn with_registration_path(name: &str, path: &str) -> Driver {
    let flag = format!("--kubelet-registration-path={path}");
    Driver::new(name).with(|driver| driver.pod["containers"][1]["args"][1] = flag.into())
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_wrong_path_is_named_and_its_fix_registers_the_driver() {
    with_images(|| {
        Driver::new("healthy").install();
        Driver::with_root("silent", "/var/lib/k0s/kubelet").install_with_pod();
        Driver::with_root("strict", "/var/lib/snap/kubelet")
            .with(|driver| driver.pod["volumes"][1]["hostPath"]["type"] = "Directory".into())
            .install_with_pod();
        with_registration_path("inside", "/csi/csi.sock").install_with_pod();
        wait_until_registered("healthy");
        let others = "/var/lib/kubelet/plugins/healthy.example.com/csi.sock";
        with_registration_path("copied", others).install_with_pod();

        let fixes = [
            cause_of("silent", "unwatched-directory").says("root is /var/lib/kubelet"),
            cause_of("strict", "driver-host-path-missing").says("root is /var/lib/kubelet"),
            cause_of("inside", "endpoint-unreachable").says("path is /csi/csi.sock"),
            cause_of("copied", "wrong-endpoint").says("the socket of healthy.example.com"),
        ];
        for fix in fixes {
            fix.paste();
        }

        for name in ["silent", "strict", "inside", "copied"] {
            wait_until_registered(name);
        }
        all_clear("--node lab-node");
    });
}
