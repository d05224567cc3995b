//! Removes what could be secret from the saved facts, and keeps what the rules need.

use std::collections::{BTreeSet, HashSet};

use serde::Deserialize;
use serde_json::{Value, json};

use super::SavedFacts;
use crate::doctor::facts::controller::may_be_controller;
use crate::doctor::facts::objects::{DeviceClass, PodSpec};
use crate::doctor::facts::{Log, PluginSpec};

/// The fields whose text a user chooses freely, and that no rule reads. `args` is replaced instead.
const REMOVED_FIELDS: [&str; 8] = [
    "env",
    "command",
    "volumeAttributes",
    "options",
    "mountOptions",
    "attachmentMetadata",
    "repository",
    "volumeClaimTemplate",
];
/// The prefixes of the annotations that the rules read.
const KEPT_ANNOTATIONS: [&str; 6] = [
    "pv.kubernetes.io/",
    "volume.kubernetes.io/selected-node",
    "volume.beta.kubernetes.io/storage-class",
    "storageclass.kubernetes.io/is-default-class",
    "storageclass.beta.kubernetes.io/is-default-class",
    "storage.alpha.kubernetes.io/migrated-plugins",
];

pub(super) fn redact(facts: &mut SavedFacts) {
    let names = plugin_names(facts);
    let mut plugin_pods = HashSet::new();
    for object in facts.objects.values_mut().flatten() {
        let metadata = &object["metadata"];
        let name = format!(
            "{}/{}",
            metadata["namespace"].as_str().unwrap_or_default(),
            metadata["name"].as_str().unwrap_or_default()
        );
        let path = if object["spec"]["template"].is_object() {
            "/spec/template/spec"
        } else {
            "/spec"
        };
        if object
            .pointer_mut(path)
            .is_some_and(|spec| replace_arguments(spec, &names))
        {
            plugin_pods.insert(name);
        }
        remove_fields(object);
    }
    for (key, text) in &mut facts.logs {
        let is_plugin = key
            .rsplit_once('/')
            .is_some_and(|(pod, _)| plugin_pods.contains(pod));
        let log = Log::new(std::mem::take(text));
        *text = if is_plugin {
            log.lines_that_rules_read(&names)
        } else {
            log.volume_error_line().unwrap_or_default().to_owned()
        };
    }
}

/// Returns the names of the drivers, provisioners and device resources that the objects mention.
fn plugin_names(facts: &SavedFacts) -> BTreeSet<String> {
    fn collect(value: &Value, names: &mut BTreeSet<String>) {
        value
            .as_array()
            .into_iter()
            .flatten()
            .for_each(|item| collect(item, names));
        for (key, field) in value.as_object().into_iter().flatten() {
            match (key.as_str(), field) {
                ("driver" | "provisioner" | "attacher", Value::String(name)) => {
                    names.extend([name.clone()])
                }
                ("drivers", Value::Array(drivers)) => names.extend(
                    drivers
                        .iter()
                        .filter_map(|it| it["name"].as_str().map(String::from)),
                ),
                ("capacity" | "limits", Value::Object(resources)) => {
                    for (name, (_, last_part)) in resources
                        .keys()
                        .filter_map(|it| Some((it, it.split_once('/')?)))
                    {
                        names.extend([name.clone(), format!("name:{last_part}")]);
                    }
                }
                _ => collect(field, names),
            }
        }
    }

    let mut names = BTreeSet::new();
    facts
        .objects
        .values()
        .flatten()
        .for_each(|object| collect(object, &mut names));
    let objects = |resource: &str| facts.objects.get(resource).into_iter().flatten();
    names.extend(
        objects("csidrivers").filter_map(|it| it["metadata"]["name"].as_str().map(String::from)),
    );
    names.extend(
        objects("deviceclasses")
            .filter_map(|it| Some(DeviceClass::deserialize(it).ok()?.driver()?.to_owned())),
    );
    names.remove("");
    names
}

/// Replaces each container's arguments with those that identify a plugin. Returns whether the spec is
/// that of a plugin or of a driver's controller.
fn replace_arguments(json: &mut Value, names: &BTreeSet<String>) -> bool {
    if !json["containers"].is_array() {
        return false;
    }
    let spec = PodSpec::deserialize(&*json).unwrap_or_default();
    let is_plugin = PluginSpec(&spec).kind().is_some() || may_be_controller(&spec);
    for (key, containers) in [
        ("initContainers", &spec.init_containers),
        ("containers", &spec.containers),
    ] {
        for (saved, container) in json[key]
            .as_array_mut()
            .into_iter()
            .flatten()
            .zip(containers)
        {
            let arguments = is_plugin.then(|| PluginSpec::identifying_arguments(container, names));
            saved["args"] = json!(arguments.unwrap_or_default());
        }
    }
    is_plugin
}

/// Also removes the empty fields, which would be most of the file.
fn remove_fields(value: &mut Value) {
    value
        .as_array_mut()
        .into_iter()
        .flatten()
        .for_each(remove_fields);
    let Some(fields) = value.as_object_mut() else {
        return;
    };
    fields.retain(|key, field| {
        match (key.as_str(), &mut *field) {
            ("annotations", Value::Object(annotations)) => {
                annotations.retain(|name, _| {
                    KEPT_ANNOTATIONS
                        .iter()
                        .any(|prefix| name.starts_with(prefix))
                });
            }
            // A label may have an empty value.
            ("labels" | "matchLabels", _) => {}
            ("nodeSelector", Value::Object(labels)) if labels.values().all(Value::is_string) => {}
            _ => remove_fields(field),
        }
        let is_empty =
            field.is_null() || *field == "" || field.as_array().is_some_and(Vec::is_empty);
        !is_empty && !REMOVED_FIELDS.contains(&key.as_str())
    });
}
