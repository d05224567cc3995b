//! Tests of the volume plugin socket, with the call sequences that Docker and Podman are known to
//! send.

use std::os::unix::fs::PermissionsExt;

use nodeplug_testkit::http_response;
use serde_json::json;
use tonic::Status;

use super::*;

const PODMANS_ID: &str = "2f73349cfc4630255319c6c8dfc1b46a8996ace9d14d8e07563b165915918ec2";

/// Returns a node that serves the volume plugin socket and has the volume `data`.
fn serving() -> Node {
    let root = Root::new();
    let flags = format!("--serve-volumes {}", root.path("engines.sock").display());
    let node = Node::in_root(root, &flags);
    let options = json!({"driver": DRIVER, "size": "1Gi"});
    node.call("Create", &json!({"Name": "data", "Opts": options}))
        .unwrap();
    node.take_calls();
    node
}

impl Node {
    fn send(&self, method: &str, body: &Value) -> UnixStream {
        http_post(
            &self.root.path("engines.sock"),
            &format!("/VolumeDriver.{method}"),
            body,
        )
    }

    /// Sends a request and waits for the response. For the status 500, returns the `Err` field as
    /// the error.
    fn call(&self, method: &str, body: &Value) -> Result<Value, String> {
        let (status, body) = http_response(self.send(method, body)).unwrap();
        let body: Value = serde_json::from_str(&body).unwrap();
        match status {
            200 => Ok(body),
            500 => Err(body["Err"].as_str().unwrap().to_owned()),
            other => panic!("the status is {other}"),
        }
    }

    /// Sends `Mount` or `Unmount` for `data`, and asserts that it succeeds.
    #[track_caller]
    fn engine(&self, method: &str, id: &str) {
        self.call(method, &json!({"Name": "data", "ID": id}))
            .unwrap();
    }
}

