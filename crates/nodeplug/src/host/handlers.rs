//! Finds the handler for a plugin's type.

use std::collections::BTreeMap;
use std::future::ready;
use std::sync::Arc;

use super::erased::{AnyHandler, AnyInstance, HandlerFuture};
use crate::handler::Handler;
use crate::model::HandlerError;
use crate::plugin::Plugin;

/// The handlers of a host, by plugin type.
#[derive(Default)]
pub(super) struct Handlers(BTreeMap<String, Arc<dyn AnyHandler>>);

impl Handlers {
    pub(super) fn insert(&mut self, plugin_type: String, handler: impl Handler) {
        self.0.insert(plugin_type, Arc::new(handler));
    }

    /// Registers a plugin with the handler for its type, or refuses the plugin if there is no
    /// handler.
    pub(super) fn register(&self, plugin: Plugin) -> HandlerFuture<'static, Box<dyn AnyInstance>> {
        if let Some(handler) = self.0.get(plugin.kind()) {
            return Arc::clone(handler).register(plugin);
        }

        let known: Vec<_> = self.0.keys().map(String::as_str).collect();
        let reason = format!(
            "unknown plugin type {:?}; this host supports {}",
            plugin.kind(),
            known.join(", ")
        );
        Box::pin(ready(Err(HandlerError::refused(reason))))
    }
}
