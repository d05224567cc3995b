//! Tests with real Go programs: the hostpath driver with our host, and csi-sanity with our sample
//! driver.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::process::Command;

use nodeplug_testkit::isolation::{external_program, in_lab};

use super::*;
use crate::third_party::HOSTPATH;

/// Runs `test` with a host and the hostpath driver, which rejects out-of-order calls. `test` gets a
/// function that runs a `volume` subcommand. Afterwards, asserts that the driver has no volumes.
fn with_hostpath(test: impl FnOnce(&dyn Fn(&str) -> CommandOutput)) {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let socket = "/run/hostpath.sock";
        let _host = root.start_host(&format!("--csi-endpoint {socket}"));
        let _driver = Process::spawn(
            external_program("hostpathplugin")
                .args(["--nodeid=node-1", "--statedir=/var/lib/hostpath"])
                .args(["--enable-attach", "--check-volume-lifecycle"])
                .arg(format!("--endpoint=unix://{socket}")),
        );
        root.wait_for_state(HOSTPATH, "registered");

        test(&|args| root.run(&format!("volume {args}")));

        let state = fs::read_to_string("/var/lib/hostpath/state.json").unwrap();
        assert!(!state.contains("VolID"), "{state}");
    });
}

#[test]
#[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_hostpath_driver_works_with_every_command() {
    with_hostpath(|volume| {
        let created = volume(&format!(
            "create data --driver {HOSTPATH} --size 1Mi -o json"
        ));
        let handle = created.succeeds().json()["handle"].take();
        volume("mount data --owner a --target /run/a").succeeds();
        volume("mount data --owner b --target /run/b --read-only").succeeds();
        fs::write("/run/a/note", "hello").unwrap();
        assert!(fs::write("/run/b/note", "").is_err());

        volume("stats data").succeeds().prints("inodes");
        volume("expand data --size 2Mi")
            .succeeds()
            .prints("2.0 MiB");
        volume("list").succeeds().prints("/run/b");
        let import = format!(
            "import again --driver {HOSTPATH} --handle {}",
            handle.as_str().unwrap()
        );
        volume(&import).fails(1, "the volume data has that handle");
        volume("remove data").fails(1, "unmount it first");

        volume("unmount data --owner a").succeeds();
        assert_eq!(fs::read_to_string("/run/b/note").unwrap(), "hello");
        volume("unmount data --owner b").succeeds();

        // A second host knows only the volume's handle.
        let other = Root::at("/var/lib/other");
        let _host = other.start_host("--csi-endpoint /run/hostpath.sock");
        other.run(&format!("volume {import}")).succeeds();
        other
            .run("volume mount again --owner c --target /run/c")
            .succeeds();
        assert_eq!(fs::read_to_string("/run/c/note").unwrap(), "hello");
        other.run("volume unmount again --owner c").succeeds();
        other.run("volume remove again").succeeds();

        volume("remove data").succeeds();
    });
}

#[test]
#[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn a_lost_mount_of_the_hostpath_driver_is_repaired() {
    with_hostpath(|volume| {
        volume(&format!("create data --driver {HOSTPATH} --size 1Mi")).succeeds();
        volume("mount data --owner a --target /run/a").succeeds();
        fs::write("/run/a/note", "hello").unwrap();
        CommandOutput::run(Command::new("umount").arg("/run/a")).succeeds();

        volume("mount data --owner a").succeeds();

        assert_eq!(fs::read_to_string("/run/a/note").unwrap(), "hello");
        volume("unmount data --owner a").succeeds();
        volume("remove data").succeeds();
    });
}

#[test]
#[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_hostpath_driver_provides_a_block_device() {
    with_hostpath(|volume| {
        volume(&format!(
            "create disk --driver {HOSTPATH} --size 1Mi --block"
        ))
        .succeeds();

        let mounted = volume("mount disk --owner a");
        let is_device = fs::metadata(mounted.stdout.trim_end())
            .is_ok_and(|file| file.file_type().is_block_device());

        // A loop device is global to the machine, so release it before any assertion can fail.
        volume("unmount disk --owner a").succeeds();
        volume("remove disk").succeeds();
        assert!(is_device && mounted.stderr.is_empty(), "{mounted:?}");
    });
}

#[test]
#[ignore = "needs the lab and NODEPLUG_TEST_PROGRAMS: see docs/testing.md"]
fn the_sample_driver_passes_csi_sanity() {
    in_lab(&["--podman"], || {
        let root = Root::at("/var/lib/nodeplug");
        let _driver = root.spawn("mock csi --endpoint /run/csi.sock");
        eventually("the driver listens", || {
            fs::exists("/run/csi.sock").unwrap()
        });

        let output = CommandOutput::run(external_program("csi-sanity").args([
            "--csi.endpoint=/run/csi.sock",
            "--csi.mountdir=/run/target",
            "--csi.stagingdir=/run/staging",
            "--ginkgo.no-color",
        ]));

        output.succeeds().prints("| 0 Failed |");
    });
}