#[test]
fn only_its_owner_can_open_the_socket() {
    let node = serving();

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
fn dockers_containers_share_a_mount_across_a_restart_of_the_host() {
    let mut node = serving();
    node.engine("Mount", "first");
    node.engine("Mount", "second");
    node.restart_host();

    node.engine("Unmount", "first");
    assert_eq!(node.take_calls(), [ATTACH, STAGE, PUBLISH]);
    node.engine("Unmount", "second");
    assert_eq!(node.take_calls(), [UNPUBLISH, UNSTAGE, DETACH]);
}

#[test]
fn docker_cp_does_not_unmount_the_volume_of_its_container() {
    let node = serving();
    node.engine("Mount", "container");

    node.engine("Mount", "container");
    node.engine("Unmount", "container");

    assert_eq!(node.listed()["state"], "mounted");
    node.engine("Unmount", "container");
    assert!(node.storage().is_idle());
}

#[test]
fn podmans_retry_after_a_timeout_leaks_nothing() {
    let node = serving();
    node.hang(STAGE);
    let abandoned = node.send("Mount", &json!({"Name": "data", "ID": PODMANS_ID}));
    node.expect_call(STAGE);
    drop(abandoned);
    node.clear_faults();

    node.engine("Mount", PODMANS_ID);
    node.engine("Mount", PODMANS_ID);
    node.engine("Unmount", PODMANS_ID);

    assert!(node.storage().is_idle());
}

#[test]
fn a_mount_that_failed_is_not_counted() {
    let node = serving();
    node.fail(STAGE, Status::internal("bad superblock"));
    let error = node.call("Mount", &json!({"Name": "data", "ID": "first"}));
    assert!(error.unwrap_err().contains("bad superblock"));
    node.clear_faults();

    node.engine("Mount", "second");
    node.engine("Unmount", "second");

    assert!(node.storage().is_idle());
}

#[test]
fn no_container_gets_a_target_that_is_not_a_mount_point() {
    let node = serving();
    node.stop_propagation();

    let error = node.call("Mount", &json!({"Name": "data", "ID": "first"}));

    assert!(error.unwrap_err().contains("mount propagation"));
    assert!(node.storage().is_idle());
}

#[test]
fn a_failed_unmount_is_reported_as_success_and_finishes_later() {
    let node = serving();
    node.engine("Mount", "first");
    node.fail(UNSTAGE, Status::internal("busy"));

    node.engine("Unmount", "first");

    node.clear_faults();
    node.expect_state("ready");
}

#[test]
fn a_read_write_once_pod_volume_is_refused_for_containers() {
    let node = serving();
    node.create("alone", "--access-mode RWOP");

    let mounted = node.call("Mount", &json!({"Name": "alone", "ID": "a"}));
    let created = node.call(
        "Create",
        &json!({"Name": "b", "Opts": {"access-mode": "RWOP"}}),
    );

    assert!(mounted.unwrap_err().contains("allows one user"));
    assert!(created.unwrap_err().contains("use ReadWriteOnce"));
}

#[test]
fn a_reboot_releases_the_containers_whose_unmounts_were_lost() {
    let mut node = serving();
    node.engine("Mount", "container");

    node.reboot();

    node.expect_state("ready");
}

#[test]
fn the_error_after_a_lost_unmount_names_a_command_that_fixes_it() {
    let node = serving();
    node.engine("Mount", "crashed");

    let error = node.call("Remove", &json!({"Name": "data"})).unwrap_err();

    let (_, command) = error.rsplit_once("nodeplug volume ").unwrap();
    node.volume(command).ok();
    node.call("Remove", &json!({"Name": "data"})).unwrap();
}

#[test]
fn get_path_and_list_show_the_mount() {
    let node = serving();
    let data = json!({"Name": "data", "ID": "a"});

    let path = node.call("Mount", &data).unwrap()["Mountpoint"].take();

    assert!(std::path::Path::new(path.as_str().unwrap()).is_dir());
    assert_eq!(node.call("Path", &data).unwrap()["Mountpoint"], path);
    assert_eq!(
        node.call("Get", &data).unwrap()["Volume"]["Mountpoint"],
        path
    );
    assert_eq!(
        node.call("List", &json!({})).unwrap()["Volumes"][0]["Name"],
        "data"
    );
    let unknown = node.call("Get", &json!({"Name": "other"}));
    assert!(unknown.unwrap_err().contains("no such volume"));
}

#[test]
fn the_error_for_an_unknown_option_lists_the_valid_options() {
    let node = serving();

    let error = node.call("Create", &json!({"Name": "b", "Opts": {"sise": "1Gi"}}));

    assert!(error.unwrap_err().contains("driver, size"));
}

#[test]
fn a_part_of_podmans_own_option_that_would_have_no_effect_is_refused() {
    let node = serving();
    let create = |o: &str| node.call("Create", &json!({"Name": "b", "Opts": {"o": o}}));

    assert!(create("size=1G,ro").unwrap_err().contains("mount-flags"));
    create("timeout=150").unwrap();
}

#[test]
fn a_second_host_does_not_take_the_socket() {
    let node = serving();
    let socket = node.root.path("engines.sock");

    let second = Root::new().run(&format!("run --serve-volumes {}", socket.display()));

    second.fails(1, "another process serves");
    node.call("Get", &json!({"Name": "data"})).unwrap();
}

#[test]
fn an_engine_may_use_a_volume_of_the_command_line_but_not_remove_it() {
    let node = serving();
    node.create("photos", "");
    let photos = json!({"Name": "photos", "ID": "a"});
    for method in ["Create", "Mount", "Unmount"] {
        node.call(method, &photos).unwrap();
    }

    let error = node.call("Remove", &photos).unwrap_err();

    assert!(error.contains("nodeplug volume remove photos"), "{error}");
    assert!(!node.take_calls().contains(&DELETE));
}

#[test]
fn an_engine_may_not_remove_a_volume_whose_old_record_names_no_creator() {
    let mut node = serving();
    let mut record: Value = serde_json::from_slice(&node.record()).unwrap();
    record["version"] = 1.into();
    record.as_object_mut().unwrap().remove("creator");
    record["createdAs"]
        .as_object_mut()
        .unwrap()
        .remove("refused");
    node.restore_record(record.to_string().as_bytes());

    let error = node.call("Remove", &json!({"Name": "data"})).unwrap_err();

    assert!(error.contains("only the creator"), "{error}");
}

#[test]
fn a_volume_whose_record_is_damaged_still_exists_and_is_not_mounted() {
    let mut node = serving();
    node.create("healthy", "");
    let data = json!({"Name": "data", "ID": "a"});

    node.restore_record(&node.record()[..50]);

    node.call("Get", &data).unwrap();
    let list = node.call("List", &json!({})).unwrap();
    assert_eq!(list["Volumes"].as_array().unwrap().len(), 2);
    assert!(
        node.call("Mount", &data)
            .unwrap_err()
            .contains("is damaged")
    );
}

#[test]
fn a_volume_whose_creation_has_failed_does_not_exist_for_the_engine() {
    let node = serving();
    let new = json!({"Name": "new", "Opts": {"size": "1Gi"}});
    node.fail(CREATE, Status::internal("no such pool"));
    node.call("Create", &new).unwrap_err();

    assert!(
        node.call("Get", &new)
            .unwrap_err()
            .contains("no such volume")
    );
}

#[test]
fn an_unmount_that_hangs_is_answered_and_finishes_in_the_background() {
    let node = serving();
    node.engine("Mount", PODMANS_ID);
    node.hang(UNPUBLISH);

    node.engine("Unmount", PODMANS_ID);

    assert_eq!(node.listed()["call"], UNPUBLISH);
    node.clear_faults();
    node.expect_state("ready");
}

#[test]
fn get_is_answered_while_the_host_is_too_busy_for_mounts() {
    let node = serving();
    let limit = rustix::process::Rlimit {
        current: Some(256),
        maximum: Some(256),
    };
    let pid = rustix::process::Pid::from_raw(node.host.id() as i32);
    rustix::process::prlimit(pid, rustix::process::Resource::Nofile, limit).unwrap();
    // The host reads the new limit when it recreates the socket.
    std::fs::remove_file(node.root.path("engines.sock")).unwrap();
    eventually("the socket is back", || {
        nodeplug_wire::is_listening(&node.root.path("engines.sock"))
    });
    node.hang(STAGE);
    let data = json!({"Name": "data", "ID": "a"});
    let _waiting = Vec::from_iter((0..40).map(|_| node.send("Mount", &data)));
    eventually("the host is busy", || {
        let create = node.call("Create", &json!({"Name": "data"}));
        create.is_err_and(|error| error.contains("busy"))
    });

    node.call("Get", &data).unwrap();
}

#[test]
fn a_lost_mount_with_counted_containers_is_unmounted_only_by_force() {
    let node = serving();
    node.engine("Mount", "container");
    std::fs::remove_file(node.root.path("mounts/data/container-engines")).unwrap();

    node.volume("unmount data --owner container-engines")
        .fails(1, "--force");
}

#[test]
fn an_engines_volume_that_the_command_line_has_created_again_is_protected() {
    let node = serving();

    node.create("data", "--size 1Gi");

    node.call("Remove", &json!({"Name": "data"})).unwrap_err();
}
