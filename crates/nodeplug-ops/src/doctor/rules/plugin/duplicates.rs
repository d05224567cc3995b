//! Finds responding sockets that report the same plugin name.
//!
//! Code: `duplicate-name`.

use std::collections::BTreeMap;

use super::RespondingPlugin;
use crate::doctor::report::Report;

pub(crate) fn check(plugins: &[RespondingPlugin], report: &mut Report) {
    // The kubelet has a handler for each type, so plugins of different types may share a name.
    let mut sockets_by_name = BTreeMap::<_, Vec<String>>::new();
    for plugin in plugins {
        let key = (&plugin.plugin_type, &plugin.name);
        let socket = plugin.socket.display().to_string();
        sockets_by_name.entry(key).or_default().push(socket);
    }

    for ((_, name), mut sockets) in sockets_by_name {
        if sockets.len() == 1 {
            continue;
        }
        sockets.sort();
        let message = format!(
            "several sockets use this plugin name: {}. Unless the plugin is a DRA driver, the \
             kubelet may deregister it when any one of them is removed",
            sockets.join(", ")
        );
        let fix = "Unless an update is in progress, stop all instances but one, and then restart \
                   that one.";
        report.add_warning("duplicate-name", name, message, fix);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_is_a_duplicate_only_within_one_type() {
        let plugin = |plugin_type: &str, name: &str| RespondingPlugin {
            plugin_type: plugin_type.into(),
            name: name.into(),
            ..RespondingPlugin::default()
        };
        let plugins = [
            plugin("CSIPlugin", "a"),
            plugin("DRAPlugin", "a"),
            plugin("CSIPlugin", "b"),
            plugin("CSIPlugin", "b"),
        ];

        let mut report = Report::default();
        check(&plugins, &mut report);
        assert_eq!(report.finding_summaries(), ["duplicate-name b"]);
    }
}
