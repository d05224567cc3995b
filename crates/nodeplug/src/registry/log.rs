//! Logs each change to the registry.
//!
//! A broken plugin is retried indefinitely. To keep it from filling the log, this module logs only
//! changes, and not every attempt. A plugin that keeps changing is rate-limited by [`may_log`].

use std::collections::HashMap;

use nodeplug_util::text::printable;
use tracing::{debug, info, warn};

use super::status::PluginStatus;
use crate::model::{Generation, State};
use crate::runtime::may_log;

/// The maximum number of distinct errors logged for a plugin in one state. A limit is needed
/// because an error that contains a time or a counter is different on every attempt.
const MAX_LOGGED_ERRORS: usize = 8;

/// Remembers what has been logged, so that it is not logged again.
#[derive(Debug, Default)]
pub(super) struct Log {
    /// The errors logged for each plugin in its current state. A broken plugin can alternate
    /// between several errors.
    logged_errors: HashMap<Generation, Vec<String>>,
}

impl Log {
    /// Logs a plugin if it is new, if its state or active flag differs from `before`, or if it has
    /// a new error.
    pub(super) fn log_update(&mut self, before: Option<&PluginStatus>, plugin: &PluginStatus) {
        let is_new_state = match before {
            Some(before) => before.state != plugin.state || before.active != plugin.active,
            None => true,
        };
        if is_new_state {
            self.logged_errors.remove(&plugin.generation);
        }

        let is_new_error = self.remember_error(plugin);
        if is_new_state || is_new_error {
            log_state(plugin);
        }
    }

    pub(super) fn log_upgrade(&self, plugin: &PluginStatus) {
        if may_log_plugin(plugin) {
            info!(r#type = plugin.kind(), name = plugin.name(), "upgraded");
        }
    }

    pub(super) fn log_removal(&mut self, plugin: &PluginStatus) {
        self.logged_errors.remove(&plugin.generation);

        let path = printable_path(plugin);
        if plugin.name.is_none() || !plugin.has_been_tried() {
            debug!(path, "removed");
        } else if may_log_plugin(plugin) {
            let kind = plugin.kind();
            info!(r#type = kind, name = plugin.name(), path, "removed");
        }
    }

    /// Logs the warnings that are not in `before`.
    pub(super) fn log_new_warnings(&self, before: &[String], warnings: &[String]) {
        for warning in warnings {
            if !before.contains(warning) && may_log("discovery") {
                warn!("{warning}");
            }
        }
    }

    /// Records the plugin's error, and returns whether the error should be logged.
    fn remember_error(&mut self, plugin: &PluginStatus) -> bool {
        let Some(error) = &plugin.error else {
            return false;
        };
        let logged = self.logged_errors.entry(plugin.generation).or_default();
        if logged.len() >= MAX_LOGGED_ERRORS || logged.contains(error) {
            return false;
        }
        logged.push(error.clone());
        true
    }
}

fn log_state(plugin: &PluginStatus) {
    let kind = plugin.kind();
    let name = plugin.name();
    let path = printable_path(plugin);
    let state = plugin.state;
    match (state, plugin.error()) {
        (State::Pending, None) => debug!(path, "found"),
        _ if !may_log_plugin(plugin) => {}
        (State::Ignored, reason) => info!(path, reason, "{state}"),
        (_, Some(error)) => warn!(r#type = kind, name, path, error, "{state}"),
        (_, None) => info!(r#type = kind, name, path, active = plugin.active, "{state}"),
    }
}

fn may_log_plugin(plugin: &PluginStatus) -> bool {
    match plugin.name() {
        Some(name) => may_log(name),
        None => may_log(&printable_path(plugin)),
    }
}

fn printable_path(plugin: &PluginStatus) -> String {
    printable(&plugin.path.to_string_lossy())
}
