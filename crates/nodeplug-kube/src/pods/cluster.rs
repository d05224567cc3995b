//! Reads the objects that a pod refers to from the API server.
//!
//! Objects are read one by one, because a node's credentials allow it to get them but not to list
//! them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http::Method;
use nodeplug_util::backoff::Backoff;
use nodeplug_util::token_bucket::TokenBucket;
use nodeplug_util::{clock, lock};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::{Instant, sleep, sleep_until};

use super::error::{Error, ErrorKind};
use super::pod::Pod;
use crate::api::paths::RESOURCE_API_VERSIONS;
use crate::api::{Client, Error as ApiError, ErrorKind as ApiErrorKind};
use crate::migration::{Controller, InTreePlugin, Stage};
use crate::objects::{self, Node, ObjectReference, TokenRequest};

/// The API server lets a node read a pod's objects only after the Node authorizer's cache has seen
/// the pod. That usually takes milliseconds, so a rejected request is retried for about a second.
const REJECTION_BACKOFF: Backoff = Backoff::new(Duration::from_millis(4), Duration::from_secs(1));
const REJECTION_RETRIES: usize = 8;
/// Events and checks for a resize together may use a quarter of the rate limit.
const BACKGROUND_BUDGET_DIVISOR: u64 = 4;

const CHARS_TO_ESCAPE: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.');
const CORE_API_PREFIX: &str = "/api/v1";
const STORAGE_API_PREFIX: &str = "/apis/storage.k8s.io/v1";

/// The connection to the cluster that this node belongs to.
pub(crate) struct Cluster {
    pub(super) client: Client,
    pub(super) node_name: String,
    /// The in-tree plugins that the node's CSINode lists as migrated.
    migrated_plugins: BTreeSet<InTreePlugin>,
    /// The attach/detach controller's migration settings. Unless they are set explicitly, they are
    /// derived from the API server's version on first use.
    controller: OnceCell<Controller>,
    /// The latest read of the Node. The mutex is held during a read. Of the callers that queue for
    /// the mutex meanwhile, the first reads the Node again and the others reuse its result.
    last_node_read: Mutex<Option<NodeRead>>,
    /// The share of the rate limit for requests that no pod is waiting for.
    background_budget: std::sync::Mutex<TokenBucket>,
}

struct NodeRead {
    started: Instant,
    result: Result<Arc<Node>, Error>,
}

/// Identifies an API object by its kind, its namespace if it has one, and its name. Errors display
/// it as, for example, "the Secret shop/login".
#[derive(Clone, Copy)]
pub(super) enum ObjectName<'a> {
    Node(&'a str),
    PersistentVolume(&'a str),
    CsiDriver(&'a str),
    VolumeAttachment(&'a str),
    Pod(&'a str, &'a str),
    PersistentVolumeClaim(&'a str, &'a str),
    Secret(&'a str, &'a str),
    ServiceAccount(&'a str, &'a str),
    ResourceClaim(&'a str, &'a str),
}

/// A decoded Secret. It does not implement `Debug`, so that it cannot be logged by accident.
pub(super) struct Secret {
    pub(super) kind: String,
    pub(super) data: BTreeMap<String, Vec<u8>>,
}

/// The `status` of a TokenRequest. It is passed to the driver in this form, with the fields in the
/// same order as the kubelet's.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Token {
    token: String,
    expiration_timestamp: Option<String>,
}

#[derive(Deserialize)]
struct TokenResponse {
    status: Token,
}

impl ObjectName<'_> {
    pub(super) fn parse<T: DeserializeOwned>(&self, json: Value) -> Result<T, Error> {
        let cannot_parse = |error| {
            Error::new(
                ErrorKind::ApiServer,
                format!("cannot parse {self}: {error}"),
            )
        };
        serde_path_to_error::deserialize(json).map_err(cannot_parse)
    }

    /// Returns the object's kind, its namespace if it has one, and its name.
    fn parts(&self) -> (&'static str, Option<&str>, &str) {
        match *self {
            Self::Node(name) => ("Node", None, name),
            Self::PersistentVolume(name) => ("PersistentVolume", None, name),
            Self::CsiDriver(name) => ("CSIDriver", None, name),
            Self::VolumeAttachment(name) => ("VolumeAttachment", None, name),
            Self::Pod(namespace, name) => ("Pod", Some(namespace), name),
            Self::PersistentVolumeClaim(namespace, name) => {
                ("PersistentVolumeClaim", Some(namespace), name)
            }
            Self::Secret(namespace, name) => ("Secret", Some(namespace), name),
            Self::ServiceAccount(namespace, name) => ("ServiceAccount", Some(namespace), name),
            Self::ResourceClaim(namespace, name) => ("ResourceClaim", Some(namespace), name),
        }
    }

    /// Returns the object's URL path below the API group prefix `group`.
    fn path(&self, group: &str) -> Result<String, Error> {
        let (kind, namespace, name) = self.parts();
        let encode_segment = |part| match part {
            "" | "." | ".." => Err(Error::invalid(format!("{self} has no valid name"))),
            _ => Ok(utf8_percent_encode(part, CHARS_TO_ESCAPE)),
        };
        let (plural, name) = (kind.to_lowercase() + "s", encode_segment(name)?);
        Ok(match namespace {
            Some(namespace) => {
                format!(
                    "{group}/namespaces/{}/{plural}/{name}",
                    encode_segment(namespace)?
                )
            }
            None => format!("{group}/{plural}/{name}"),
        })
    }

    /// Returns the API group prefixes that may serve the object, newest version first.
    fn group_prefixes(&self) -> Vec<String> {
        match self {
            Self::CsiDriver(_) | Self::VolumeAttachment(_) => vec![STORAGE_API_PREFIX.into()],
            Self::ResourceClaim(..) => RESOURCE_API_VERSIONS
                .map(|version| format!("/apis/resource.k8s.io/{version}"))
                .into(),
            _ => vec![CORE_API_PREFIX.into()],
        }
    }
}

impl std::fmt::Display for ObjectName<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self.parts() {
            (kind, Some(namespace), name) => write!(f, "the {kind} {namespace}/{name}"),
            (kind, None, name) => write!(f, "the {kind} {name}"),
        }
    }
}

