//! The PodResources API. The lab's tests compare its replies with the kubelet's.

use std::os::unix::net::UnixListener;

use nodeplug_testkit::eventually_async;
use nodeplug_wire::proto::pod_resources::SOCKET;

use crate::fixture::World;

#[tokio::test]
async fn another_programs_socket_is_left_alone_with_a_warning() {
    let mut world = World::new().await;
    let socket = world.path(SOCKET);
    eventually_async("the socket is served", || {
        nodeplug_wire::is_listening(&socket)
    })
    .await;
    world.stop().await;
    std::fs::remove_file(&socket).unwrap();
    let _other = UnixListener::bind(&socket).unwrap();

    world.start();

    eventually_async("the node warns", || {
        world
            .node
            .warnings()
            .iter()
            .any(|it| it.contains("another program is serving it"))
    })
    .await;
}
