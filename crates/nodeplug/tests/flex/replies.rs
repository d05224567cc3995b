//! The values that a caller gets from a driver's valid reply.

use nodeplug::flex::{Options, Outcome};

use crate::fixture::{SUCCESS, TestDriver, read_or_empty};

#[tokio::test]
async fn each_call_returns_its_field_of_the_reply() {
    let reply = r#"{"STATUS":"Success","device":"/dev/x","attached":true,"volumeName":"unique"}"#;
    let script = TestDriver::with_script(&format!("echo '{reply}'"));
    let driver = script.load().await;
    let options = Options::new("vol");

    let name = driver.get_volume_name(&options).await.unwrap();
    assert_eq!(name, Outcome::Done("unique".into()));
    let device = driver.attach(&options, "node").await.unwrap();
    assert_eq!(device, Outcome::Done("/dev/x".into()));
    let is_attached = driver.is_attached(&options, "node").await.unwrap();
    assert_eq!(is_attached, Outcome::Done(true));
    let device = driver.wait_for_attach("", &options).await.unwrap();
    assert_eq!(device, Outcome::Done("/dev/x".into()));
}

#[tokio::test]
async fn not_supported_is_remembered_until_the_next_init() {
    let script = TestDriver::with_script(
        r#"echo $1 >>calls; echo '{"status":"Not supported"}' >&2; exit 1"#,
    );
    let first = script.load().await;
    for driver in [first.clone(), first] {
        assert_eq!(
            driver.detach("a", "b").await.unwrap(),
            Outcome::NotSupported
        );
    }
    assert_eq!(read_or_empty(script.path("calls")), "detach\n");

    let reloaded = script.load().await;
    assert_eq!(
        reloaded.detach("a", "b").await.unwrap(),
        Outcome::NotSupported
    );
    assert_eq!(read_or_empty(script.path("calls")), "detach\ndetach\n");
}

#[tokio::test]
async fn capabilities_have_their_defaults() {
    for (json, attach) in [("null", true), ("{}", true), (r#"{"Attach":false}"#, false)] {
        let reply = format!(r#"{{"status":"Success","capabilities":{json}}}"#);
        let script = TestDriver::with_file("755", &format!("#!/bin/sh\necho '{reply}'"));

        let capabilities = script.load().await.capabilities();
        assert_eq!(capabilities.attach(), attach, "{json}");
        assert!(capabilities.selinux_relabel(), "{json}");
        assert!(capabilities.fs_group(), "{json}");
        assert!(!capabilities.supports_metrics(), "{json}");
        assert!(capabilities.requires_fs_resize(), "{json}");

        let reply = script.executable.call("mount", &[]).await.unwrap();
        assert_eq!(reply.capabilities(), capabilities, "{json}");
    }
}

#[tokio::test]
async fn standard_error_of_any_size_does_not_break_a_reply() {
    let script = TestDriver::with_script(&format!("yes noise | head -c 3000000 >&2; {SUCCESS}"));
    let reply = script.executable.call("mount", &[]).await.unwrap();
    assert!(reply.noise().unwrap().ends_with("noise"), "{reply:?}");
}
