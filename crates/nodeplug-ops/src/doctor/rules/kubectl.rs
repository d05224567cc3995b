//! Builds the kubectl commands that fixes suggest.

use serde_json::Value;

use crate::doctor::facts::Workload;
use crate::doctor::facts::objects::Metadata;
use crate::doctor::shell::quote;

/// Returns a command on one object, such as `kubectl delete -n shop pod/web`.
pub(crate) fn command(verb: &str, kind: &str, object: &Metadata) -> String {
    let name = quote(format!("{kind}/{}", object.name));
    format!("kubectl {verb} -n {} {name}", quote(&object.namespace))
}

/// Returns a command that edits the workload's DaemonSet or StatefulSet. For any other pod, the
/// command only describes the pod.
pub(crate) fn edit(workload: &Workload<'_>) -> String {
    if let Some(daemonset) = workload.daemonset {
        return command("edit", "daemonset", &daemonset.metadata);
    }
    let mut owners = workload.metadata.owner_references.iter();
    let Some(owner) = owners.find(|owner| owner.kind == "StatefulSet") else {
        return command("describe", "pod", workload.metadata);
    };
    let mut statefulset = workload.metadata.clone();
    statefulset.name = owner.name.clone();
    command("edit", "statefulset", &statefulset)
}

/// Returns a command that patches the workload's DaemonSet. An array is applied as a JSON patch.
/// Any other value is merged into the spec of the pod template.
pub(crate) fn patch(workload: &Workload<'_>, patch: Value) -> String {
    let Some(daemonset) = workload.daemonset else {
        return edit(workload);
    };
    let command = command("patch", "daemonset", &daemonset.metadata);
    if patch.is_array() {
        return format!("{command} --type=json -p {}", quote(to_spaced_json(&patch)));
    }
    let patch = serde_json::json!({"spec": {"template": {"spec": patch}}});
    format!("{command} -p {}", quote(to_spaced_json(&patch)))
}

/// Returns the command that lists the pods on a node.
pub(crate) fn list_pods_on_node(node: &str) -> String {
    let selector = quote(format!("spec.nodeName={node}"));
    format!("kubectl get pods -A --field-selector {selector}")
}

/// Formats JSON on one line, with spaces at which the command can be wrapped.
fn to_spaced_json(value: &Value) -> String {
    match value {
        Value::Array(items) => format!(
            "[{}]",
            Vec::from_iter(items.iter().map(to_spaced_json)).join(", ")
        ),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| {
                format!("{}: {}", Value::from(key.as_str()), to_spaced_json(value))
            });
            format!("{{{}}}", Vec::from_iter(fields).join(", "))
        }
        _ => value.to_string(),
    }
}
