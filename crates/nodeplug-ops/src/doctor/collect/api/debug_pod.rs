//! Collects facts about a node by running a debug pod on it. This pod is the only object that
//! `doctor` ever creates.

use std::time::Duration;

use http::Method;
use kube::Client;
use nodeplug_kube::api::{self, paths};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::command_client;
use crate::doctor::error::FailedStep;
use crate::doctor::facts::NodeFacts;
use crate::doctor::facts::host::{HostFacts, VERSION};
use crate::doctor::facts::objects::{Node, Pod};
use crate::doctor::report::{Finding, Report};
use crate::doctor::shell::quote;

/// The default namespace of the debug pod. Clusters normally allow privileged pods in this
/// namespace, because the drivers that run there are privileged too.
pub(crate) const DEFAULT_NAMESPACE: &str = "kube-system";
const REPORT_SUBJECT: &str = "the checks on the node";

const REQUEST_DEADLINE: Duration = Duration::from_secs(10);
/// The time allowed to pull the image and run the checks. It is also the pod's
/// `activeDeadlineSeconds`.
const POD_DEADLINE: Duration = Duration::from_secs(120);
const POLL_PERIOD: Duration = Duration::from_millis(500);
const MAX_LOG_BYTES: i64 = 8 << 20;

#[derive(Debug)]
pub(crate) struct DebugPodConfig {
    pub(crate) image: String,
    pub(crate) namespace: String,
    /// The flags that point kubectl at the same cluster.
    pub(crate) kubectl_flags: String,
}

/// The debug pod, from just before its creation until its deletion.
struct DebugPod {
    client: api::Client,
    /// The path of the namespace's pods.
    collection_path: String,
    /// The pod's name. We choose it instead of using `generateName`, so that the pod can be deleted
    /// even if the create request gets no response.
    name: String,
    may_exist: bool,
}

impl DebugPodConfig {
    /// Runs the debug pod and returns the facts that it collected. If there are none, the reason
    /// is added to `report`.
    pub(super) async fn run(
        &self,
        client: &Client,
        node: &NodeFacts,
        interrupt: impl Future<Output = ()>,
        report: &mut Report,
    ) -> Result<Option<HostFacts>, FailedStep> {
        if node.name.is_empty()
            || matches!(node.node, Ok(None))
            || node.known_node().is_some_and(Node::is_known_not_ready)
        {
            report.skip(REPORT_SUBJECT, "there is no Ready node to run them on");
            return Ok(None);
        }

        let suffix: String = std::iter::repeat_with(fastrand::lowercase)
            .take(8)
            .collect();
        let mut pod = DebugPod {
            client: command_client(client.clone())
                .deadline(REQUEST_DEADLINE)
                .throttle_deadline(REQUEST_DEADLINE),
            collection_path: paths::in_namespace(&self.namespace, "pods"),
            name: format!("nodeplug-doctor-{suffix}"),
            may_exist: true,
        };

        // An interrupt waits for the create request to finish. Otherwise the delete request could
        // arrive first, and the pod would be left behind.
        let outcome = match pod.create(self.manifest(&pod.name, node)).await {
            Ok(()) => tokio::select! {
                biased;
                () = interrupt => None,
                result = pod.wait_for_facts() => Some(result),
            },
            Err(reason) => Some(Err(reason)),
        };
        let delete_error = pod.delete().await.err();

        let delete_args = format!("delete -n {} pod/{}", quote(&self.namespace), pod.name);
        match (&outcome, delete_error) {
            (None, None) => return Err(FailedStep::Interrupted),
            (None, Some(reason)) => {
                let command = format!("kubectl{} {delete_args}", self.kubectl_flags);
                return Err(FailedStep::PodLeftBehind { reason, command });
            }
            (Some(_), Some(reason)) => {
                let message =
                    format!("the debug pod that ran the checks could not be deleted: {reason}");
                report.add(
                    Finding::warning("pod-left-behind", &pod.name, message, "Delete it:")
                        .with_command(format!("kubectl {delete_args}")),
                );
            }
            (Some(_), None) => {}
        }
        Ok(outcome.and_then(|result| {
            result
                .map_err(|reason| report.skip_required(REPORT_SUBJECT, reason))
                .ok()
        }))
    }

    fn manifest(&self, name: &str, node: &NodeFacts) -> Value {
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": name, "labels": {"app.kubernetes.io/managed-by": "nodeplug-doctor"}},
            "spec": {
                "nodeName": node.name,
                "restartPolicy": "Never",
                "activeDeadlineSeconds": POD_DEADLINE.as_secs(),
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                // These let the pod see the kubelet's process and its connections.
                "hostPID": true,
                "hostNetwork": true,
                "tolerations": [{"operator": "Exists"}],
                "containers": [{
                    "name": "doctor",
                    "image": self.image,
                    "args": ["doctor", "--host-root=/host", "--host-facts"],
                    "securityContext": {"privileged": true, "runAsUser": 0},
                    "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": true, "mountPropagation": "HostToContainer"}],
                }],
                "volumes": [{"name": "host", "hostPath": {"path": "/"}}],
            },
        })
    }
}

/// The errors of these methods are messages that go into the report unchanged.
impl DebugPod {
    fn path(&self) -> String {
        paths::object(&self.collection_path, &self.name)
    }

