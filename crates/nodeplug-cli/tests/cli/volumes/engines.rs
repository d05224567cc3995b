//! Tests of the volume plugin socket, with the call sequences that the container engines Docker and
//! Podman are known to send.

use std::os::unix::fs::PermissionsExt;

use nodeplug_testkit::read_http_response;
use serde_json::json;
use tonic::Status;

use super::*;

/// The mount ID that Podman sends for every container.
const PODMAN_MOUNT_ID: &str = "2f73349cfc4630255319c6c8dfc1b46a8996ace9d14d8e07563b165915918ec2";

/// Returns a node that serves the volume plugin socket and has the volume `data`. A failed
/// mount is not retried.
pub(super) fn node_with_engine_socket() -> Node {
    node_with_engine_socket_and_flags("--engine-mount-wait 0s")
}

pub(super) fn node_with_engine_socket_and_flags(flags: &str) -> Node {
    let root = Root::new();
    let flags = format!(
        "--serve-volumes {} {flags}",
        root.path("engines.sock").display()
    );
    let node = Node::in_root(root, &flags);
    let options = json!({"driver": DRIVER, "size": "1Gi"});
    node.engine_call("Create", &json!({"Name": "data", "Opts": options}))
        .unwrap();
    node.take_calls();
    node
}

impl Node {
    pub(super) fn send_engine_request(&self, method: &str, body: &Value) -> UnixStream {
        http_post(
            &self.root.path("engines.sock"),
            &format!("/VolumeDriver.{method}"),
            body,
        )
    }

    /// Sends a request and waits for the response. For the status 500, returns the `Err` field as
    /// the error.
    pub(super) fn engine_call(&self, method: &str, body: &Value) -> Result<Value, String> {
        let (status, body) = read_http_response(self.send_engine_request(method, body)).unwrap();
        let body: Value = serde_json::from_str(&body).unwrap();
        match status {
            200 => Ok(body),
            500 => Err(body["Err"].as_str().unwrap().to_owned()),
            other => panic!("the status is {other}"),
        }
    }

    /// Sends `Mount` or `Unmount` for `data`, and asserts that it succeeds.
    #[track_caller]
    pub(super) fn engine_call_ok(&self, method: &str, id: &str) {
        self.engine_call(method, &json!({"Name": "data", "ID": id}))
            .unwrap();
    }
}

#[test]
fn the_socket_is_closed_to_other_users() {
    let node = node_with_engine_socket();

    let mode = node
        .root
        .path("engines.sock")
        .metadata()
        .unwrap()
        .permissions()
        .mode();

    assert_eq!(mode & 0o077, 0);
}

#[test]
fn docker_containers_share_a_mount_across_a_host_restart() {
    let mut node = node_with_engine_socket();
    node.engine_call_ok("Mount", "first");
    node.engine_call_ok("Mount", "second");
    node.restart_host();

    node.engine_call_ok("Unmount", "first");
    assert_eq!(node.take_calls(), [ATTACH, STAGE, PUBLISH]);
    node.engine_call_ok("Unmount", "second");
    assert_eq!(node.take_calls(), [UNPUBLISH, UNSTAGE, DETACH]);
}

#[test]
fn docker_cp_does_not_unmount_the_volume_of_its_container() {
    let node = node_with_engine_socket();
    node.engine_call_ok("Mount", "container");

    node.engine_call_ok("Mount", "container");
    node.engine_call_ok("Unmount", "container");

    assert_eq!(node.list_entry()["state"], "mounted");
    node.engine_call_ok("Unmount", "container");
    assert!(node.storage().is_idle());
}

#[test]
fn podmans_retry_after_a_timeout_leaks_nothing() {
    let node = node_with_engine_socket();
    node.hang_call(STAGE);
    let abandoned =
        node.send_engine_request("Mount", &json!({"Name": "data", "ID": PODMAN_MOUNT_ID}));
    node.expect_call(STAGE);
    drop(abandoned);
    node.clear_faults();

    node.engine_call_ok("Mount", PODMAN_MOUNT_ID);
    node.engine_call_ok("Mount", PODMAN_MOUNT_ID);
    node.engine_call_ok("Unmount", PODMAN_MOUNT_ID);

    assert!(node.storage().is_idle());
}

