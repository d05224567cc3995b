//! Tests of `doctor` with paths that lead into a hung mount.

use std::fs;
use std::os::unix::fs::symlink;

use nodeplug_testkit::isolation::in_namespaces;
use nodeplug_testkit::{HungMount, Script};

use super::{assert_findings, unconfirmed_plugins};
use crate::fixture::Root;

const DOCTOR: &str = "doctor -o json --kubeconfig /no/cluster";

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn each_path_that_hangs_is_found_and_other_plugins_are_examined() {
    in_namespaces(|| {
        let root = Root::new();
        let hung = HungMount::mount_at(root.path("hung"));
        fs::create_dir(root.path("plugins_registry")).unwrap();
        fs::create_dir_all(root.path("volumeplugins/v~a")).unwrap();
        symlink(hung.join("a.sock"), root.path("plugins_registry/link")).unwrap();
        symlink(hung.join("a"), root.path("volumeplugins/v~a/a")).unwrap();
        let _bad = root.serve("bad", Script::csi("bad").endpoint(hung.join("csi.sock")));
        let _good = root.serve("good", Script::csi("good"));

        let output = root.run(DOCTOR);

        let expected = [
            "error path-hangs link",
            "error path-hangs csi.sock",
            "error path-hangs v~a",
        ];
        assert_findings(&output, &expected);
        assert_eq!(unconfirmed_plugins(&output), ["good"]);
        assert_eq!(output.code, 1);
    });
}

#[test]
#[ignore = "needs namespaces: run scripts/cluster-tests"]
fn a_hung_root_directory_exits_with_status_2() {
    in_namespaces(|| {
        let root = Root::new();
        let _hung = HungMount::mount_at(root.path(""));

        root.run(DOCTOR).fails(2, "check for a hung mount");
    });
}