impl Cluster {
    pub(crate) fn new(
        client: Client,
        requests_per_second: u32,
        node_name: String,
        migrated_plugins: BTreeSet<InTreePlugin>,
    ) -> Self {
        let background_interval =
            Duration::from_secs(BACKGROUND_BUDGET_DIVISOR) / requests_per_second.max(1);
        Self {
            client: client.rate_limited(requests_per_second),
            background_budget: TokenBucket::new(1, background_interval).into(),
            node_name,
            migrated_plugins,
            controller: OnceCell::new(),
            last_node_read: Mutex::new(None),
        }
    }

    pub(crate) fn set_controller(&mut self, controller: Option<Controller>) {
        self.controller = OnceCell::new_with(controller);
    }

    /// Returns the time by the API server's clock, in the format of an object's timestamps.
    pub(super) fn now(&self) -> String {
        self.client.server_time().strftime("%FT%TZ").to_string()
    }

    /// Waits until a request that no pod is waiting for may be sent.
    pub(super) async fn wait_for_background_budget(&self) {
        let allowed_at = {
            let (mut budget, now) = (lock(&self.background_budget), clock::now());
            let allowed_at = budget.available_at(now);
            budget.spend(1, now);
            allowed_at
        };
        sleep_until(allowed_at.into()).await;
    }

    /// Reads a claim from the API server's cache, with one request within the background budget.
    pub(super) async fn poll_claim(
        &self,
        namespace: &str,
        name: &str,
    ) -> Result<Option<objects::PersistentVolumeClaim>, Error> {
        let object = ObjectName::PersistentVolumeClaim(namespace, name);
        let path = object.path(CORE_API_PREFIX)? + "?resourceVersion=0";
        self.wait_for_background_budget().await;
        let result = self.client.get(&path).await;
        result.map_err(|error| Error::from_api(error).context(format!("cannot read {object}")))
    }

    /// Applies a JSON patch to the status of a claim, unless the claim has changed since it was read.
    /// Returns the changed claim.
    pub(super) async fn patch_claim_status(
        &self,
        claim: &objects::Metadata,
        mut operations: Vec<Value>,
    ) -> Result<objects::PersistentVolumeClaim, Error> {
        let object = ObjectName::PersistentVolumeClaim(&claim.namespace, &claim.name);
        let path = object.path(CORE_API_PREFIX)? + "/status";
        operations.push(json!({"op": "add", "path": "/metadata/resourceVersion", "value": claim.resource_version}));
        let error = match self
            .client
            .send(Method::PATCH, &path, Some(&operations.into()))
            .await
        {
            Ok(Some(json)) => return object.parse(json),
            Ok(None) => Error::not_ready("it has been deleted"),
            Err(error) => Error::from_api(error),
        };
        Err(error.context(format!("cannot update the status of {object}")))
    }

    /// Returns this node's Node object, from a read that started after `time`.
    ///
    /// Callers share reads, so hundreds of volumes that poll the Node cause no more requests than a
    /// single volume does.
    pub(super) async fn read_node_after(&self, time: Instant) -> Result<Arc<Node>, Error> {
        let mut last_read = self.last_node_read.lock().await;
        if let Some(read) = &*last_read
            && read.started > time
        {
            return read.result.clone();
        }

        let (started, name) = (Instant::now(), ObjectName::Node(&self.node_name));
        let result = self.require(name).await.map(Arc::new);
        last_read
            .insert(NodeRead { started, result })
            .result
            .clone()
    }

    /// Reads an object, and returns an error if it does not exist.
    pub(super) async fn require<T: DeserializeOwned>(
        &self,
        object: ObjectName<'_>,
    ) -> Result<T, Error> {
        let found = self.find(object).await?;
        found.ok_or_else(|| Error::not_ready(format!("{object} does not exist; create it")))
    }