#[test]
fn a_failed_mount_does_not_increase_the_reference_count() {
    let node = node_with_engine_socket();
    node.fail_call(STAGE, Status::internal("bad superblock"));
    let error = node.engine_call("Mount", &json!({"Name": "data", "ID": "first"}));
    assert!(error.unwrap_err().contains("bad superblock"));
    node.clear_faults();

    node.engine_call_ok("Mount", "second");
    node.engine_call_ok("Unmount", "second");

    assert!(node.storage().is_idle());
}

#[test]
fn no_container_gets_a_target_that_is_not_a_mount_point() {
    let node = node_with_engine_socket();
    node.disable_mount_propagation();

    let error = node.engine_call("Mount", &json!({"Name": "data", "ID": "first"}));

    assert!(error.unwrap_err().contains("mount propagation"));
    assert!(node.storage().is_idle());
}

#[test]
fn a_failed_unmount_is_reported_as_success_and_finishes_later() {
    let node = node_with_engine_socket();
    node.engine_call_ok("Mount", "first");
    node.fail_call(UNSTAGE, Status::internal("busy"));

    node.engine_call_ok("Unmount", "first");

    node.clear_faults();
    node.expect_state("ready");
}

#[test]
fn a_read_write_once_pod_volume_is_refused_for_containers() {
    let node = node_with_engine_socket();
    node.create("alone", "--access-mode RWOP");

    let mounted = node.engine_call("Mount", &json!({"Name": "alone", "ID": "a"}));
    let created = node.engine_call(
        "Create",
        &json!({"Name": "b", "Opts": {"access-mode": "RWOP"}}),
    );

    assert!(mounted.unwrap_err().contains("allows one user"));
    assert!(created.unwrap_err().contains("use ReadWriteOnce"));
}

#[test]
fn a_reboot_releases_the_mounts_of_containers_that_never_unmounted() {
    let mut node = node_with_engine_socket();
    node.engine_call_ok("Mount", "container");

    node.reboot();

    node.expect_state("ready");
}

#[test]
fn a_missing_unmount_request_does_not_block_the_removal() {
    let node = node_with_engine_socket();
    node.engine_call_ok("Mount", "crashed");
    node.take_calls();

    node.engine_call("Remove", &json!({"Name": "data"}))
        .unwrap();

    assert_eq!(node.take_calls(), [UNPUBLISH, UNSTAGE, DETACH, DELETE]);
}

#[test]
fn an_engines_size_has_dockers_units() {
    let node = node_with_engine_socket();

    node.engine_call("Create", &json!({"Name": "b", "Opts": {"size": "500m"}}))
        .unwrap();

    assert_eq!(node.inspect("b")["capacity"], 500 << 20);
}

#[test]
fn the_get_path_and_list_requests_describe_a_mounted_volume() {
    let node = node_with_engine_socket();
    let data = json!({"Name": "data", "ID": "a"});

    let path = node.engine_call("Mount", &data).unwrap()["Mountpoint"].take();

    assert!(std::path::Path::new(path.as_str().unwrap()).is_dir());
    assert_eq!(node.engine_call("Path", &data).unwrap()["Mountpoint"], path);
    assert_eq!(
        node.engine_call("Get", &data).unwrap()["Volume"]["Mountpoint"],
        path
    );
    assert_eq!(
        node.engine_call("List", &json!({})).unwrap()["Volumes"][0]["Name"],
        "data"
    );
    let unknown = node.engine_call("Get", &json!({"Name": "other"}));
    assert!(unknown.unwrap_err().contains("no such volume"));
}

#[test]
fn the_error_for_an_unknown_option_lists_the_valid_options() {
    let node = node_with_engine_socket();

    let error = node.engine_call("Create", &json!({"Name": "b", "Opts": {"colour": "red"}}));

    assert!(error.unwrap_err().contains("driver, size"));
}

#[test]
fn podmans_o_option_is_refused_if_part_of_it_would_be_ignored() {
    let node = node_with_engine_socket();
    let create = |o: &str| node.engine_call("Create", &json!({"Name": "b", "Opts": {"o": o}}));

    assert!(create("size=1G,ro").unwrap_err().contains("mount-flags"));
    create("timeout=150").unwrap();
}

#[test]
fn a_second_host_does_not_take_over_the_socket() {
    let node = node_with_engine_socket();
    let socket = node.root.path("engines.sock");

    let second = Root::new().run(&format!("run --serve-volumes {}", socket.display()));

    second.fails(1, "another process serves");
    node.engine_call("Get", &json!({"Name": "data"})).unwrap();
}

