//! Tests with real mounts that the host did not create: a user's, a container's, and a driver's
//! private mount.

use std::fs;
use std::process::Command;

use nodeplug_testkit::disks::{LoopDisk, mount_small_disk};
use nodeplug_testkit::isolation::{in_mount_namespace, in_namespaces};
use rustix::mount::{MountPropagationFlags, UnmountFlags, mount_bind, mount_change, unmount};

use super::faults::source_dir;
use super::samples::{mount, start_host_with_sample_volume};
use super::*;

/// Runs a shell script in a new mount namespace, which exists until the returned process is
/// dropped.
fn spawn_in_mount_namespace(script: &str) -> Process {
    let script = format!("{script}; echo ready; exec sleep infinity");
    let process = Process::spawn(Command::new("unshare").args(["--mount", "sh", "-ec", &script]));
    process.wait_for_log("ready");
    process
}

/// Starts a host in a new mount namespace, as the child of an init process. A container runtime may
/// start it the same way. Mounts that are created later propagate to that namespace.
fn host_in_new_namespace(root: &Root) -> Process {
    let mut command = Command::new("unshare");
    command.args(["--mount", "--propagation=unchanged", "sh", "-c"]);
    command.arg(r#"setpriv --pdeathsig KILL "$0" run --with-samples --root-dir "$1"; true"#);
    Process::spawn(command.arg(crate::fixture::NODEPLUG).arg(root.path("")))
}

fn create_dir(root: &Root, name: &str) -> PathBuf {
    fs::create_dir(root.path(name)).unwrap();
    root.path(name)
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_volume_that_a_container_uses_is_unmounted_only_by_force() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let (target, inside) = (mount(&root, "--owner a"), create_dir(&root, "inside"));
        let bind = format!("mount --bind {} {}", target.display(), inside.display());
        let container = spawn_in_mount_namespace(&bind);

        root.run("volume unmount data --owner a")
            .fails(1, &format!("process {} has it mounted", container.id()));

        assert!(target.exists());
        root.run("volume unmount data --owner a --force").succeeds();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_namespace_that_only_has_copies_of_the_mounts_blocks_no_unmount() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        mount(&root, "--owner a");
        let _service = spawn_in_mount_namespace("true");

        root.run("volume unmount data --owner a").succeeds();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_volume_is_not_unstaged_while_its_staging_path_has_another_mount() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let (target, copy) = (mount(&root, "--owner a"), create_dir(&root, "copy"));
        mount_bind(&target, &copy).unwrap();
        unmount(&target, UnmountFlags::empty()).unwrap();

        root.run("volume unmount data --owner a")
            .fails(1, "also mounted at");
        root.run("volume remove data").fails(1, "also mounted at");

        unmount(&copy, UnmountFlags::empty()).unwrap();
        root.run("volume remove data").succeeds();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_users_own_mount_at_a_lost_target_is_neither_reused_nor_unmounted() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let target = mount(&root, "--owner a");
        unmount(&target, UnmountFlags::empty()).unwrap();
        mount_small_disk(&target);
        fs::write(target.join("mine"), "").unwrap();

        for verb in ["mount", "unmount"] {
            root.run(&format!("volume {verb} data --owner a"))
                .fails(1, "something other than this volume");
        }

        root.run("volume list").succeeds().prints("lost");
        assert!(target.join("mine").exists());
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_mount_that_stays_in_the_drivers_namespace_fails_although_the_host_sees_files() {
    in_namespaces(|| {
        let node = Node::with_volume();
        node.driver.edit(|script| script.storage.dir = None);
        node.hang_call(PUBLISH);
        let mut mount = node.root.spawn("volume mount data --owner a");
        node.expect_call(PUBLISH);
        let target = node.root.path("mounts/data/a");
        let _driver =
            spawn_in_mount_namespace(&format!("mount -t tmpfs volume {}", target.display()));

        node.clear_faults();

        assert_eq!(mount.wait(), Some(1));
        assert!(mount.log().contains("mount propagation"), "{}", mount.log());
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn without_staging_a_bind_mount_of_a_target_blocks_its_unmount_even_if_other_owners_remain() {
    in_namespaces(|| {
        let mut node = Node::with_volume();
        node.upgrade_driver(|script| script.storage.node_capabilities.clear());
        mount_bind(node.mount("a"), create_dir(&node.root, "copy")).unwrap();
        node.mount("b");

        node.run_volume_command("unmount data --owner a")
            .fails(1, "also mounted at");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn the_drivers_source_mount_does_not_block_an_unmount_after_a_restart_in_a_new_namespace() {
    in_namespaces(|| {
        let root = Root::new();
        // The new namespace's mount table lists the mounts below `early` first. The target
        // therefore appears before the driver's source mount, although the target is newer.
        let early = create_dir(&root, "early");
        mount_bind(&early, &early).unwrap();
        let mut host = start_host_with_sample_volume(&root);
        mount_small_disk(&source_dir(&root));
        mount(&root, &format!("--owner a --target {}/a", early.display()));
        host.kill();

        let _host = host_in_new_namespace(&root);

        root.run("volume unmount data --owner a --wait 60s")
            .succeeds();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn an_open_file_in_a_containers_copy_of_the_target_blocks_an_unmount() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let target = mount(&root, "--owner a");
        mount(&root, "--owner b");
        let _container = spawn_in_mount_namespace(&format!("exec 3>{}/database", target.display()));

        root.run("volume unmount data --owner a")
            .fails(1, "has a file open");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_block_volume_is_not_unmounted_while_its_file_system_is_mounted() {
    in_mount_namespace(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let dir = create_dir(&root, "mnt");
        let _disk = LoopDisk::mount("ext4", &dir);
        let device = CommandOutput::run(Command::new("findmnt").args(["-no", "SOURCE"]).arg(&dir))
            .succeeds()
            .stdout;
        let flags = format!(
            "--driver csi.example.com --block --parameter device={}",
            device.trim()
        );
        root.run(&format!("volume create disk {flags}")).succeeds();
        root.run("volume mount disk --owner a").succeeds();

        root.run("volume unmount disk --owner a")
            .fails(1, "a file system or another device");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_host_that_restarts_in_a_new_namespace_sees_a_later_bind_mount() {
    in_namespaces(|| {
        let root = Root::new();
        mount_small_disk(&root.path(""));
        mount_change(root.path(""), MountPropagationFlags::SHARED).unwrap();
        let mut host = start_host_with_sample_volume(&root);
        let target = mount(&root, "--owner a");
        host.kill();
        let _host = host_in_new_namespace(&root);
        root.run("volume list --wait 60s").succeeds();

        mount_bind(&target, create_dir(&root, "copy")).unwrap();

        root.run("volume unmount data --owner a")
            .fails(1, "also mounted at");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_bind_mount_of_a_target_blocks_its_unmount_if_the_staging_path_is_unmounted() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        mount_bind(mount(&root, "--owner a"), create_dir(&root, "copy")).unwrap();
        mount(&root, "--owner b");
        unmount_staging(&root);

        root.run("volume unmount data --owner a")
            .fails(1, "also mounted at");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_former_owners_bind_mount_blocks_the_last_unmount_after_the_staging_path_is_unmounted() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        mount_bind(mount(&root, "--owner a"), create_dir(&root, "copy")).unwrap();
        mount(&root, "--owner b");
        root.run("volume unmount data --owner a").succeeds();
        unmount_staging(&root);

        root.run("volume unmount data --owner b")
            .fails(1, "also mounted at");
    });
}

fn unmount_staging(root: &Root) {
    let record: Value = serde_json::from_slice(&fs::read(root.path(RECORD_PATH)).unwrap()).unwrap();
    unmount(
        record["staging"]["path"].as_str().unwrap(),
        UnmountFlags::empty(),
    )
    .unwrap();
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_bind_mount_that_is_older_than_the_repaired_mounts_blocks_the_removal_after_a_restart() {
    in_namespaces(|| {
        let root = Root::new();
        let mut host = start_host_with_sample_volume(&root);
        let (target, copy) = (mount(&root, "--owner a"), create_dir(&root, "copy"));
        mount_bind(&target, &copy).unwrap();
        unmount(&target, UnmountFlags::empty()).unwrap();
        unmount_staging(&root);
        mount(&root, "--owner a");
        root.run("volume unmount data --owner a").succeeds();
        host.kill();
        let _host = root.start_host("--with-samples");
        root.run("wait csi.example.com").succeeds();

        root.run("volume remove data").fails(1, "also mounted at");

        unmount(&copy, UnmountFlags::empty()).unwrap();
        root.run("volume remove data").succeeds();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_bind_mount_blocks_the_removal_after_a_forced_unmount() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        mount_bind(mount(&root, "--owner a"), create_dir(&root, "copy")).unwrap();
        root.run("volume unmount data --owner a --force").succeeds();

        root.run("volume remove data").fails(1, "also mounted at");

        root.run("volume remove data --force").succeeds();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_container_blocks_the_removal_after_a_forced_unmount() {
    in_namespaces(|| {
        for subdirectory in ["", "a/b"] {
            let root = Root::new();
            let _host = start_host_with_sample_volume(&root);
            let source = mount(&root, "--owner a").join(subdirectory);
            fs::create_dir_all(&source).unwrap();
            let inside = create_dir(&root, "inside");
            let bind = format!("mount --bind {} {}", source.display(), inside.display());
            let mut container = spawn_in_mount_namespace(&bind);
            root.run("volume unmount data --owner a --force").succeeds();

            root.run("volume remove data")
                .fails(1, &format!("process {} has it mounted", container.id()));

            container.kill();
            root.run("volume remove data").succeeds();
        }
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_bind_mount_blocks_the_removal_after_a_refused_unstage_and_an_unmount_by_hand() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        mount_bind(mount(&root, "--owner a"), create_dir(&root, "copy")).unwrap();
        mount(&root, "--owner b");
        root.run("volume unmount data --owner a").succeeds();
        root.run("volume unmount data --owner b")
            .fails(1, "also mounted at");
        unmount_staging(&root);

        root.run("volume remove data").fails(1, "also mounted at");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn the_drivers_source_mount_does_not_block_the_removal_after_an_ordinary_unmount() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        mount_small_disk(&source_dir(&root));
        mount(&root, "--owner a");

        root.run("volume unmount data --owner a").succeeds();

        let output = root.run("volume remove data");
        assert!(!output.stderr.contains("still in use"), "{output:?}");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_bind_mount_from_before_a_restart_in_a_new_namespace_blocks_the_removal() {
    in_namespaces(|| {
        let root = Root::new();
        let mut host = start_host_with_sample_volume(&root);
        mount_bind(mount(&root, "--owner a"), create_dir(&root, "copy")).unwrap();
        host.kill();
        let _host = host_in_new_namespace(&root);
        root.run("volume unmount data --owner a --wait 60s")
            .succeeds();

        root.run("volume remove data").fails(1, "also mounted at");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn an_open_file_blocks_the_removal_after_a_lazy_unmount() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let target = mount(&root, "--owner a");
        let file = fs::File::create(target.join("database")).unwrap();
        unmount(&target, UnmountFlags::DETACH).unwrap();
        root.run("volume unmount data --owner a").succeeds();

        root.run("volume remove data").fails(1, "has a file open");

        drop(file);
        root.run("volume remove data").succeeds();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_bind_mount_that_is_created_after_a_failed_unmount_blocks_the_removal() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let target = mount(&root, "--owner a");
        let keeps_target_busy = fs::File::open(&target).unwrap();
        root.run("volume unmount data --owner a")
            .fails(1, UNPUBLISH);
        mount_bind(&target, create_dir(&root, "copy")).unwrap();
        drop(keeps_target_busy);
        root.run("volume unmount data --owner a --force").succeeds();

        root.run("volume remove data").fails(1, "also mounted at");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_running_program_blocks_the_removal_after_a_lazy_unmount() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let target = mount(&root, "--owner a");
        let script = r#"cp /bin/sh "$0"; exec "$0" -c 'echo ready; while sleep 1; do :; done'"#;
        let mut program = Process::spawn(
            Command::new("sh")
                .args(["-ec", script])
                .arg(target.join("sh")),
        );
        program.wait_for_log("ready");
        unmount(&target, UnmountFlags::DETACH).unwrap();
        root.run("volume unmount data --owner a").succeeds();

        root.run("volume remove data").fails(1, "has a file open");

        program.kill();
        root.run("volume remove data").succeeds();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_chrooted_process_on_the_same_disk_does_not_block_the_removal() {
    in_mount_namespace(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let jail = create_dir(&root, "jail");
        fs::copy("/bin/busybox", jail.join("busybox")).unwrap();
        let mut command = Command::new("unshare");
        command.args(["--mount", "chroot"]).arg(jail);
        let daemon = Process::spawn(command.args([
            "/busybox",
            "sh",
            "-c",
            "echo ready; exec /busybox sleep 999",
        ]));
        daemon.wait_for_log("ready");
        mount(&root, "--owner a");
        root.run("volume unmount data --owner a --force").succeeds();

        root.run("volume remove data").succeeds();
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_process_that_is_chrooted_into_the_volume_blocks_the_removal_after_a_lazy_unmount() {
    in_mount_namespace(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let target = mount(&root, "--owner a");
        let jail = target.join("jail");
        fs::create_dir(&jail).unwrap();
        fs::copy("/bin/busybox", jail.join("busybox")).unwrap();
        let script = "echo ready; exec /busybox sleep 999";
        let daemon = Process::spawn(
            Command::new("chroot")
                .arg(jail)
                .args(["/busybox", "sh", "-c", script]),
        );
        daemon.wait_for_log("ready");
        unmount(&target, UnmountFlags::DETACH).unwrap();
        root.run("volume unmount data --owner a").succeeds();

        root.run("volume remove data").fails(1, "has a file open");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn an_open_file_blocks_the_removal_even_if_a_symlink_gives_it_the_same_path_on_the_host() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let target = mount(&root, "--owner a");
        // After the lazy unmount, /proc shows the file under this path.
        let path = root.path("database");
        let in_volume = path.strip_prefix("/").unwrap();
        fs::create_dir_all(target.join(in_volume).parent().unwrap()).unwrap();
        let _file = fs::File::create(target.join(in_volume)).unwrap();
        let handle = root.run("volume inspect data -o json").json()["handle"].take();
        let stored = root.path("sample-volumes").join(handle.as_str().unwrap());
        std::os::unix::fs::symlink(stored.join(in_volume), &path).unwrap();
        assert!(path.exists());
        unmount(&target, UnmountFlags::DETACH).unwrap();
        root.run("volume unmount data --owner a").succeeds();

        root.run("volume remove data").fails(1, "has a file open");
    });
}

#[test]
#[ignore = "mounts: run scripts/cluster-tests"]
fn a_log_file_from_a_mount_namespace_that_has_ended_does_not_block_the_removal() {
    in_namespaces(|| {
        let root = Root::new();
        let _host = start_host_with_sample_volume(&root);
        let script = r#"exec 3>"$0"; exec unshare --mount sh -c 'echo ready; exec sleep 999'"#;
        let daemon = Process::spawn(
            Command::new("unshare")
                .args(["--mount", "sh", "-c", script])
                .arg(root.path("daemon.log")),
        );
        daemon.wait_for_log("ready");
        mount(&root, "--owner a");
        root.run("volume unmount data --owner a --force").succeeds();

        root.run("volume remove data").succeeds();
    });
}
