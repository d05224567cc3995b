//! Tests with a real Docker engine and Compose.

use std::process::Command;

use nodeplug_testkit::isolation::{in_docker_lab, repository_root};
use nodeplug_testkit::lab::run_command;

use super::*;
use crate::fixture::NODEPLUG;

const SOCKET_FLAG: &str = "--serve-volumes /run/docker/plugins/nodeplug.sock";
const CLASS: &str = "{kind: StorageClass, metadata: {name: nas}, provisioner: csi.example.com, reclaimPolicy: Retain}";

fn docker(args: &str) -> CommandOutput {
    CommandOutput::run(Command::new("docker").args(args.split(' ')))
}

fn run_in_container(flags: &str, script: &str) -> CommandOutput {
    let mut command = Command::new("docker");
    command
        .args(["run", "--rm", "--network=none"])
        .args(flags.split(' '));
    CommandOutput::run(command.args(["busybox:1", "sh", "-ec", script]))
}

fn start_host() -> (Root, Process) {
    std::fs::create_dir_all("/var/lib/nodeplug").unwrap();
    let root = Root::at("/var/lib/nodeplug");
    let classes = root.write("classes.yaml", CLASS);
    let host = root.start_host(&format!("--with-samples {SOCKET_FLAG} --classes {classes}"));
    root.wait_for_state("csi.example.com", "registered");
    (root, host)
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_container_that_is_not_root_writes_a_file_and_a_restored_snapshot_has_it() {
    in_docker_lab(|| {
        let (root, _host) = start_host();
        docker("volume create -d nodeplug -o class=nas -o uid=1000 -o mode=0700 data").succeeds();
        run_in_container("-u 1001 -v data:/data", "echo no >/data/note")
            .fails(1, "Permission denied");
        run_in_container("-u 1000 -v data:/data", "echo old >/data/note").succeeds();

        root.run("snapshot create monday --volume data").succeeds();
        run_in_container("-v data:/data", "echo new >/data/note").succeeds();
        docker("volume create -d nodeplug -o from-snapshot=monday restored").succeeds();

        run_in_container("-u 1000 -v restored:/data", "cat /data/note")
            .succeeds()
            .prints("old");
        root.run("doctor").succeeds().prints("engine Docker");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn compose_recreates_a_retained_volume_with_the_same_data() {
    in_docker_lab(|| {
        let (root, _host) = start_host();
        let up = |size: &str| {
            let file = root.write(
                "compose.yaml",
                format!(
                    "name: shop\n\
                     services: {{db: {{image: 'busybox:1', command: sleep 1d, init: false, stop_signal: SIGKILL, network_mode: none, volumes: ['data:/data']}}}}\n\
                     volumes: {{data: {{driver: nodeplug, driver_opts: {{class: nas, size: {size}}}}}}}\n"
                ),
            );
            docker(&format!("compose -f {file} up --detach --yes")).succeeds();
        };
        up("1g");
        docker("exec shop-db-1 touch /data/note").succeeds();

        up("2g");

        docker("exec shop-db-1 ls /data/note").succeeds();
        let volume = root
            .run("volume inspect shop_data -o json")
            .succeeds()
            .json();
        assert_eq!(volume["capacity"], 2_u64 << 30);
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_volume_can_be_removed_after_dockerd_was_killed_but_not_while_a_container_uses_it() {
    in_docker_lab(|| {
        let (root, _host) = start_host();
        docker("volume create -d nodeplug data").succeeds();
        docker("run -d --name keeper --network=none --stop-signal KILL -v data:/data busybox:1 sleep 1d").succeeds();
        let socket = std::path::Path::new("/run/docker/plugins/nodeplug.sock");
        let request = http_post(
            socket,
            "/VolumeDriver.Remove",
            &serde_json::json!({"Name": "data"}),
        );
        assert_eq!(
            nodeplug_testkit::read_http_response(request).unwrap().0,
            500
        );

        run_command("stop-docker KILL");
        run_command("start-docker");
        docker("rm --force keeper").succeeds();
        root.run("volume list").succeeds().prints("mounted");

        docker("volume rm data").succeeds();
        root.run("volume inspect data").fails(1, "no such volume");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn dockers_prune_leaves_plugin_volumes_and_doctor_finds_a_local_volume_that_hides_one() {
    in_docker_lab(|| {
        let (root, _host) = start_host();
        docker("volume create -d nodeplug kept").succeeds();
        docker("volume prune --force").succeeds();
        root.run("volume inspect kept").succeeds();

        docker("volume create photos").succeeds();
        root.run("volume create photos").succeeds();

        root.run("doctor").prints("hidden-by-local-volume");
    });
}

#[test]
#[ignore = "needs the lab: run scripts/cluster-tests"]
fn a_compose_stack_comes_back_with_its_data_after_power_cuts() {
    let mut script = Command::new(repository_root().join("scripts/power-cuts"));
    script
        .args(["--cuts", "3", "--max-delay", "1"])
        .env("NODEPLUG", NODEPLUG);

    CommandOutput::run(&mut script).succeeds();
}
