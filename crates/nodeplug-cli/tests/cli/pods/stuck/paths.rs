//! Tests in which a driver's manifest has the wrong kubelet directory, or the wrong path for the
//! driver's socket.

use super::diagnosis::{wait_for_clean_report, wait_for_only_finding};
use super::manifests::Driver;
use super::wait_until_registered;
use crate::pods::with_images;

fn driver_with_registration_path(name: &str, path: &str) -> Driver {
    let flag = format!("--kubelet-registration-path={path}");
    Driver::new(name).with(|driver| driver.pod_spec["containers"][1]["args"][1] = flag.into())
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_wrong_path_is_reported_and_its_fix_registers_the_driver() {
    with_images(|| {
        Driver::new("healthy").install();
        Driver::with_root("silent", "/var/lib/k0s/kubelet").install_with_workload();
        Driver::with_root("strict", "/var/lib/snap/kubelet")
            .with(|driver| driver.pod_spec["volumes"][1]["hostPath"]["type"] = "Directory".into())
            .install_with_workload();
        driver_with_registration_path("inside", "/csi/csi.sock").install_with_workload();
        wait_until_registered("healthy");
        let other_drivers_socket = "/var/lib/kubelet/plugins/healthy.example.com/csi.sock";
        driver_with_registration_path("copied", other_drivers_socket).install_with_workload();

        let diagnoses = [
            wait_for_only_finding("silent", "unwatched-directory")
                .assert_contains("root is /var/lib/kubelet"),
            wait_for_only_finding("strict", "driver-host-path-missing")
                .assert_contains("root is /var/lib/kubelet"),
            wait_for_only_finding("inside", "endpoint-unreachable")
                .assert_contains("path is /csi/csi.sock"),
            wait_for_only_finding("copied", "wrong-endpoint")
                .assert_contains("the socket of healthy.example.com"),
        ];
        for diagnosis in diagnoses {
            diagnosis.run_suggested_command();
        }

        for name in ["silent", "strict", "inside", "copied"] {
            wait_until_registered(name);
        }
        wait_for_clean_report("--node lab-node");
    });
}
