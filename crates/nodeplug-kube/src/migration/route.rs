//! Determines whether a volume uses its in-tree plugin or CSI on a node, and translates the volume
//! in the CSI case.

use k8s_openapi::api::core::v1::{self as core, PersistentVolume};
use k8s_openapi::api::storage::v1::CSINode;
use serde_json::{Value, json};

use super::controller::{Controller, MigrationState};
use super::node_state::from_k8s_openapi;
use super::plugin::InTreePlugin;
use super::removed::RemovedPlugin;
use super::translate::{TranslateError, find_migratable_plugin, inline_to_csi, volume_to_csi};
use crate::objects::CsiNode;

/// A volume to be routed.
///
/// See [`Route`] for an example.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub enum Volume<'a> {
    /// A PersistentVolume.
    Persistent(&'a PersistentVolume),
    /// A volume in a pod's spec, and the pod's namespace.
    Inline(&'a core::Volume, &'a str),
}

/// How a volume is handled on a node.
///
/// **The volume is still needed in every case.** A controller that drops a volume from its desired
/// state will detach a disk that is in use. That is why this type is not a `Result` or an `Option`:
/// with those, `?`, `ok()` or `filter_map` could silently drop the volume. Treat any variant that
/// you do not recognize like [`NotKnownYet`](Self::NotKnownYet).
///
/// ```
/// use nodeplug_kube::k8s_openapi::api::core::v1::PersistentVolume;
/// use nodeplug_kube::k8s_openapi::api::storage::v1::CSINode;
/// use nodeplug_kube::migration::{Controller, Route, Volume, route};
///
/// fn attach(volume: &PersistentVolume, csinode: Option<&CSINode>) {
///     match route(Volume::Persistent(volume), &Controller::for_release(34), csinode) {
///         Route::NotMigratable | Route::InTree(_) => println!("attach {volume:?}"),
///         Route::Csi(_, translated) => println!("attach {translated:?}"),
///         Route::DriverMissing(plugin, _) => println!("wait for {}", plugin.driver()),
///         Route::Untranslatable(_, error) => println!("leave it unchanged: {error}"),
///         _ => println!("leave it unchanged, and retry later"),
///     }
/// }
/// ```
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
#[must_use = "every route means that the volume is still needed"]
pub enum Route {
    /// The volume's type has no translator. Use the volume unchanged.
    NotMigratable,
    /// Use the volume unchanged, through this in-tree plugin.
    InTree(InTreePlugin),
    /// Use this CSI translation of the volume.
    Csi(InTreePlugin, Box<PersistentVolume>),
    /// The volume must use this CSI translation, but the driver is not installed on the node. Keep
    /// the volume, and never fall back to the in-tree plugin.
    DriverMissing(InTreePlugin, Box<PersistentVolume>),
    /// The route is not known yet. Leave the volume in its current state, whether attached or not,
    /// and retry later.
    NotKnownYet(InTreePlugin),
    /// The volume must use CSI, but it is malformed. Leave it in its current state, and report the
    /// error.
    Untranslatable(InTreePlugin, TranslateError),
    /// The volume's plugin has been removed from the controller's release, so nothing attaches or
    /// mounts the volume. Leave it in its current state, and report the problem.
    Removed(RemovedPlugin),
}

/// Returns the route of a volume on a node. `csinode` is the node's CSINode, or `None` if it has
/// none.
///
/// The decision is made by [`Controller::migration_state`]. See [`Route`] for an example.
pub fn route(volume: Volume<'_>, controller: &Controller, csinode: Option<&CSINode>) -> Route {
    controller.route(volume, csinode.and_then(from_k8s_openapi).as_ref())
}

impl Controller {
    /// Like [`route()`], but takes nodeplug's own [`CsiNode`] type.
    pub fn route(&self, volume: Volume<'_>, csinode: Option<&CsiNode>) -> Route {
        route_with_state(volume, self, |plugin| self.migration_state(plugin, csinode))
    }
}

/// Returns the route of a volume, given a function that returns the migration state of its plugin.
pub(super) fn route_with_state(
    volume: Volume<'_>,
    controller: &Controller,
    migration_state: impl FnOnce(InTreePlugin) -> MigrationState,
) -> Route {
    // Wrap an inline volume, so that its source is a field of `spec` as it is in a PV.
    let object = match volume {
        Volume::Persistent(volume) => json!(volume),
        Volume::Inline(volume, _) => json!({"spec": volume}),
    };
    let Some(plugin) = find_migratable_plugin(&object["spec"]) else {
        return match RemovedPlugin::find_in_sources(&object["spec"]) {
            Some(plugin) if controller.has_removed(plugin) => Route::Removed(plugin),
            _ => Route::NotMigratable,
        };
    };
    let has_driver = match migration_state(plugin) {
        MigrationState::InTree => return Route::InTree(plugin),
        MigrationState::NotKnownYet => return Route::NotKnownYet(plugin),
        MigrationState::Migrated => true,
        MigrationState::DriverMissing => false,
    };
    match translate(plugin, volume, &object) {
        Ok(translated) if has_driver => Route::Csi(plugin, translated),
        Ok(translated) => Route::DriverMissing(plugin, translated),
        Err(error) => Route::Untranslatable(plugin, error),
    }
}

