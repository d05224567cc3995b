//! Tests with real mounts of the sample driver, on disks that fail or are full.

use std::fs;

use nodeplug_testkit::HungMount;
use nodeplug_testkit::disks::{LoopDisk, fill_disk, mount_small_disk};
use nodeplug_testkit::isolation::{in_mount_namespace, in_namespaces};
use rustix::mount::{MountFlags, mount_bind, mount_remount};

use super::samples::{mount, sample_host};
use super::*;

fn listed(root: &Root) -> Value {
    root.run("volume list -o json").ok().json()["volumes"][0].take()
}

/// Returns the directory in which the sample driver stores `data`.
pub(super) fn source_dir(root: &Root) -> PathBuf {
    root.path("sample-volumes")
        .join(listed(root)["handle"].as_str().unwrap())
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
            let _host = sample_host(&root);
            let disk = LoopDisk::mount(fs_type, source_dir(&root));
            mount(&root, "--owner a");

            disk.kill();

            root.run("volume list").ok().prints("Input/output");
            assert_eq!(listed(&root)["state"], "lost", "{fs_type}");
            root.run("volume unmount data --owner a").ok();
            assert!(!has_volume_mounts(), "{fs_type}");
        }
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_dead_staged_mount_is_repaired_for_every_owner() {
    in_mount_namespace(|| {
        let root = Root::new();
        let _host = sample_host(&root);
        let disk = LoopDisk::mount("xfs", source_dir(&root));
        let targets = [mount(&root, "--owner a"), mount(&root, "--owner b")];
        disk.kill();
        fs::write(source_dir(&root).join("fresh"), "").unwrap();

        mount(&root, "--owner a");

        assert!(targets.iter().all(|target| target.join("fresh").exists()));
        assert_eq!(listed(&root)["state"], "mounted");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_dead_fuse_mount_is_logged_without_a_request() {
    in_namespaces(|| {
        let root = Root::new();
        let host = sample_host(&root);

        HungMount::at(mount(&root, "--owner a")).kill_server();

        host.wait_for_log("is dead: Transport endpoint is not connected");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_publish_that_ends_in_a_dead_mount_fails() {
    in_namespaces(|| {
        let node = Node::with_volume();
        let target = node.mount("a");

        HungMount::at(fs::read_link(target).unwrap()).kill_server();

        node.volume("mount data --owner a").fails(1, "is dead");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_volume_is_unmounted_and_removed_on_a_full_disk() {
    in_namespaces(|| {
        let root = Root::new();
        mount_small_disk(&root.path(""));
        let _host = sample_host(&root);
        mount(&root, "--owner a");
        let _filler = fill_disk(&root.path(""));

        root.run("volume unmount data --owner a").ok();
        assert!(!has_volume_mounts());
        root.run("volume remove data").ok().prints("deleted data");

        assert!(!root.path(RECORD).exists());
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_check_that_hangs_does_not_keep_its_mount_from_being_unmounted() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = sample_host(&root);
        let target = mount(&root, "--owner a");
        let hung = HungMount::at(&target);
        root.run("volume list").ok();

        // Do not use a lazy unmount, which would succeed even if the mount were busy.
        rustix::mount::unmount(&target, rustix::mount::UnmountFlags::NOFOLLOW).unwrap();

        hung.kill_server();
        root.run("volume unmount data --owner a").ok();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_mount_whose_source_has_been_deleted_is_listed_as_lost() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = sample_host(&root);
        mount(&root, "--owner a");

        fs::remove_dir(source_dir(&root)).unwrap();

        assert_eq!(listed(&root)["state"], "lost");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_file_system_that_has_become_read_only_is_not_mounted_as_writable() {
    in_mount_namespace(|| {
        let root = Root::new();
        let _host = sample_host(&root);
        let _disk = LoopDisk::mount("ext4", source_dir(&root));
        mount(&root, "--owner a");

        mount_remount(source_dir(&root), MountFlags::RDONLY, "").unwrap();

        root.run("volume list").ok().prints("Read-only");
        for owner in ["a", "new"] {
            root.run(&format!("volume mount data --owner {owner}"))
                .fails(1, "Read-only");
        }
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_read_only_file_system_is_refused_to_a_writer_although_its_other_owners_only_read() {
    in_mount_namespace(|| {
        let root = Root::new();
        let _host = sample_host(&root);
        let _disk = LoopDisk::mount("ext4", source_dir(&root));
        mount(&root, "--owner reader --read-only");

        mount_remount(source_dir(&root), MountFlags::RDONLY, "").unwrap();

        root.run("volume mount data --owner writer")
            .fails(1, "Read-only");
        mount(&root, "--owner another-reader --read-only");
    });
}

impl Node {
    /// Mounts `data` for the owner `a`, and bind-mounts `source` at the target on the driver's
    /// behalf.
    fn mount_with_bind(&self, flags: &str, source: impl FnOnce() -> PathBuf) -> Process {
        self.stop_propagation();
        self.hang(PUBLISH);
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
        let staging = || {
            let record: Value = serde_json::from_slice(&node.record()).unwrap();
            record["staging"]["path"].as_str().unwrap().into()
        };

        let mut mount = node.mount_with_bind("", staging);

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

        let mut mount = node.mount_with_bind("--read-only", || node.root.path("volumes"));

        assert_eq!(mount.wait(), Some(0));
        let error = fs::write(node.root.path("mounts/data/a/new"), "").unwrap_err();
        assert_eq!(error.kind(), std::io::ErrorKind::ReadOnlyFilesystem);
    });
}
