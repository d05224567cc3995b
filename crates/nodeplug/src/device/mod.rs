//! Device plugins.

use nodeplug_wire::names;
use nodeplug_wire::proto::device::VERSION;

use crate::{Handler, HandlerError, Plugin, Reason};

/// The plugin type that [`Manager`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::DEVICE_PLUGIN;

/// The handler for device plugins. It checks their names, versions and endpoints.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Manager;

impl Handler for Manager {
    type Instance = ();

    async fn register(&self, plugin: &Plugin) -> Result<(), HandlerError> {
        names::check_resource_name(plugin.name()).map_err(HandlerError::refused)?;
        if !plugin.versions().iter().any(|version| version == VERSION) {
            return Err(HandlerError::refused(format!(
                "unsupported versions {:?}; list {VERSION:?}",
                plugin.versions()
            )));
        }
        crate::plugin::expect_greeting(plugin.dial_endpoint().await?, plugin.endpoint()).await.map(drop)
    }

    async fn deregister(&self, (): (), _: Reason) {}
}
