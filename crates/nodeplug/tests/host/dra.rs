use nodeplug::State;
use nodeplug::dra::{Claim, Error};
use nodeplug_testkit::Script;

use crate::fixture::Node;

#[tokio::test]
async fn calls_use_the_first_known_version_and_the_newest_reachable_instance() {
    let node = Node::running().await;
    // The fakes serve only v1beta1.
    let script = || {
        Script::dra("d").with(|script| {
            script.info.supported_versions = ["v9", "v1beta1.DRAPlugin", "v1.DRAPlugin"]
                .map(Into::into)
                .into()
        })
    };
    let old = script().serve(node.path("registry/a"));
    node.expect_state("registry/a", State::Registered).await;
    let new = script().serve(node.path("registry/b"));
    node.expect_state("registry/b", State::Registered).await;

    let claims = ["good", "bad", "forgotten"].map(|name| Claim::new("default", name, name));
    let results = node.dra.prepare("d", &claims).await.unwrap();
    let errors: Vec<_> = results
        .into_iter()
        .map(|result| {
            result
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default()
        })
        .collect();
    assert_eq!(
        errors,
        [
            "",
            "no such device",
            "the driver's reply has no entry for this claim"
        ]
    );
    assert_eq!(
        [&old, &new].map(|fake| fake.calls("NodePrepareResources")),
        [0, 1]
    );

    drop(new);
    nodeplug_testkit::eventually_async("the older is active", || {
        node.registry().snapshot().plugins()[0].is_active()
    })
    .await;
    node.dra.unprepare("d", &claims).await.unwrap();
    assert_eq!(old.calls("NodeUnprepareResources"), 1);
    assert!(matches!(
        node.dra.prepare("other", &claims).await,
        Err(Error::NoDriver(_))
    ));
}
