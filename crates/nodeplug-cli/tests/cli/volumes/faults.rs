//! Tests with real mounts of the sample driver, on disks that fail or are full.

use std::fs;

use nodeplug_testkit::HungMount;
use nodeplug_testkit::disks::{LoopDisk, fill_disk, mount_small_disk};
use nodeplug_testkit::isolation::{in_mount_namespace, in_namespaces};
use rustix::mount::{MountFlags, mount_bind, mount_remount};

use super::samples::{mount, start_host_with_sample_volume};
use super::*;

fn first_list_entry(root: &Root) -> Value {
    root.run("volume list -o json").succeeds().json()["volumes"][0].take()
}

/// Returns the directory in which the sample driver stores `data`.
pub(super) fn source_dir(root: &Root) -> PathBuf {
    root.path("sample-volumes")
        .join(first_list_entry(root)["handle"].as_str().unwrap())
}

fn has_volume_mounts() -> bool {
    let table = fs::read_to_string("/proc/self/mountinfo").unwrap();
    table.contains("/globalmount ") || table.contains("/mounts/data/")
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_volume_whose_disk_has_died_is_listed_as_lost_and_can_be_unmounted() {
    in_mount_namespace(|| {
        for fs_type in ["xfs", "ext4"] {
            let root = Root::new();
            let _host = start_host_with_sample_volume(&root);
            let disk = LoopDisk::mount(fs_type, source_dir(&root));
            mount(&root, "--owner a");

            disk.shut_down_and_unmount();

            root.run("volume list").succeeds().prints("Input/output");
            assert_eq!(first_list_entry(&root)["state"], "lost", "{fs_type}");
            root.run("volume unmount data --owner a").succeeds();
            assert!(!has_volume_mounts(), "{fs_type}");
        }
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_dead_staged_mount_is_repaired_for_every_owner() {
    in_mount_namespace(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let disk = LoopDisk::mount("xfs", source_dir(&root));
        let targets = [mount(&root, "--owner a"), mount(&root, "--owner b")];
        disk.shut_down_and_unmount();
        fs::write(source_dir(&root).join("fresh"), "").unwrap();

        mount(&root, "--owner a");

        assert!(targets.iter().all(|target| target.join("fresh").exists()));
        assert_eq!(first_list_entry(&root)["state"], "mounted");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_dead_fuse_mount_is_detected_and_logged_in_the_background() {
    in_namespaces(|| {
        let root = Root::new();
        let host = start_host_with_sample_volume(&root);

        HungMount::mount_at(mount(&root, "--owner a")).kill_server();

        host.wait_for_log("is dead: Transport endpoint is not connected");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_publish_that_results_in_a_dead_mount_fails() {
    in_namespaces(|| {
        let node = Node::with_volume();
        let target = node.mount("a");

        HungMount::mount_at(fs::read_link(target).unwrap()).kill_server();

        node.run_volume_command("mount data --owner a")
            .fails(1, "is dead");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_volume_is_unmounted_and_removed_on_a_full_disk() {
    in_namespaces(|| {
        let root = Root::new();
        mount_small_disk(&root.path(""));
        let _host = start_host_with_sample_volume(&root);
        mount(&root, "--owner a");
        let _filler = fill_disk(&root.path(""));

        root.run("volume unmount data --owner a").succeeds();
        assert!(!has_volume_mounts());
        root.run("volume remove data")
            .succeeds()
            .prints("deleted data");

        assert!(!root.path(RECORD_PATH).exists());
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_hung_health_check_does_not_keep_the_mount_busy() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let target = mount(&root, "--owner a");
        let hung = HungMount::mount_at(&target);
        root.run("volume list").succeeds();

        // Do not use a lazy unmount, which would succeed even if the mount were busy.
        rustix::mount::unmount(&target, rustix::mount::UnmountFlags::NOFOLLOW).unwrap();

        hung.kill_server();
        root.run("volume unmount data --owner a").succeeds();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_mount_whose_source_has_been_deleted_is_listed_as_lost() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        mount(&root, "--owner a");

        fs::remove_dir(source_dir(&root)).unwrap();

        assert_eq!(first_list_entry(&root)["state"], "lost");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_file_system_that_has_become_read_only_is_not_mounted_as_writable() {
    in_mount_namespace(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let _disk = LoopDisk::mount("ext4", source_dir(&root));
        mount(&root, "--owner a");

        mount_remount(source_dir(&root), MountFlags::RDONLY, "").unwrap();

        root.run("volume list").succeeds().prints("Read-only");
        for owner in ["a", "new"] {
            root.run(&format!("volume mount data --owner {owner}"))
                .fails(1, "Read-only");
        }
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_writable_mount_of_a_read_only_file_system_fails_even_if_other_mounts_are_read_only() {
    in_mount_namespace(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let _disk = LoopDisk::mount("ext4", source_dir(&root));
        mount(&root, "--owner reader --read-only");

        mount_remount(source_dir(&root), MountFlags::RDONLY, "").unwrap();

        root.run("volume mount data --owner writer")
            .fails(1, "Read-only");
        mount(&root, "--owner another-reader --read-only");
    });
}

impl Node {
    /// Starts `volume mount data` for the owner `a`, and returns that process. During the publish
    /// call, bind-mounts `source` at the target on the driver's behalf.
    fn spawn_mount_with_bind(&self, flags: &str, source: impl FnOnce() -> PathBuf) -> Process {
        self.disable_mount_propagation();
        self.hang_call(PUBLISH);
        let mount = self
            .root
            .spawn(format!("volume mount data --owner a {flags}").trim_end());
        self.expect_call(PUBLISH);
        mount_bind(source(), self.root.path("mounts/data/a")).unwrap();
        self.clear_faults();
        mount
    }
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_publish_of_the_empty_staging_directory_fails() {
    in_namespaces(|| {
        let node = Node::with_volume();
        let staging_path = || {
            let record: Value = serde_json::from_slice(&node.read_record()).unwrap();
            record["staging"]["path"].as_str().unwrap().into()
        };

        let mut mount = node.spawn_mount_with_bind("", staging_path);

        assert_eq!(mount.wait(), Some(1));
        assert!(
            mount
                .log()
                .contains("nothing is mounted at the staging path"),
            "{}",
            mount.log()
        );
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_mount_is_read_only_although_the_driver_has_ignored_that_flag() {
    in_namespaces(|| {
        let node = Node::with_volume();

        let mut mount = node.spawn_mount_with_bind("--read-only", || node.root.path("volumes"));

        assert_eq!(mount.wait(), Some(0));
        let error = fs::write(node.root.path("mounts/data/a/new"), "").unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    });
}