/// Translates `object`, which is the JSON form of `volume`.
fn translate(
    plugin: InTreePlugin,
    volume: Volume<'_>,
    object: &Value,
) -> Result<Box<PersistentVolume>, TranslateError> {
    let translated = match volume {
        Volume::Persistent(_) => volume_to_csi(plugin, object)?,
        Volume::Inline(_, namespace) => {
            inline_to_csi(plugin, &object["spec"], "volume", namespace)?
        }
    };
    serde_json::from_value(translated.into_object())
        .map_err(|error| TranslateError::new("spec", error.to_string()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::migration::{MIGRATED_PLUGINS, Stage};

    const EBS: InTreePlugin = InTreePlugin::AwsEbs;

    fn csinode(migrated_plugins: &str, driver: &str) -> CSINode {
        let node = json!({
            "metadata": {"annotations": {MIGRATED_PLUGINS: migrated_plugins}},
            "spec": {"drivers": [{"name": driver, "nodeID": "n"}]},
        });
        serde_json::from_value(node).unwrap()
    }

    fn route_persistent_volume(spec: &Value, stage: Stage, csinode: Option<&CSINode>) -> Route {
        let volume = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let controller = Controller::for_release(34).with_stage(EBS, stage);
        route(Volume::Persistent(&volume), &controller, csinode)
    }

    #[track_caller]
    fn assert_route(stage: Stage, csinode: Option<CSINode>, expected_variant: &str) {
        let spec = json!({"awsElasticBlockStore": {"volumeID": "vol-1"}});
        let route = route_persistent_volume(&spec, stage, csinode.as_ref());
        assert!(
            format!("{route:?}").starts_with(expected_variant),
            "{route:?}"
        );
    }

    #[test]
    fn when_migration_is_off_the_csinode_is_ignored() {
        let off = Stage::Off;
        assert_route(off, Some(csinode(EBS.name(), EBS.driver())), "InTree");
        assert_route(off, Some(csinode(EBS.name(), "x")), "InTree");
        assert_route(off, Some(csinode("", EBS.driver())), "InTree");
        assert_route(off, Some(csinode("", "x")), "InTree");
        assert_route(off, None, "InTree");
    }

    #[test]
    fn when_migration_is_on_the_annotation_decides() {
        let on = Stage::On;
        assert_route(on, Some(csinode(EBS.name(), EBS.driver())), "Csi");
        assert_route(on, Some(csinode(EBS.name(), "x")), "DriverMissing");
        assert_route(on, Some(csinode("", EBS.driver())), "InTree");
        assert_route(on, Some(csinode("", "x")), "InTree");
        assert_route(on, None, "NotKnownYet");
    }

    #[test]
    fn when_migration_is_complete_only_the_driver_matters() {
        let complete = Stage::Complete;
        assert_route(complete, Some(csinode(EBS.name(), EBS.driver())), "Csi");
        assert_route(complete, Some(csinode(EBS.name(), "x")), "DriverMissing");
        assert_route(complete, Some(csinode("", EBS.driver())), "Csi");
        assert_route(complete, Some(csinode("", "x")), "DriverMissing");
        assert_route(complete, None, "DriverMissing");
    }

    #[test]
    fn a_volume_with_no_translator_is_not_migratable() {
        let spec = json!({"hostPath": {"path": "/"}});
        assert_eq!(
            route_persistent_volume(&spec, Stage::Complete, None),
            Route::NotMigratable
        );
    }

    #[test]
    fn a_volume_gets_the_removed_route_only_in_releases_without_its_plugin() {
        let spec = json!({"rbd": {"image": "a", "monitors": []}});
        let volume = serde_json::from_value(json!({"metadata": {}, "spec": spec})).unwrap();
        let route_in_release = |minor| {
            route(
                Volume::Persistent(&volume),
                &Controller::for_release(minor),
                None,
            )
        };

        assert_eq!(route_in_release(30), Route::NotMigratable);
        assert_eq!(route_in_release(31), Route::Removed(RemovedPlugin::Rbd));
    }

    #[test]
    fn cinder_is_migrated_by_default_from_1_21() {
        let stage = |minor| Controller::for_release(minor).stage(InTreePlugin::Cinder);
        assert_eq!([20, 21].map(stage), [Stage::Off, Stage::On]);
    }

    #[test]
    fn a_malformed_volume_is_untranslatable() {
        let spec = json!({"awsElasticBlockStore": {"volumeID": "aws://a/b"}});
        let route = route_persistent_volume(&spec, Stage::Complete, None);
        assert!(matches!(route, Route::Untranslatable(EBS, _)), "{route:?}");
    }

    #[test]
    fn an_inline_volume_is_translated_to_a_persistent_volume() {
        let inline = json!({"name": "v", "azureFile": {"secretName": "s", "shareName": "f"}});
        let inline = serde_json::from_value(inline).unwrap();
        let controller = Controller::for_release(34);

        let route = route(Volume::Inline(&inline, "shop"), &controller, None);

        let Route::DriverMissing(_, volume) = route else {
            panic!("{route:?}");
        };
        let csi = volume.spec.unwrap().csi.unwrap();
        assert_eq!(csi.volume_handle, "#s#f#v#shop");
    }
}
