use k8s_openapi::api::core::v1::{self as core, PersistentVolume};
use k8s_openapi::api::storage::v1::CSINode;
use serde_json::{Value, json};

use super::translate::{inline_to_csi, plugin_of, volume_to_csi};
use super::{Controller, InTreePlugin, Standing, TranslateError};

/// A volume to be routed.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Volume<'a> {
    /// A PersistentVolume.
    Persistent(&'a PersistentVolume),
    /// A volume in a pod's spec, and the pod's namespace.
    Inline(&'a core::Volume, &'a str),
}

/// Which way a volume goes on a node.
///
/// **In every case the volume is still wanted.** This is no `Result` and yields no `Option`, so that `?`, `ok()` and
/// `filter_map` cannot drop a volume: a controller that skips one detaches a disk in use. Treat a variant that you do
/// not know like [`NotKnownYet`](Self::NotKnownYet).
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[must_use = "every route means that the volume is still wanted"]
pub enum Route {
    /// No translator knows it. Use it as it is.
    NotMigratable,
    /// Use it as it is, through this plugin.
    InTree(InTreePlugin),
    /// Use this translation of it.
    Csi(InTreePlugin, Box<PersistentVolume>),
    /// It belongs to CSI, as this translation, but the node lacks the driver. Keep it, and never fall back to in-tree.
    DriverMissing(InTreePlugin, Box<PersistentVolume>),
    /// Leave it as it stands, attached or not, and ask again.
    NotKnownYet(InTreePlugin),
    /// It belongs to CSI, but is malformed. Leave it as it stands, and report this.
    Untranslatable(InTreePlugin, TranslateError),
}

/// Routes a volume on the node with this CSINode, or with none. See [`Controller::standing`].
pub fn route(volume: Volume<'_>, controller: &Controller, csinode: Option<&CSINode>) -> Route {
    route_by(volume, |plugin| controller.standing(plugin, csinode))
}

pub(super) fn route_by(
    volume: Volume<'_>,
    standing: impl FnOnce(InTreePlugin) -> Standing,
) -> Route {
    let json = match volume {
        Volume::Persistent(volume) => json!(volume),
        Volume::Inline(volume, _) => json!({"spec": volume}),
    };
    let Some(plugin) = plugin_of(&json["spec"]) else {
        return Route::NotMigratable;
    };
    let route = match standing(plugin) {
        Standing::InTree => return Route::InTree(plugin),
        Standing::NotKnownYet => return Route::NotKnownYet(plugin),
        Standing::Migrated => Route::Csi,
        Standing::DriverMissing => Route::DriverMissing,
    };
    let translated = match volume {
        Volume::Persistent(_) => volume_to_csi(plugin, &json),
        Volume::Inline(_, namespace) => inline_to_csi(plugin, &json["spec"], "volume", namespace),
    };
    match translated.and_then(|translated| typed(translated.into_object())) {
        Ok(volume) => route(plugin, volume),
        Err(error) => Route::Untranslatable(plugin, error),
    }
}

fn typed(volume: Value) -> Result<Box<PersistentVolume>, TranslateError> {
    serde_json::from_value(volume).map_err(|error| TranslateError::new("spec", error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::super::{MIGRATED_PLUGINS, Stage};
    use super::*;

    const EBS: InTreePlugin = InTreePlugin::AwsEbs;

    fn route_of(source: Value, stage: Stage, node: Option<(&str, &str)>) -> Route {
        let csinode = node.map(|(listed, driver)| {
            let node = json!({"metadata": {"annotations": {MIGRATED_PLUGINS: listed}}, "spec": {"drivers": [{"name": driver, "nodeID": "n"}]}});
            serde_json::from_value(node).unwrap()
        });
        let volume = serde_json::from_value(json!({"metadata": {}, "spec": source})).unwrap();
        route(
            Volume::Persistent(&volume),
            &Controller::of_release(34).with(EBS, stage),
            csinode.as_ref(),
        )
    }

    #[test]
    fn the_table_holds() {
        let nodes = [
            Some((EBS.name(), EBS.driver())),
            Some((EBS.name(), "x")),
            Some(("", EBS.driver())),
            Some(("", "x")),
            None,
        ];
        for (stage, expected) in [
            (Stage::Off, ["InTree"; 5]),
            (
                Stage::On,
                ["Csi", "DriverMissing", "InTree", "InTree", "NotKnownYet"],
            ),
            (
                Stage::Complete,
                [
                    "Csi",
                    "DriverMissing",
                    "Csi",
                    "DriverMissing",
                    "DriverMissing",
                ],
            ),
        ] {
            for (node, expected) in nodes.into_iter().zip(expected) {
                let route = route_of(
                    json!({"awsElasticBlockStore": {"volumeID": "vol-1"}}),
                    stage,
                    node,
                );
                assert!(
                    format!("{route:?}").starts_with(expected),
                    "{stage:?} {node:?}: {route:?}"
                );
            }
        }
    }

    #[test]
    fn other_volumes_are_never_dropped() {
        assert_eq!(
            route_of(json!({"hostPath": {"path": "/"}}), Stage::Complete, None),
            Route::NotMigratable
        );
        let malformed = route_of(
            json!({"awsElasticBlockStore": {"volumeID": "aws://a/b"}}),
            Stage::Complete,
            None,
        );
        assert!(matches!(malformed, Route::Untranslatable(EBS, _)));
    }

    #[test]
    fn an_inline_volume_comes_back_as_a_persistent_one() {
        let volume = serde_json::from_value(
            json!({"name": "v", "azureFile": {"secretName": "s", "shareName": "f"}}),
        )
        .unwrap();
        let Route::DriverMissing(_, volume) = route(
            Volume::Inline(&volume, "shop"),
            &Controller::of_release(34),
            None,
        ) else {
            panic!()
        };
        assert_eq!(
            volume.spec.unwrap().csi.unwrap().volume_handle,
            "#s#f#v#shop"
        );
    }
}