    async fn create(&mut self, manifest: Value) -> Result<(), String> {
        let request = self
            .client
            .send(Method::POST, &self.collection_path, Some(&manifest));
        let refusal = match request.await {
            Ok(Some(_)) => return Ok(()),
            Ok(None) => "its namespace does not exist".to_owned(),
            Err(error)
                if error
                    .status()
                    .is_some_and(|status| status.is_client_error()) =>
            {
                error.message().to_owned()
            }
            Err(error) => return Err(error.context("create the debug pod").to_string()),
        };
        self.may_exist = false;
        Err(format!(
            "cannot create the debug pod: {refusal}; use --image-namespace to choose another \
             namespace"
        ))
    }

    async fn wait_for_facts(&self) -> Result<HostFacts, String> {
        let Ok(ended) = timeout(POD_DEADLINE, self.wait_for_exit()).await else {
            return Err(format!(
                "the debug pod did not finish within {POD_DEADLINE:?}"
            ));
        };
        ended?;

        let path = format!("{}/log?limitBytes={MAX_LOG_BYTES}", self.path());
        let log = require_found(
            "read the debug pod's log",
            self.client.get_bytes(&path).await,
        )?;
        parse_facts(&String::from_utf8_lossy(&log))
    }

    /// Waits until the pod's container has terminated.
    async fn wait_for_exit(&self) -> Result<(), String> {
        loop {
            sleep(POLL_PERIOD).await;
            let pod: Pod =
                require_found("read the debug pod", self.client.get(&self.path()).await)?;

            match pod
                .container_status("doctor")
                .filter(|status| !status.is_being_created())
                .map(|status| &status.state)
            {
                Some(state) if let Some(waiting) = &state.waiting => {
                    return Err(format!(
                        "the debug pod cannot start: {}: {}",
                        waiting.reason, waiting.message
                    ));
                }
                Some(state) if let Some(exit) = &state.terminated => {
                    if exit.reason == "StartError" {
                        return Err(format!("the debug pod cannot start: {}", exit.message));
                    }
                    return Ok(());
                }
                _ if pod.has_terminated() => {
                    return Err(format!(
                        "the kubelet did not run the debug pod: {}",
                        pod.status.message
                    ));
                }
                _ => {}
            }
        }
    }

    async fn delete(&mut self) -> Result<(), String> {
        if !self.may_exist {
            return Ok(());
        }
        let result = delete_pod(&self.client, &self.path()).await;
        self.may_exist = false;
        result
    }
}

impl Drop for DebugPod {
    /// Deletes the pod in the background if the future of [`DebugPodConfig::run`] is dropped.
    fn drop(&mut self) {
        if self.may_exist
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (client, path) = (self.client.clone(), self.path());
            runtime.spawn(async move { delete_pod(&client, &path).await });
        }
    }
}

/// Extracts the facts from the debug pod's log. The log also contains the pod's standard error.
fn parse_facts(log: &str) -> Result<HostFacts, String> {
    let json = log.find('{').map_or("", |start| &log[start..]);
    let mut values = serde_json::Deserializer::from_str(json).into_iter::<Value>();
    let facts = values.next().and_then(Result::ok).unwrap_or_default();

    let has_other_version = match facts["version"].as_str() {
        Some(version) => version != VERSION,
        // An older nodeplug rejects `--host-facts`, and names the flag in its error message.
        None => log.contains("--host-facts"),
    };
    if has_other_version {
        return Err(format!(
            "the debug pod's image must have the same version as this program, {VERSION}"
        ));
    }
    serde_json::from_value(facts)
        .map_err(|_| format!("the debug pod printed no facts. Its log is: {}", log.trim()))
}

async fn delete_pod(client: &api::Client, path: &str) -> Result<(), String> {
    // With a grace period, the pod would stay Terminating for as long as the kubelet is down.
    let options = json!({"gracePeriodSeconds": 0});
    match client.send(Method::DELETE, path, Some(&options)).await {
        Ok(_) => Ok(()),
        Err(error) => Err(error.context("delete it").to_string()),
    }
}

/// Returns the result of a read that needs the pod to exist. Errors read "cannot `action`".
fn require_found<T>(action: &str, result: Result<Option<T>, api::Error>) -> Result<T, String> {
    match result {
        Ok(Some(found)) => Ok(found),
        Ok(None) => Err(format!("cannot {action}: the pod has been deleted")),
        Err(error) => Err(error.context(action).to_string()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn log_with_version(version: &str) -> String {
        let facts = HostFacts {
            version: version.into(),
            ..HostFacts::default()
        };
        format!("a warning\n{}\n", json!(facts))
    }

    #[test]
    fn a_version_mismatch_is_reported_only_if_the_image_has_another_version() {
        let reports_mismatch = |log: &str| parse_facts(log).unwrap_err().contains("same version");

        assert!(parse_facts(&log_with_version(VERSION)).is_ok());
        assert!(reports_mismatch(&log_with_version("0.0.0")));
        assert!(reports_mismatch(
            "error: unexpected argument '--host-facts' found"
        ));
        assert!(!reports_mismatch("error: cannot read the registry"));
    }
}
