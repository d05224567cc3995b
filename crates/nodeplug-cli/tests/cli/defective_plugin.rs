//! A plugin with one defect, for the tests of `nodeplug check`: `defective-plugin ROOT DEFECT`.
#![allow(clippy::unwrap_used, reason = "tests")]

use std::path::PathBuf;
use std::time::Duration;

use nodeplug_testkit::Script;
use nodeplug_wire::proto::device::RegisterRequest;
use nodeplug_wire::proto::device::registration_client::RegistrationClient;
use nodeplug_wire::{Connection, is_listening};

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let [_, root, defect] = <[String; 3]>::try_from(Vec::from_iter(std::env::args())).unwrap();
    let stop = nodeplug_wire::signals::termination().unwrap();
    let device = Script::device("example.com/a").devices(1);
    let script = match defect.as_str() {
        "name" => Script::csi("a_b"),
        "versions" => Script::new("CSIPlugin", "a", "2.0.0"),
        "node-info" => Script::csi("a").node_id(""),
        "device-list" => device.with(|script| script.devices[0].health = "healthy".into()),
        "endpoint" => Script::dra("a").endpoint("unix:///a.sock"),
        "authority" => Script::csi("a").with(|script| script.stock_tonic = true),
        "deadlines" => Script::csi("a").with(|script| script.delay = Duration::from_millis(1200)),
        "kubelet-restart" | "dropped-stream" => device,
        _ => Script::csi("a"),
    };
    let announces = ["kubelet-restart", "dropped-stream"].contains(&defect.as_str());
    let dir = PathBuf::from(root).join(if announces {
        "device-plugins"
    } else {
        "plugins_registry"
    });
    let path = dir.join(if defect == "registers" {
        "../a.sock"
    } else {
        "a.sock"
    });
    assert!(
        defect != "kill-9" || !path.exists() || is_listening(&path),
        "address already in use"
    );

    loop {
        let fake = script.clone().serve(&path);
        let file = nodeplug_wire::SocketFile::at(&path).unwrap();
        if announces {
            let request = RegisterRequest {
                version: "v1beta1".into(),
                endpoint: "a.sock".into(),
                resource_name: script.info.name.clone(),
                options: None,
            };
            RegistrationClient::new(Connection::dial(&dir.join("kubelet.sock")).await.unwrap())
                .register(request)
                .await
                .unwrap();
        }
        let rebinds = !["deleted-socket", "kubelet-restart"].contains(&defect.as_str());
        let deleted = async {
            file.displaced().await;
            tokio::time::sleep(Duration::from_millis(100)).await;
            if !rebinds || path.exists() || dir.join(".stay-down").exists() {
                std::future::pending::<()>().await;
            }
        };
        if stop.run_until_cancelled(deleted).await.is_none() {
            return match defect.as_str() {
                "sigterm" => {}
                // It removes by path, and the new instance does not notice.
                "overlap" => drop((
                    std::fs::remove_file(&path),
                    std::fs::write(dir.join(".stay-down"), ""),
                )),
                _ => fake.unlink(),
            };
        }
    }
}
