use std::path::Path;
use std::time::Duration;

use nodeplug::flex::{Driver, Executable, Options, Outcome};
use nodeplug_testkit::eventually_async;
use tempfile::TempDir;

use crate::{SUCCESS, read, write};

/// A driver that runs `body` in its plugin directory, for every call but `init`.
async fn driver(body: &str) -> (TempDir, Executable, Driver) {
    let dir = TempDir::new().unwrap();
    let executable = Executable::new(dir.path(), "example.com/test").unwrap();
    write(
        executable.path(),
        "755",
        &format!(
            "#!/bin/bash\ncd {:?}\n[ $1 != init ] || exec {SUCCESS}\n{body}",
            dir.path()
        ),
    );
    (
        dir,
        executable.clone(),
        Driver::load(executable).await.unwrap(),
    )
}

fn is_running(pid: &str) -> bool {
    let status = read(format!("/proc/{}/status", pid.trim()));
    !status.is_empty() && !status.contains("zombie")
}

#[tokio::test]
async fn every_call_has_the_kubelets_arguments() {
    let reply = r#"{"STATUS":"Success","device":"/dev/x","attached":true,"volumeName":"unique"}"#;
    let (dir, _, driver) = driver(&format!("(IFS='|'; echo \"$*\") >>calls; echo '{reply}'")).await;
    let options = Options::new("vol")
        .fs_type("ext4")
        .read_only(true)
        .option("a", "<$(touch hacked)>");
    let options = options
        .pod("ns", "pod", "uid")
        .service_account("sa")
        .fs_group(7)
        .secret("key", "hunter2");
    let at = Path::new("/a dir");
    assert_eq!(
        driver.get_volume_name(&options).await.unwrap(),
        Outcome::Done("unique".into())
    );
    assert_eq!(
        driver.attach(&options, "node").await.unwrap(),
        Outcome::Done("/dev/x".into())
    );
    assert_eq!(
        driver.is_attached(&options, "node").await.unwrap(),
        Outcome::Done(true)
    );
    assert_eq!(
        driver.wait_for_attach("", &options).await.unwrap(),
        Outcome::Done("/dev/x".into())
    );
    let others = [
        driver.mount_device(at, "/dev/x", &options).await,
        driver.mount(at, &options).await,
        driver.unmount(at).await,
        driver.unmount_device(at).await,
        driver.detach("vol", "node").await,
        driver.expand_volume(&options, at, 2, 1).await,
        driver.expand_fs(&options, "/dev/x", at, 2, 1).await,
    ];
    assert!(
        others
            .into_iter()
            .all(|outcome| outcome.unwrap() == Outcome::Done(()))
    );

    let start = r#"{"a":"\u003c$(touch hacked)\u003e","kubernetes.io/fsType":"ext4""#;
    let volume = r#""kubernetes.io/pvOrVolumeName":"vol","kubernetes.io/readwrite":"ro""#;
    let pod = r#""kubernetes.io/mounterArgs.FsGroup":"7","kubernetes.io/pod.name":"pod","kubernetes.io/pod.namespace":"ns","kubernetes.io/pod.uid":"uid""#;
    let secret =
        r#""kubernetes.io/secret/key":"aHVudGVyMg==","kubernetes.io/serviceAccount.name":"sa""#;
    let json = format!("{start},{volume}}}");
    let expected = format!(
        "getvolumename|{json}\nattach|{json}|node\nisattached|{json}|node\nwaitforattach||{json}\n\
         mountdevice|/a dir|/dev/x|{json}\nmount|/a dir|{start},{pod},{volume},{secret}}}\nunmount|/a dir\n\
         unmountdevice|/a dir\ndetach|vol|node\nexpandvolume|{json}|/a dir|2|1\nexpandfs|{json}|/dev/x|/a dir|2|1\n"
    );
    assert_eq!(read(dir.path().join("calls")), expected);
    assert!(!dir.path().join("hacked").exists() && !format!("{options:?}").contains("aHVudGVyMg"));
}

