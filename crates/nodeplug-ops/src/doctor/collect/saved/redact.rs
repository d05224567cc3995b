//! Removes what could be secret from the saved facts, and keeps what the rules need.

use std::collections::{BTreeSet, HashMap};

use nodeplug_util::secrets::redact_labelled;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::SavedFacts;
use crate::doctor::facts::controller::may_be_controller;
use crate::doctor::facts::objects::{
    Claim, DeviceClass, PersistentVolume, Pod, PodSpec, VolumeAttachment,
};
use crate::doctor::facts::{Log, PluginKind, PluginSpec};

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
    let (names, waiting) = (plugin_names(facts), waiting_objects(facts));
    // The plugins' pods, each with the containers whose last log lines a finding may quote.
    let mut plugin_pods = HashMap::new();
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
            let is_controller =
                may_be_controller(&PodSpec::deserialize(&object["spec"]).unwrap_or_default());
            plugin_pods.insert(name, (quotable_containers(object), is_controller));
        } else {
            remove_termination_messages(object);
        }
        remove_fields(object);
    }
    for (key, text) in &mut facts.logs {
        let (pod, container) = key.rsplit_once('/').unwrap_or_default();
        let log = Log::new(std::mem::take(text));
        *text = redact_labelled(&match plugin_pods.get(pod) {
            Some((quotable, is_controller)) => log.lines_that_rules_read(
                &names,
                quotable.iter().any(|it| it == container),
                if *is_controller { &waiting } else { &[] },
            ),
            None => log.volume_error_line().unwrap_or_default().to_owned(),
        });
    }
}

/// Returns the objects that may be waiting for a driver's controller, named as its log names them.
fn waiting_objects(facts: &SavedFacts) -> Vec<String> {
    fn parse<T: DeserializeOwned>(facts: &SavedFacts, resource: &str) -> impl Iterator<Item = T> {
        facts
            .objects
            .get(resource)
            .into_iter()
            .flatten()
            .filter_map(|it| T::deserialize(it).ok())
    }

    let claims = parse::<Claim>(facts, "persistentvolumeclaims")
        .filter(|it| !it.status.is_bound() || it.is_being_resized() || it.is_being_modified());
    let volumes = parse::<PersistentVolume>(facts, "persistentvolumes")
        .filter(PersistentVolume::should_be_deleted);
    let attachments = parse::<VolumeAttachment>(facts, "volumeattachments")
        .filter(|it| !it.status.attached || it.metadata.is_being_deleted());
    let others = volumes
        .map(|it| it.metadata.name)
        .chain(attachments.map(|it| it.metadata.name));
    claims
        .map(|it| it.metadata.full_name())
        .chain(others)
        .collect()
}

/// Returns the containers that have exited, or all containers of a device plugin, whose log explains
/// why it has found no devices.
fn quotable_containers(pod: &Value) -> Vec<String> {
    let pod = Pod::deserialize(pod).unwrap_or_default();
    let is_device_plugin = PluginSpec(&pod.spec)
        .kind()
        .is_some_and(|kind| kind != PluginKind::Csi);
    let quotable = pod
        .container_statuses()
        .filter(|it| is_device_plugin || it.last_termination().is_some());
    quotable.map(|status| status.name.clone()).collect()
}

/// A program writes its own termination message, or leaves the end of its log there. Only the error of
/// a container that could not be started is kept.
fn remove_termination_messages(pod: &mut Value) {
    for list in ["containerStatuses", "initContainerStatuses"] {
        let statuses = pod
            .pointer_mut(&format!("/status/{list}"))
            .and_then(Value::as_array_mut);
        for status in statuses.into_iter().flatten() {
            for state in ["/state/terminated", "/lastState/terminated"] {
                if let Some(Value::Object(exit)) = status.pointer_mut(state)
                    && !exit
                        .get("reason")
                        .is_some_and(|it| it == "StartError" || it == "ContainerCannotRun")
                {
                    exit.remove("message");
                }
            }
        }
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
            ("message", Value::String(text)) => *text = redact_labelled(text),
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
