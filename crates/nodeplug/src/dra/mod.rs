//! Drivers for dynamic resource allocation.

use nodeplug_wire::names;
use nodeplug_wire::proto::dra::{v1, v1beta1};

use crate::{Handler, HandlerError, Plugin, Reason};

/// The plugin type that [`Drivers`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::DRA_PLUGIN;

/// The handler for DRA drivers. It checks their names, versions and endpoints.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Drivers;

impl Handler for Drivers {
    type Instance = ();

    async fn register(&self, plugin: &Plugin) -> Result<(), HandlerError> {
        names::check_driver_name(plugin.name()).map_err(HandlerError::refused)?;
        let known = [v1::VERSION, v1beta1::VERSION];
        if !plugin.versions().iter().any(|version| known.contains(&version.as_str())) {
            return Err(HandlerError::refused(format!(
                "unsupported versions {:?}; list one of {known:?}",
                plugin.versions()
            )));
        }
        crate::plugin::expect_greeting(plugin.dial_endpoint().await?, plugin.endpoint()).await.map(drop)
    }

    async fn deregister(&self, (): (), _: Reason) {}
}
