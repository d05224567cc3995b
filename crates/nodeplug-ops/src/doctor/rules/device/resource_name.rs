//! Determines the resource name of a device plugin that registers through `kubelet.sock`.
//!
//! The plugin sends its resource name only to the kubelet, so `doctor` cannot ask for it. However,
//! the kubelet's checkpoint lists the known resources, and most plugins name their socket after
//! their resource.

use std::collections::BTreeSet;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use nodeplug_wire::proto::registration::DEVICE_PLUGIN;

use crate::doctor::facts::host::HostFacts;
use crate::doctor::rules::plugin::RespondingPlugin;

/// Renames each device plugin that is still named after its socket, if its resource can be
/// determined.
pub(crate) fn resolve(plugins: &mut [RespondingPlugin], host: &HostFacts) {
    let mut resources: BTreeSet<&str> = host.devices.keys().map(String::as_str).collect();
    for plugin in plugins
        .iter_mut()
        .filter(|plugin| plugin.has_unknown_resource())
    {
        let hosted = host
            .hosted
            .iter()
            .flatten()
            .find(|row| row.path == plugin.socket);
        let reported_name = hosted.and_then(|row| row.name.as_deref());
        if let Some(resource) = reported_name.or(match_socket_name(&plugin.name, &resources)) {
            plugin.name = resource.to_owned();
        }
    }

    // The kubelet has a resource for each plugin that it is connected to. If exactly one plugin and
    // one resource are unmatched, they belong together.
    for plugin in plugins
        .iter()
        .filter(|plugin| plugin.plugin_type == DEVICE_PLUGIN)
    {
        resources.remove(plugin.name.as_str());
    }
    let mut unnamed = plugins
        .iter_mut()
        .filter(|plugin| plugin.has_unknown_resource() && plugin.is_used_by_kubelet == Some(true));
    if let (Some(plugin), None) = (unnamed.next(), unnamed.next())
        && let [resource] = Vec::from_iter(resources)[..]
    {
        plugin.name = resource.to_owned();
    }
}

/// Returns the resource that a socket is named after, if exactly one matches.
fn match_socket_name<'a>(socket: &str, resources: &BTreeSet<&'a str>) -> Option<&'a str> {
    let stem = socket.strip_suffix(".sock").unwrap_or(socket);
    let socket_words = words(stem);

    let matches_full_name = |resource: &&str| {
        // generic-device-plugin puts the resource name into the socket's name in base64.
        socket_words.ends_with(&words(resource))
            || stem.contains(&format!("-{}-", STANDARD.encode(resource)))
    };
    // Matches `nvidia-gpu.sock` to `nvidia.com/gpu`, for example.
    let matches_vendor_and_name = |resource: &&str| {
        let (domain, name) = resource.split_once('/').unwrap_or_default();
        let Some(before_name) = socket_words.strip_suffix(&words(name)[..]) else {
            return false;
        };
        !before_name.is_empty() && before_name.iter().all(|word| words(domain).contains(word))
    };

    let full_name_matches = Vec::from_iter(resources.iter().copied().filter(matches_full_name));
    let vendor_matches = Vec::from_iter(resources.iter().copied().filter(matches_vendor_and_name));
    match (&full_name_matches[..], &vendor_matches[..]) {
        ([resource], _) | ([], [resource]) => Some(resource),
        _ => None,
    }
}

fn words(text: &str) -> Vec<&str> {
    text.split(|c: char| !c.is_ascii_alphanumeric()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the names of the plugins with these sockets, when the kubelet is connected to all of
    /// them.
    fn resolved_names(sockets: &[&str], resources: &[&str]) -> Vec<String> {
        let plugin = |socket: &&str| RespondingPlugin {
            plugin_type: DEVICE_PLUGIN.into(),
            socket: socket.into(),
            name: socket.to_string(),
            is_used_by_kubelet: Some(true),
            ..RespondingPlugin::default()
        };
        let mut plugins: Vec<_> = sockets.iter().map(plugin).collect();
        let host = HostFacts {
            devices: resources
                .iter()
                .map(|name| (name.to_string(), [].into()))
                .collect(),
            ..HostFacts::default()
        };

        resolve(&mut plugins, &host);
        plugins.into_iter().map(|plugin| plugin.name).collect()
    }

    #[test]
    fn a_socket_may_spell_its_resource_in_several_ways() {
        let resources = [
            "amd.com/gpu",
            "nvidia.com/gpu",
            "squat.ai/null",
            "a.com/other",
        ];
        let sockets = [
            "amd.com_gpu",
            "nvidia-gpu.sock",
            "gdp-c3F1YXQuYWkvbnVsbA==-17.sock",
        ];
        assert_eq!(resolved_names(&sockets, &resources), resources[..3]);
    }

    #[test]
    fn the_only_unmatched_plugin_gets_the_only_unmatched_resource() {
        let resources = ["a.com/x", "b.com/y"];
        assert_eq!(
            resolved_names(&["a-x.sock", "p.sock"], &resources),
            resources
        );
    }

    #[test]
    fn a_plugin_with_an_ambiguous_resource_keeps_its_socket_name() {
        assert_eq!(
            resolved_names(&["gpu.sock"], &["a.com/gpu", "b.com/gpu"]),
            ["gpu.sock"]
        );
        assert_eq!(
            resolved_names(&["p.sock", "q.sock"], &["a.com/x"]),
            ["p.sock", "q.sock"]
        );
    }
}