    /// Reads an object. Returns `None` if it does not exist.
    pub(super) async fn find<T: DeserializeOwned>(
        &self,
        object: ObjectName<'_>,
    ) -> Result<Option<T>, Error> {
        for group in object.group_prefixes() {
            let path = object.path(&group)?;
            match self
                .send_retrying_rejections(Method::GET, &path, None)
                .await
            {
                Ok(None) => {}
                Ok(Some(json)) => return object.parse(json).map(Some),
                Err(error) => {
                    return Err(Error::from_api(error).context(format!("cannot read {object}")));
                }
            }
        }
        Ok(None)
    }

    async fn send_retrying_rejections(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        let mut backoff = REJECTION_BACKOFF;
        for _ in 0..REJECTION_RETRIES {
            match self.client.send(method.clone(), path, body).await {
                Err(error) if !error.should_retry() => sleep(backoff.next_delay()).await,
                result => return result,
            }
        }
        self.client.send(method, path, body).await
    }

    /// Reads the Secret that `reference` names. The namespace defaults to the pod's.
    pub(super) async fn read_secret(
        &self,
        reference: &ObjectReference,
        pod: &Pod,
    ) -> Result<Secret, Error> {
        let namespace = match reference.namespace.as_str() {
            "" => pod.namespace(),
            namespace => namespace,
        };
        let name = ObjectName::Secret(namespace, &reference.name);
        let found = self.require::<objects::Secret>(name).await;
        let object = found.map_err(|error| suggest_role_binding(error, namespace))?;

        let mut data = BTreeMap::new();
        for (key, encoded) in object.data {
            let Ok(value) = STANDARD.decode(encoded) else {
                return Err(Error::not_ready(format!(
                    "the key {key} of {name} is not valid base64"
                )));
            };
            data.insert(key, value);
        }
        let kind = object.kind;
        Ok(Secret { kind, data })
    }

    /// Requests a service account token for one of a CSIDriver's `tokenRequests`. The token is
    /// bound to the pod, so it becomes invalid when the pod is deleted.
    pub(super) async fn request_token(
        &self,
        pod: &Pod,
        token_request: &TokenRequest,
    ) -> Result<Token, Error> {
        let account = ObjectName::ServiceAccount(pod.namespace(), pod.service_account());
        let audiences = match token_request.audience.as_str() {
            // An empty audience means the API server's default audience.
            "" => Vec::new(),
            audience => vec![audience],
        };
        let bound_to =
            json!({"apiVersion": "v1", "kind": "Pod", "name": pod.name(), "uid": pod.uid()});
        let request = json!({
            "apiVersion": "authentication.k8s.io/v1",
            "kind": "TokenRequest",
            "spec": {
                "audiences": audiences,
                "expirationSeconds": token_request.expiration_seconds,
                "boundObjectRef": bound_to,
            },
        });

        let path = account.path(CORE_API_PREFIX)? + "/token";
        let error = match self
            .send_retrying_rejections(Method::POST, &path, Some(&request))
            .await
        {
            Ok(Some(json)) => return Ok(account.parse::<TokenResponse>(json)?.status),
            Err(error) if error.kind() != ApiErrorKind::Conflict => {
                suggest_role_binding(Error::from_api(error), pod.namespace())
            }
            _ => Error::not_ready("the ServiceAccount or the pod no longer exists"),
        };
        Err(error.context(format!("cannot get a token for {account}")))
    }

    /// Returns whether an in-tree plugin's volumes use CSI on this node, according to the rules of
    /// the attach/detach controller.
    pub(super) async fn is_migrated(&self, plugin: InTreePlugin) -> Result<bool, Error> {
        let derive_from_server_version = async || {
            self.client
                .server_minor_version()
                .await
                .map(Controller::for_release)
        };
        let controller = self
            .controller
            .get_or_try_init(derive_from_server_version)
            .await;
        let controller = controller.map_err(|error| {
            Error::from_api(error).context(format!("cannot determine whether {plugin} is migrated"))
        })?;
        Ok(match controller.stage(plugin) {
            Stage::Off => false,
            Stage::On => self.migrated_plugins.contains(&plugin),
            Stage::Complete => true,
        })
    }
}

/// If the API server has denied a request for a Secret or a token, adds a hint to the error. The
/// usual cause is a missing RoleBinding.
fn suggest_role_binding(error: Error, namespace: &str) -> Error {
    if error.kind() != ErrorKind::Forbidden {
        return error;
    }
    error.with_hint(format!(
        "if this node uses a service account, the namespace {namespace} lacks a RoleBinding for \
         it. Create one with `kubectl create rolebinding nodeplug-pod-secrets --namespace \
         {namespace} --clusterrole nodeplug-pod-secrets --serviceaccount kube-system:nodeplug`"
    ))
}
