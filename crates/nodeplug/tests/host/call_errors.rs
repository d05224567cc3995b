//! Callers of each built-in handler can distinguish a timeout, a refusal and an absent plugin.

use std::error::Error;
use std::time::Duration;

use nodeplug::{CallError, ErrorKind, HandlerError, State, device, dra};
use nodeplug_testkit::{FakePlugin, Script};
use tonic::Status;

use crate::fixture::Node;

const DRIVER: &str = "driver.example.com";
const GPU: &str = "example.com/gpu";
const SOCKET: &str = "registry/s";

async fn node_with_plugin(script: Script) -> (Node, FakePlugin) {
    let node = Node::running().await;
    let fake = script.serve(node.path(SOCKET));
    node.wait_for_state(SOCKET, State::Registered).await;
    (node, fake)
}

fn make_method_fail(fake: &FakePlugin, method: &'static str) {
    fake.edit(|script| {
        script.failing.insert(method, Status::internal("no luck"));
    });
}

/// Makes `method` hang and runs `call`. Once the plugin has received the call, advances the clock
/// past the deadline.
async fn run_past_deadline<T>(
    fake: &FakePlugin,
    method: &'static str,
    deadline: Duration,
    call: impl Future<Output = T>,
) -> T {
    fake.edit(|script| {
        script.hanging.insert(method);
        script.calls.clear();
    });
    let skip_past_deadline = async {
        fake.wait_until(|script| script.calls.contains(&method))
            .await;
        tokio::time::pause();
        tokio::time::advance(deadline + Duration::from_secs(1)).await;
        tokio::time::resume();
    };
    let (result, ()) = tokio::join!(call, skip_past_deadline);
    result
}

async fn crash_and_wait(node: &Node, fake: FakePlugin) {
    drop(fake);
    node.wait_for_state(SOCKET, State::Unreachable).await;
}

mod csi_refresh_limit {
    use super::*;

    fn call_error_kind(error: &HandlerError) -> Option<ErrorKind> {
        let call = error.get_ref().downcast_ref::<CallError>()?;
        Some(call.kind())
    }

    #[tokio::test]
    async fn a_hang_is_a_timeout() {
        let (node, fake) = node_with_plugin(Script::csi(DRIVER)).await;
        let call = node.csi.refresh_limit(DRIVER);
        let result = run_past_deadline(&fake, "NodeGetInfo", Duration::from_secs(120), call).await;
        assert_eq!(
            call_error_kind(&result.unwrap_err()),
            Some(ErrorKind::TimedOut)
        );
    }

    #[tokio::test]
    async fn an_error_status_is_a_refusal() {
        let (node, fake) = node_with_plugin(Script::csi(DRIVER)).await;
        make_method_fail(&fake, "NodeGetInfo");
        let error = node.csi.refresh_limit(DRIVER).await.unwrap_err();
        assert_eq!(call_error_kind(&error), Some(ErrorKind::Refused));
    }

    #[tokio::test]
    async fn a_crashed_driver_is_absent() {
        let (node, fake) = node_with_plugin(Script::csi(DRIVER)).await;
        crash_and_wait(&node, fake).await;
        let error = node.csi.refresh_limit(DRIVER).await.unwrap_err();
        assert_eq!(call_error_kind(&error), Some(ErrorKind::Absent));
    }

    #[tokio::test]
    async fn an_invalid_reply_is_not_a_call_error() {
        let (node, fake) = node_with_plugin(Script::csi(DRIVER)).await;
        fake.edit(|script| script.node_info.node_id.clear());
        let error = node.csi.refresh_limit(DRIVER).await.unwrap_err();
        assert_eq!(call_error_kind(&error), None);
    }
}

mod dra_driver {
    use super::*;

    fn claims() -> [dra::Claim; 1] {
        [dra::Claim::new("default", "claim", "uid")]
    }

    #[tokio::test]
    async fn a_hang_is_a_timeout() {
        let (node, fake) = node_with_plugin(Script::dra(DRIVER)).await;
        let driver = node.dra.get(DRIVER).unwrap();
        let call = async { driver.prepare(&claims()).await };
        let result =
            run_past_deadline(&fake, "NodePrepareResources", Duration::from_secs(45), call).await;
        assert_eq!(result.unwrap_err().kind(), ErrorKind::TimedOut);
    }

    #[tokio::test]
    async fn an_error_status_is_a_refusal() {
        let (node, fake) = node_with_plugin(Script::dra(DRIVER)).await;
        make_method_fail(&fake, "NodeUnprepareResources");
        let driver = node.dra.get(DRIVER).unwrap();
        let error = driver.unprepare(&claims()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Refused);
    }

    #[tokio::test]
    async fn a_driver_that_crashed_after_the_lookup_is_absent() {
        let (node, fake) = node_with_plugin(Script::dra(DRIVER)).await;
        let driver = node.dra.get(DRIVER).unwrap();
        crash_and_wait(&node, fake).await;
        let error = driver.prepare(&claims()).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Absent);
    }

    #[tokio::test]
    async fn a_refused_claim_and_an_omitted_claim_have_different_error_kinds() {
        let (node, _fake) = node_with_plugin(Script::dra(DRIVER)).await;
        let claims = ["bad", "forgotten"].map(|name| dra::Claim::new("default", name, name));

        let results = node.dra.prepare(DRIVER, &claims).await.unwrap();

        let kinds = results.into_iter().map(|result| result.unwrap_err().kind());
        assert_eq!(
            Vec::from_iter(kinds),
            [ErrorKind::Refused, ErrorKind::Broken]
        );
    }

    #[tokio::test]
    async fn a_failed_call_by_name_keeps_its_error_kind_and_names_the_driver_and_method() {
        let (node, fake) = node_with_plugin(Script::dra(DRIVER)).await;
        make_method_fail(&fake, "NodePrepareResources");
        make_method_fail(&fake, "NodeUnprepareResources");

        let prepare = node.dra.prepare(DRIVER, &claims()).await.unwrap_err();
        let unprepare = node.dra.unprepare(DRIVER, &claims()).await.unwrap_err();
        for (error, method) in [
            (prepare, "NodePrepareResources"),
            (unprepare, "NodeUnprepareResources"),
        ] {
            assert_eq!(error.kind(), ErrorKind::Refused);
            assert_eq!(
                nodeplug_util::text::with_causes(&error),
                format!(
                    "a call to the DRA driver {DRIVER} failed: {method} failed: Internal: no luck"
                )
            );
        }
    }
}