#[tokio::test]
async fn not_supported_is_remembered_until_the_next_init() {
    let (dir, executable, first) =
        driver(r#"echo $1 >>calls; echo '{"status":"Not supported"}' >&2; exit 1"#).await;
    for driver in [
        first.clone(),
        first,
        Driver::load(executable).await.unwrap(),
    ] {
        assert_eq!(
            driver.detach("a", "b").await.unwrap(),
            Outcome::NotSupported
        );
    }
    assert_eq!(read(dir.path().join("calls")), "detach\ndetach\n");
}

#[tokio::test]
async fn a_broken_driver_is_named_with_the_cause() {
    let dir = TempDir::new().unwrap();
    let cases = [
        ("", "", "the file is missing"),
        ("644", "#!/bin/sh", "chmod +x"),
        (
            "755",
            "#!/no/such/shell\n",
            "interpreter /no/such/shell is missing",
        ),
        ("755", "#!/usr/bin/env no-such-shell\n", "no-such-shell"),
        ("755", "#!/usr/bin/env sh\r\n", "CRLF"),
        ("755", "\u{feff}#!/bin/sh\n", "byte order mark"),
        ("755", SUCCESS, "no #! line"),
        (
            "755",
            "#!/bin/sh\necho hello",
            "not one JSON object (exit status: 0): hello",
        ),
        (
            "755",
            &format!("#!/bin/sh\n{SUCCESS}; exit 3"),
            "exit status: 3",
        ),
        (
            "755",
            "#!/bin/sh\necho '{\"status\":\"success\"}'",
            "must be Success",
        ),
        (
            "755",
            "#!/bin/sh\necho '{\"status\":\"Failure\",\"message\":\"no luck\"}'",
            "init failed: no luck",
        ),
        (
            "755",
            "#!/bin/sh\necho '{\"status\":\"Not supported\"}'",
            "every driver must",
        ),
        (
            "755",
            "#!/bin/sh\necho '{\"status\":\"Success\",\"capabilities\":{\"attach\":\"no\"}}'",
            "\"attach\" is not true or false",
        ),
        ("755", "#!/bin/sh\nyes", "over 1 MiB"),
    ];
    for (index, (mode, content, cause)) in cases.into_iter().enumerate() {
        let executable = Executable::new(dir.path(), &format!("d{index}")).unwrap();
        if !mode.is_empty() {
            write(executable.path(), mode, content);
        }
        let error = Driver::load(executable.clone())
            .await
            .unwrap_err()
            .to_string();
        assert!(
            error.contains(cause) && error.contains(executable.path().to_str().unwrap()),
            "{error}"
        );
    }
}

#[tokio::test]
async fn capabilities_have_their_defaults() {
    for (capabilities, attach) in [("null", true), ("{}", true), (r#"{"Attach":false}"#, false)] {
        let (_dir, executable, _) = driver(&format!(
            r#"echo '{{"status":"Success","capabilities":{capabilities}}}'"#
        ))
        .await;
        let c = executable.call("other", &[]).await.unwrap().capabilities();
        let all = [
            c.attach(),
            c.selinux_relabel(),
            c.fs_group(),
            c.supports_metrics(),
            c.requires_fs_resize(),
        ];
        assert_eq!(all, [attach, true, true, false, true]);
    }
}

#[tokio::test]
async fn noise_of_any_size_does_not_break_a_reply() {
    let (_dir, executable, _) =
        driver(&format!("yes noise | head -c 3000000 >&2; {SUCCESS}")).await;
    assert!(
        executable
            .call("mount", &[])
            .await
            .unwrap()
            .noise()
            .unwrap()
            .ends_with("noise")
    );
}

#[tokio::test]
async fn the_deadline_kills_the_whole_group() {
    let (dir, executable, _) = driver("sleep 600 & echo $$ $! >pids; wait").await;
    assert!(
        executable
            .deadline(Duration::from_secs(2))
            .call("mount", &[])
            .await
            .unwrap_err()
            .is_timeout()
    );
    let pids = read(dir.path().join("pids"));
    let (leader, child) = pids.split_once(' ').unwrap();
    assert!(
        !Path::new("/proc").join(leader).exists(),
        "it has been reaped"
    );
    eventually_async("its child is dead", || !is_running(child)).await;
}

#[tokio::test]
async fn a_daemon_outlives_the_call_and_may_go_on_writing() {
    let daemon = "for _ in {1..6000}; do [ -e go ] && break; sleep 0.01; done; head -c 1000000 /dev/zero && echo >&2 && touch alive";
    let (dir, _, driver) = driver(&format!("({daemon}) & {SUCCESS}")).await;
    assert_eq!(
        driver.unmount(Path::new("/x")).await.unwrap(),
        Outcome::Done(())
    );
    std::fs::write(dir.path().join("go"), "").unwrap();
    eventually_async("the daemon has written", || {
        dir.path().join("alive").exists()
    })
    .await;
}

#[tokio::test]
async fn secrets_stay_out_of_errors() {
    let decode =
        r#"LC_ALL=C; set -x; raw=$(sed 's/.*secret\/key":"\([^"]*\).*/\1/' <<<"$3" | base64 -d)"#;
    let options = Options::new("v").secret("key", "it's-hunter2\nsecond-line\nпароль");
    for ending in [
        "echo \"$raw $3\"",
        r#"echo "{\"status\":\"Failure\",\"message\":\"${raw%$'\n'*}\"}""#,
    ] {
        let (_dir, _, driver) = driver(&format!("{decode}; {ending}")).await;
        let error = driver.mount(Path::new("/x"), &options).await.unwrap_err();
        let text = format!("{error} {error:?}");
        assert!(
            text.contains("[redacted]")
                && ["hunter2", "second-line", "пароль", "\\277", "aXQncy1o"]
                    .iter()
                    .all(|s| !text.contains(s)),
            "{text}"
        );
    }
}

#[test]
fn a_name_cannot_lead_outside() {
    for name in [
        "..", "../x", "a/..", "/etc/x", "a/b/c", "a~b", ".hidden", "",
    ] {
        assert!(Executable::new("/plugins", name).is_err(), "{name}");
    }
    assert_eq!(
        Executable::new("/plugins", "nfs").unwrap().path(),
        "/plugins/nfs/nfs"
    );
}
