//! The kubectl commands that fixes give.

use serde_json::Value;

use crate::doctor::facts::objects::Metadata;
use crate::doctor::facts::remote::Workload;
use crate::doctor::shell::quote;

/// Such as `kubectl delete -n shop pod/web`.
pub(super) fn on(verb: &str, kind: &str, object: &Metadata) -> String {
    let name = quote(format!("{kind}/{}", object.name));
    format!("kubectl {verb} -n {} {name}", quote(&object.namespace))
}

/// Opens the DaemonSet or the StatefulSet in an editor. Any other pod is only shown.
pub(super) fn edit(workload: &Workload<'_>) -> String {
    if let Some(set) = workload.set {
        return on("edit", "daemonset", &set.metadata);
    }
    let mut owners = workload.metadata.owner_references.iter();
    let Some(owner) = owners.find(|owner| owner.kind == "StatefulSet") else {
        return on("describe", "pod", workload.metadata);
    };
    let set = Metadata {
        name: owner.name.clone(),
        ..workload.metadata.clone()
    };
    on("edit", "statefulset", &set)
}

/// A list is a JSON patch. Anything else is merged into the pod template's spec.
pub(super) fn patch(workload: &Workload<'_>, patch: Value) -> String {
    let Some(set) = workload.set else {
        return edit(workload);
    };
    let command = on("patch", "daemonset", &set.metadata);
    if patch.is_array() {
        return format!("{command} --type=json -p {}", quote(spaced(&patch)));
    }
    let patch = serde_json::json!({"spec": {"template": {"spec": patch}}});
    format!("{command} -p {}", quote(spaced(&patch)))
}

/// JSON on one line, with the spaces at which a terminal's lines may end.
fn spaced(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(spaced)).join(", ")),
        Value::Object(fields) => {
            let fields = fields
                .iter()
                .map(|(key, value)| format!("{}: {}", Value::from(key.as_str()), spaced(value)));
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
        _ => value.to_string(),
    }
}
