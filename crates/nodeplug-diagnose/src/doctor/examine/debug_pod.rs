//! Runs the checks of a node in a pod there. This pod is all that `doctor` ever creates.

use std::time::Duration;

use k8s_openapi::api::core::v1 as core;
use kube::api::{DeleteParams, LogParams, PostParams};
use kube::{Api, Client};
use nodeplug_wire::text::with_causes;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use crate::doctor::facts::cluster::NodeObjects;
use crate::doctor::facts::objects::{Node, Pod};
use crate::doctor::facts::remote::NodeFacts;
use crate::doctor::report::{Finding, NodeReport, Report};
use crate::doctor::shell::quote;
use crate::error::Step;

/// Pod security is lenient here, as it has to be for the drivers themselves.
pub(crate) const DEFAULT_NAMESPACE: &str = "kube-system";
/// The pod gets the Node and the CSINode in this variable, and so needs no credentials.
const OBJECTS_VARIABLE: &str = "NODEPLUG_DOCTOR_OBJECTS";
const SUBJECT: &str = "the checks on the node";

const REQUEST_DEADLINE: Duration = Duration::from_secs(10);
/// Time to pull the image and to run. The kubelet too ends the pod after this.
const POD_DEADLINE: Duration = Duration::from_secs(120);
const POLL_PERIOD: Duration = Duration::from_millis(500);
const MAX_REPORT_BYTES: i64 = 8 << 20;

#[derive(Debug)]
pub(crate) struct Visit {
    pub(crate) image: String,
    pub(crate) namespace: String,
    /// What takes kubectl to the same cluster.
    pub(crate) kubectl_flags: String,
}

/// Our pod, from before it is created until it is known to be gone.
struct OwnPod {
    api: Api<core::Pod>,
    /// We choose it, so that we can delete a pod whose creation was never answered.
    name: String,
    may_exist: bool,
}

impl Visit {
    /// Gives the node's report. If there is none, `report` says why.
    pub(super) async fn run(
        &self,
        client: &Client,
        node: &NodeFacts,
        interrupt: impl Future<Output = ()>,
        report: &mut Report,
    ) -> Result<Option<NodeReport>, Step> {
        if node.name.is_empty()
            || matches!(node.node, Ok(None))
            || node.object().is_some_and(Node::is_known_not_ready)
        {
            report.skip(SUBJECT, "there is no ready node to run them on");
            return Ok(None);
        }

        let suffix: String = std::iter::repeat_with(fastrand::lowercase)
            .take(8)
            .collect();
        let mut pod = OwnPod {
            api: Api::namespaced(client.clone(), &self.namespace),
            name: format!("nodeplug-doctor-{suffix}"),
            may_exist: true,
        };

        // An interrupt waits for the creation, or the deletion could overtake that.
        let outcome = match pod.create(self.manifest(&pod.name, node)).await {
            Ok(()) => tokio::select! {
                biased;
                () = interrupt => None,
                result = pod.report() => Some(result),
            },
            Err(reason) => Some(Err(reason)),
        };
        let left_behind = pod.delete().await.err();

        let delete = format!("delete -n {} pod/{}", quote(&self.namespace), pod.name);
        match (&outcome, left_behind) {
            (None, None) => return Err(Step::Interrupted),
            (None, Some(reason)) => {
                let command = format!("kubectl{} {delete}", self.kubectl_flags);
                return Err(Step::PodLeftBehind { reason, command });
            }
            (Some(_), Some(reason)) => {
                let message = format!("the pod that ran the checks could not be deleted: {reason}");
                report.add(
                    Finding::warning("pod-left-behind", &pod.name, message, "Delete it:")
                        .with_command(format!("kubectl {delete}")),
                );
            }
            (Some(_), None) => {}
        }
        Ok(outcome.and_then(|result| {
            result
                .map_err(|reason| report.leave_open(SUBJECT, reason))
                .ok()
        }))
    }

    fn manifest(&self, name: &str, node: &NodeFacts) -> Value {
        let objects = match (node.object(), &node.csinode) {
            (Some(object), Ok(csinode)) => json!(NodeObjects::new(object.clone(), csinode.clone())),
            _ => Value::Null,
        };
        // Kubernetes would expand `$(NAME)` in a value.
        let objects = objects.to_string().replace('$', "$$");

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
                // These show it the kubelet's process and its connections.
                "hostPID": true,
                "hostNetwork": true,
                "tolerations": [{"operator": "Exists"}],
                "containers": [{
                    "name": "doctor",
                    "image": self.image,
                    "args": ["doctor", "--host-root=/host", format!("--node-name={}", node.name), "--output=json"],
                    "env": [{"name": OBJECTS_VARIABLE, "value": objects}],
                    "securityContext": {"privileged": true, "runAsUser": 0},
                    "volumeMounts": [{"name": "host", "mountPath": "/host", "readOnly": true, "mountPropagation": "HostToContainer"}],
                }],
                "volumes": [{"name": "host", "hostPath": {"path": "/"}}],
            },
        })
    }
}

