//! Builds the kubectl commands that fixes suggest.

use serde_json::Value;

use crate::doctor::facts::Workload;
use crate::doctor::facts::group::{MemberKind, MemberName};
use crate::doctor::facts::objects::{Metadata, Pod};
use crate::doctor::shell::quote;

/// Returns a command on one object, such as `kubectl delete -n shop pod/web`.
pub(crate) fn command(verb: &str, kind: &str, object: &Metadata) -> String {
    command_by_name(verb, kind, &object.namespace, &object.name)
}

/// Like [`command`]. `namespace` is empty for an object that has none.
pub(crate) fn command_by_name(verb: &str, kind: &str, namespace: &str, name: &str) -> String {
    let name = quote(format!("{kind}/{name}"));
    match namespace {
        "" => format!("kubectl {verb} {name}"),
        _ => format!("kubectl {verb} -n {} {name}", quote(namespace)),
    }
}

/// Returns the command that edits the pod's workload, if it has one whose template can be changed.
pub(crate) fn edit_template(pod: &Pod) -> Option<String> {
    let owner = pod.metadata.controller().filter(|it| it.kind != "Job")?;
    // A Deployment names each of its ReplicaSets after itself and the hash of the template.
    let hash = pod.metadata.labels.get("pod-template-hash");
    let (kind, name) = match hash.and_then(|hash| owner.name.strip_suffix(&format!("-{hash}"))) {
        Some(deployment) => ("deployment".to_owned(), deployment),
        None => (owner.kind.to_lowercase(), owner.name.as_str()),
    };
    Some(command_by_name(
        "edit",
        &kind,
        &pod.metadata.namespace,
        name,
    ))
}

/// Returns the command that examines a pod.
pub(crate) fn examine_pod(namespace: &str, name: &str) -> String {
    format!(
        "nodeplug doctor --pod {}",
        quote(format!("{namespace}/{name}"))
    )
}

/// Returns the command that examines a member of a group.
pub(crate) fn examine(member: &MemberName) -> String {
    let command = command_by_name("", &member.kubectl_kind(), &member.namespace, &member.name);
    match member.kind {
        MemberKind::Attachment => command.replacen("kubectl ", "kubectl describe", 1),
        _ => command.replacen("kubectl ", "nodeplug doctor", 1),
    }
}

/// Returns the command that prints the kubelet's last log lines about a pod, on the pod's node.
pub(crate) fn kubelet_log(pod: &Pod) -> String {
    format!(
        "journalctl -u kubelet -n 20 -g {}",
        quote(&pod.metadata.uid)
    )
}

/// Returns the command that prints the log of a container, from before its restart if it has one.
pub(crate) fn logs(pod: &Pod, container: &str) -> String {
    let status = pod.container_status(container);
    let has_restarted =
        status.is_some_and(|it| it.running_since().is_some() && it.restart_count > 0);
    let flag = if has_restarted { " --previous" } else { "" };
    format!(
        "{} -c {}{flag}",
        command("logs", "pod", &pod.metadata),
        quote(container)
    )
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
