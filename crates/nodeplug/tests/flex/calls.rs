//! Tests which executable a call runs, and which arguments it passes.

use std::path::Path;

use nodeplug::flex::{Executable, Options, Outcome};

use crate::fixture::{SUCCESS, TestDriver, read_or_empty};

/// A driver that adds a line to the file `calls` for each call, with `|` between the arguments.
fn recording_driver() -> TestDriver {
    TestDriver::with_script(&format!(r#"(IFS='|'; echo "$*") >>calls; {SUCCESS}"#))
}

fn every_option() -> Options {
    Options::new("vol")
        .fs_type("ext4")
        .read_only(true)
        .option("a", "<$(touch expanded)>")
        .pod("ns", "pod", "uid")
        .service_account("sa")
        .fs_group(7)
        .secret("key", "hunter2")
}

/// [`every_option`] as the kubelet writes it for all calls except `mount`.
const JSON: &str = concat!(
    r#"{"a":"\u003c$(touch expanded)\u003e","#,
    r#""kubernetes.io/fsType":"ext4","#,
    r#""kubernetes.io/pvOrVolumeName":"vol","#,
    r#""kubernetes.io/readwrite":"ro"}"#,
);

const JSON_FOR_MOUNT: &str = concat!(
    r#"{"a":"\u003c$(touch expanded)\u003e","#,
    r#""kubernetes.io/fsType":"ext4","#,
    r#""kubernetes.io/mounterArgs.FsGroup":"7","#,
    r#""kubernetes.io/pod.name":"pod","#,
    r#""kubernetes.io/pod.namespace":"ns","#,
    r#""kubernetes.io/pod.uid":"uid","#,
    r#""kubernetes.io/pvOrVolumeName":"vol","#,
    r#""kubernetes.io/readwrite":"ro","#,
    r#""kubernetes.io/secret/key":"aHVudGVyMg==","#,
    r#""kubernetes.io/serviceAccount.name":"sa"}"#,
);

#[tokio::test]
async fn calls_that_return_a_value_get_the_kubelets_arguments() {
    let script = recording_driver();
    let driver = script.load().await;
    let options = every_option();

    // The return values are tested in `replies.rs`.
    let _ = driver.get_volume_name(&options).await.unwrap();
    let _ = driver.attach(&options, "node").await.unwrap();
    let _ = driver.is_attached(&options, "node").await.unwrap();
    let _ = driver.wait_for_attach("", &options).await.unwrap();

    let expected = format!(
        "getvolumename|{JSON}\n\
         attach|{JSON}|node\n\
         isattached|{JSON}|node\n\
         waitforattach||{JSON}\n"
    );
    assert_eq!(read_or_empty(script.path("calls")), expected);
}

#[tokio::test]
async fn calls_that_return_no_value_get_the_kubelets_arguments() {
    let script = recording_driver();
    let driver = script.load().await;
    let options = every_option();
    let dir = Path::new("/a dir");

    let results = [
        driver.mount_device(dir, "/dev/x", &options).await,
        driver.mount(dir, &options).await,
        driver.unmount(dir).await,
        driver.unmount_device(dir).await,
        driver.detach("vol", "node").await,
        driver.expand_volume(&options, dir, 2, 1).await,
        driver.expand_fs(&options, "/dev/x", dir, 2, 1).await,
    ];
    for result in results {
        assert_eq!(result.unwrap(), Outcome::Done(()));
    }

    let expected = format!(
        "mountdevice|/a dir|/dev/x|{JSON}\n\
         mount|/a dir|{JSON_FOR_MOUNT}\n\
         unmount|/a dir\n\
         unmountdevice|/a dir\n\
         detach|vol|node\n\
         expandvolume|{JSON}|/a dir|2|1\n\
         expandfs|{JSON}|/dev/x|/a dir|2|1\n"
    );
    assert_eq!(read_or_empty(script.path("calls")), expected);
}

#[tokio::test]
async fn arguments_are_not_expanded_by_a_shell() {
    let script = recording_driver();
    let marker = script.path("expanded");
    let command = format!("$(touch {})", marker.display());
    let options = Options::new("vol").option("a", &command);

    let driver = script.load().await;
    let outcome = driver.mount(Path::new("/x"), &options).await.unwrap();
    assert_eq!(outcome, Outcome::Done(()));
    assert!(read_or_empty(script.path("calls")).contains(&command));
    assert!(!marker.exists());
}

#[test]
fn the_debug_output_of_options_omits_secrets() {
    let text = format!("{:?}", every_option());
    assert!(!text.contains("aHVudGVyMg"), "{text}");
}

#[test]
fn a_driver_name_cannot_escape_the_plugin_directory() {
    for name in [
        "..", "../x", "a/..", "/etc/x", "a/b/c", "a~b", ".hidden", "",
    ] {
        assert!(Executable::new("/plugins", name).is_err(), "{name}");
    }
}

#[test]
fn a_driver_name_needs_no_vendor_prefix() {
    let executable = Executable::new("/plugins", "nfs").unwrap();
    assert_eq!(executable.path(), "/plugins/nfs/nfs");
}