#[test]
fn an_engine_may_use_but_not_remove_a_volume_that_the_cli_created() {
    let node = node_with_engine_socket();
    node.create("photos", "");
    let photos = json!({"Name": "photos", "ID": "a"});
    for method in ["Create", "Mount", "Unmount"] {
        node.engine_call(method, &photos).unwrap();
    }

    let error = node.engine_call("Remove", &photos).unwrap_err();

    assert!(error.contains("nodeplug volume remove photos"), "{error}");
    assert!(!node.take_calls().contains(&DELETE));
}

#[test]
fn an_engine_may_not_remove_a_volume_whose_old_record_names_no_creator() {
    let mut node = node_with_engine_socket();
    let mut record: Value = serde_json::from_slice(&node.read_record()).unwrap();
    record["version"] = 1.into();
    record.as_object_mut().unwrap().remove("creator");
    record["createdAs"]
        .as_object_mut()
        .unwrap()
        .remove("refused");
    node.restore_record(record.to_string().as_bytes());

    let error = node
        .engine_call("Remove", &json!({"Name": "data"}))
        .unwrap_err();

    assert!(error.contains("only the creator"), "{error}");
}

#[test]
fn a_volume_with_a_damaged_record_is_listed_but_cannot_be_mounted() {
    let mut node = node_with_engine_socket();
    node.create("healthy", "");
    let data = json!({"Name": "data", "ID": "a"});

    node.restore_record(&node.read_record()[..50]);

    node.engine_call("Get", &data).unwrap();
    let list = node.engine_call("List", &json!({})).unwrap();
    assert_eq!(list["Volumes"].as_array().unwrap().len(), 2);
    assert!(
        node.engine_call("Mount", &data)
            .unwrap_err()
            .contains("is damaged")
    );
}

#[test]
fn a_volume_whose_creation_has_failed_does_not_exist_for_the_engine() {
    let node = node_with_engine_socket();
    let new = json!({"Name": "new", "Opts": {"size": "1Gi"}});
    node.fail_call(CREATE, Status::internal("no such pool"));
    node.engine_call("Create", &new).unwrap_err();

    assert!(
        node.engine_call("Get", &new)
            .unwrap_err()
            .contains("no such volume")
    );
}

#[test]
fn an_unmount_that_hangs_is_answered_and_finishes_in_the_background() {
    let node = node_with_engine_socket();
    node.engine_call_ok("Mount", PODMAN_MOUNT_ID);
    node.hang_call(UNPUBLISH);

    node.engine_call_ok("Unmount", PODMAN_MOUNT_ID);

    assert_eq!(node.list_entry()["call"], UNPUBLISH);
    node.clear_faults();
    node.expect_state("ready");
}

#[test]
fn get_is_answered_while_the_host_is_too_busy_for_mounts() {
    let node = node_with_engine_socket_and_flags("--engine-mount-wait 110s");
    let limit = rustix::process::Rlimit {
        current: Some(256),
        maximum: Some(256),
    };
    let pid = rustix::process::Pid::from_raw(node.host.id() as i32);
    rustix::process::prlimit(pid, rustix::process::Resource::Nofile, limit).unwrap();
    // The host reads the new limit when it recreates the socket.
    std::fs::remove_file(node.root.path("engines.sock")).unwrap();
    eventually("the socket is recreated", || {
        nodeplug_wire::is_listening(&node.root.path("engines.sock"))
    });
    node.hang_call(STAGE);
    let data = json!({"Name": "data", "ID": "a"});
    let _waiting = Vec::from_iter((0..40).map(|_| node.send_engine_request("Mount", &data)));
    eventually("the host is busy", || {
        let create = node.engine_call("Create", &json!({"Name": "data"}));
        create.is_err_and(|error| error.contains("busy"))
    });

    node.engine_call("Get", &data).unwrap();
}

#[test]
fn a_lost_mount_that_containers_still_reference_is_unmounted_only_by_force() {
    let node = node_with_engine_socket();
    node.engine_call_ok("Mount", "container");
    std::fs::remove_file(node.root.path("mounts/data/container-engines")).unwrap();

    node.run_volume_command("unmount data --owner container-engines")
        .fails(1, "--force");
}

#[test]
fn an_engine_may_not_remove_its_volume_after_the_cli_repeats_the_creation() {
    let node = node_with_engine_socket();

    node.create("data", "--size 1Gi");

    node.engine_call("Remove", &json!({"Name": "data"}))
        .unwrap_err();
}