mod device_allocation {
    use super::*;

    fn unwrap_call_error_kind(error: &device::Error) -> ErrorKind {
        let device::Error::Call {
            resource, source, ..
        } = error
        else {
            panic!("{error:?}");
        };
        assert_eq!(resource, GPU);
        assert_eq!(error.kind(), source.kind());
        source.kind()
    }

    async fn node_with_a_device() -> (Node, FakePlugin) {
        let (node, fake) = node_with_plugin(Script::device(GPU).devices(1)).await;
        node.devices.wait_for(GPU).await;
        (node, fake)
    }

    #[tokio::test]
    async fn a_hang_is_a_timeout() {
        let (node, fake) = node_with_a_device().await;
        let call = node
            .devices
            .allocate_with(device::Request::new(GPU, "a", 1));
        let result = run_past_deadline(&fake, "Allocate", Duration::from_secs(30), call).await;
        assert_eq!(
            unwrap_call_error_kind(&result.unwrap_err()),
            ErrorKind::TimedOut
        );
    }

    #[tokio::test]
    async fn an_error_status_is_a_refusal() {
        let (node, fake) = node_with_a_device().await;
        make_method_fail(&fake, "Allocate");
        let result = node
            .devices
            .allocate_with(device::Request::new(GPU, "a", 1))
            .await;
        assert_eq!(
            unwrap_call_error_kind(&result.unwrap_err()),
            ErrorKind::Refused
        );
    }

    #[tokio::test]
    async fn a_crashed_plugin_is_offline() {
        let (node, fake) = node_with_a_device().await;
        crash_and_wait(&node, fake).await;
        let result = node
            .devices
            .allocate_with(device::Request::new(GPU, "a", 1))
            .await;
        assert!(
            matches!(result, Err(device::Error::Offline(_))),
            "{result:?}"
        );
    }

    #[tokio::test]
    async fn the_error_chain_contains_the_cause_once() {
        let (node, fake) = node_with_a_device().await;
        make_method_fail(&fake, "Allocate");
        let result = node
            .devices
            .allocate_with(device::Request::new(GPU, "a", 1))
            .await;

        let error = result.unwrap_err();
        let chain = std::iter::successors(Some(&error as &dyn Error), |&error| error.source());
        assert_eq!(
            chain.map(ToString::to_string).collect::<Vec<_>>(),
            [
                "a call to the plugin of example.com/gpu failed, so the devices stay free",
                "Allocate failed: Internal: no luck",
            ]
        );
    }

    #[tokio::test]
    async fn a_refusal_is_retryable_only_if_its_code_is_transient() {
        let (node, fake) = node_with_a_device().await;
        for (status, should_retry) in [
            (Status::internal("no luck"), false),
            (Status::unavailable("warming up"), true),
        ] {
            fake.edit(|script| {
                script.failing.insert("Allocate", status);
            });

            let error = node.devices.allocate(GPU, "a", 1).await.unwrap_err();

            assert_eq!(unwrap_call_error_kind(&error), ErrorKind::Refused);
            assert_eq!(error.should_retry(), should_retry, "{error:?}");
        }
    }

    #[tokio::test]
    async fn a_request_that_fails_before_calling_the_plugin_has_an_error_kind() {
        let (node, _fake) = node_with_a_device().await;
        node.devices.allocate(GPU, "a", 1).await.unwrap();

        for (resource, owner, count, kind, should_retry) in [
            (GPU, "b", 0, ErrorKind::Invalid, false),
            (GPU, "a", 2, ErrorKind::Conflict, false),
            (GPU, "b", 1, ErrorKind::Exhausted, true),
            ("example.com/other", "b", 1, ErrorKind::Absent, true),
        ] {
            let error = node
                .devices
                .allocate(resource, owner, count)
                .await
                .unwrap_err();
            assert_eq!((error.kind(), error.should_retry()), (kind, should_retry));
        }
    }
}

mod host_builder {
    use nodeplug::Host;

    use super::*;

    #[tokio::test]
    async fn a_directory_that_another_host_uses_is_a_retryable_error() {
        let node = Node::stopped();
        std::fs::create_dir_all(node.path("taken")).unwrap();
        let _other_host = Script::device(GPU).serve(node.path("taken/kubelet.sock"));

        let builder = Host::builder(node.path("registry")).device_plugin_dir(node.path("taken"));
        let error = builder.build().unwrap_err();

        assert_eq!(
            (error.kind(), error.should_retry()),
            (ErrorKind::InUse, true)
        );
    }

    #[test]
    fn a_directory_that_cannot_be_created_is_a_permanent_error() {
        let node = Node::stopped();
        std::fs::write(node.path("file"), "").unwrap();

        let error = Host::builder(node.path("file/registry"))
            .build()
            .unwrap_err();

        assert_eq!(
            (error.kind(), error.should_retry()),
            (ErrorKind::Disk, false)
        );
    }
}