/// Each error is worded for the report.
impl OwnPod {
    async fn create(&mut self, manifest: Value) -> Result<(), String> {
        let pod = core::Pod::deserialize(manifest).map_err(|error| error.to_string())?;
        let result = timeout(
            REQUEST_DEADLINE,
            self.api.create(&PostParams::default(), &pod),
        )
        .await;
        if let Ok(Err(kube::Error::Api(refusal))) = &result
            && (400..500).contains(&refusal.code)
        {
            self.may_exist = false;
            return Err(format!(
                "cannot create their pod: {}; --image-namespace chooses another namespace",
                refusal.message
            ));
        }
        explain("create their pod", result).map(drop)
    }

    async fn report(&self) -> Result<NodeReport, String> {
        let Ok(ended) = timeout(POD_DEADLINE, self.end()).await else {
            return Err(format!("their pod has not ended within {POD_DEADLINE:?}"));
        };
        ended?;

        let params = LogParams {
            limit_bytes: Some(MAX_REPORT_BYTES),
            ..LogParams::default()
        };
        let log = explain(
            "read their pod's log",
            timeout(REQUEST_DEADLINE, self.api.logs(&self.name, &params)).await,
        )?;
        // Standard error is in the log too.
        let json = log.find('{').map_or("", |start| &log[start..]);
        match serde_json::Deserializer::from_str(json).into_iter().next() {
            Some(Ok(report)) => Ok(report),
            _ => Err(format!("their pod gave no report. It said: {}", log.trim())),
        }
    }

    /// Waits until its container has ended.
    async fn end(&self) -> Result<(), String> {
        loop {
            sleep(POLL_PERIOD).await;
            let pod = explain(
                "read their pod",
                timeout(REQUEST_DEADLINE, self.api.get(&self.name)).await,
            )?;
            let pod = Pod::deserialize(json!(pod)).map_err(|error| error.to_string())?;

            match pod
                .container_status("doctor")
                .filter(|status| !status.is_being_created())
                .map(|status| &status.state)
            {
                Some(state) if let Some(waiting) = &state.waiting => {
                    return Err(format!(
                        "their pod cannot start: {}: {}",
                        waiting.reason, waiting.message
                    ));
                }
                Some(state) if let Some(exit) = &state.terminated => {
                    if exit.reason == "StartError" {
                        return Err(format!("their pod cannot start: {}", exit.message));
                    }
                    return Ok(());
                }
                _ if pod.has_ended() => {
                    return Err(format!(
                        "the kubelet has not run their pod: {}",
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
        let result = delete(&self.api, &self.name).await;
        self.may_exist = false;
        result
    }
}

impl Drop for OwnPod {
    /// For a caller that drops the examination.
    fn drop(&mut self) {
        if self.may_exist
            && let Ok(runtime) = tokio::runtime::Handle::try_current()
        {
            let (api, name) = (self.api.clone(), self.name.clone());
            runtime.spawn(async move { delete(&api, &name).await });
        }
    }
}

async fn delete(api: &Api<core::Pod>, name: &str) -> Result<(), String> {
    // With a grace period it would stay listed for as long as the kubelet is down.
    let params = DeleteParams::default().grace_period(0);
    match timeout(REQUEST_DEADLINE, api.delete(name, &params)).await {
        Ok(Err(kube::Error::Api(status))) if status.code == 404 => Ok(()),
        result => explain("delete it", result).map(drop),
    }
}

fn explain<T>(
    purpose: &str,
    result: Result<kube::Result<T>, tokio::time::error::Elapsed>,
) -> Result<T, String> {
    match result {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(kube::Error::Api(status))) => Err(format!("cannot {purpose}: {}", status.message)),
        Ok(Err(error)) => Err(format!("cannot {purpose}: {}", with_causes(&error))),
        Err(_) => Err(format!(
            "cannot {purpose}: no answer within {REQUEST_DEADLINE:?}"
        )),
    }
}
