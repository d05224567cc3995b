//! A model of the API server, with the rules that matter to the Node and the CSINode.

use std::time::Duration;

use json_patch::merge;
use serde_json::{Value, json};

use crate::api::ErrorKind;
use crate::publish::plan::{ApiError, Mode, ObjectKind};

pub(in crate::publish::plan) const NODE_NAME: &str = "node-1";
/// An admission policy rejects a CSINode that has this node ID.
pub(in crate::publish::plan) const BANNED_NODE_ID: &str = "banned";
/// The publisher's credentials are not allowed to change this label.
pub(in crate::publish::plan) const RESTRICTED_LABEL: &str = "topology.kubernetes.io/rack";

/// How the server treats the publisher's requests.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(in crate::publish::plan) enum ServerState {
    Healthy,
    /// No request reaches the server.
    Down,
    /// Requests are carried out, but the replies to writes are lost.
    LosingReplies,
    /// The publisher may read the Node and the CSINode, and all its other requests are forbidden.
    Forbidding,
    /// Every request gets a 429 with this `Retry-After`.
    Throttling(Duration),
}

#[derive(Debug)]
pub(in crate::publish::plan) struct ApiServer {
    pub(in crate::publish::plan) state: ServerState,
    /// The feature gate `MutableCSINodeAllocatableCount`.
    pub(in crate::publish::plan) has_mutable_limits: bool,
    pub(in crate::publish::plan) lease_seconds_left: Option<i64>,
    node: Option<Value>,
    csinode: Option<Value>,
    last_version: u64,
    /// The watch events that have not been delivered.
    events: Vec<(ObjectKind, Option<String>)>,
}

/// Unrestricted access, which tests use to act as writers other than the publisher.
impl ApiServer {
    /// Creates a healthy server on which the Node exists.
    pub(super) fn new() -> Self {
        let mut server = Self {
            state: ServerState::Healthy,
            has_mutable_limits: true,
            lease_seconds_left: None,
            node: None,
            csinode: None,
            last_version: 0,
            events: Vec::new(),
        };
        server.create_node();
        server
    }

    /// Returns the object, or null if it does not exist.
    pub(in crate::publish::plan) fn get(&self, kind: ObjectKind) -> &Value {
        let object = match kind {
            ObjectKind::Node => &self.node,
            ObjectKind::CsiNode => &self.csinode,
        };
        object.as_ref().unwrap_or(&Value::Null)
    }

    /// Creates the Node with a new UID, unless it exists.
    pub(in crate::publish::plan) fn create_node(&mut self) {
        if self.node.is_none() {
            let uid = format!("uid-{}", self.last_version);
            let node = json!({
                "metadata": {"name": NODE_NAME, "uid": uid},
                "status": {"capacity": {"cpu": "2"}},
            });
            self.store(ObjectKind::Node, Some(node));
        }
    }

    /// Applies a merge patch, if the object exists.
    pub(in crate::publish::plan) fn edit(&mut self, kind: ObjectKind, patch: &Value) {
        let mut object = self.get(kind).clone();
        if !object.is_null() {
            merge(&mut object, patch);
            self.store(kind, Some(object));
        }
    }

    pub(in crate::publish::plan) fn delete(&mut self, kind: ObjectKind) {
        self.store(kind, None);
    }

    pub(super) fn take_events(&mut self) -> Vec<(ObjectKind, Option<String>)> {
        std::mem::take(&mut self.events)
    }

    fn store(&mut self, kind: ObjectKind, mut object: Option<Value>) {
        self.last_version += 1;
        let mut version = None;
        if let Some(object) = &mut object {
            version = Some(self.last_version.to_string());
            object["metadata"]["resourceVersion"] = json!(version);
        }
        self.events.push((kind, version));
        match kind {
            ObjectKind::Node => self.node = object,
            ObjectKind::CsiNode => self.csinode = object,
        }
    }
}

/// The publisher's requests.
impl ApiServer {
    pub(super) fn read_lease(&self) -> Result<Option<i64>, ApiError> {
        self.check_available_and_authorized()?;
        Ok(self.lease_seconds_left)
    }

    pub(super) fn read_objects(&self) -> Result<(Value, Option<Value>), ApiError> {
        if self.state != ServerState::Forbidding {
            self.check_available_and_authorized()?;
        }
        let Some(node) = self.node.clone() else {
            return Err(ApiError::new(
                ErrorKind::NotFound,
                "the Node does not exist yet",
            ));
        };
        Ok((node, self.csinode.clone()))
    }

    pub(super) fn patch_node(&mut self, patch: &Value, mode: Mode) -> Result<Value, ApiError> {
        self.check_available_and_authorized()?;
        let old = self.node.as_ref().ok_or_else(conflict_error)?;
        let mut new = old.clone();
        merge(&mut new, patch);
        // A patch without a resource version applies unconditionally.
        if new["metadata"]["resourceVersion"] != old["metadata"]["resourceVersion"] {
            return Err(conflict_error());
        }
        if new["metadata"]["labels"][RESTRICTED_LABEL]
            != old["metadata"]["labels"][RESTRICTED_LABEL]
        {
            return Err(ApiError::new(
                ErrorKind::Rejected,
                "not allowed to modify labels",
            ));
        }
        self.finish_write(ObjectKind::Node, new, mode)
    }

    pub(super) fn put_csinode(&mut self, new: &Value, mode: Mode) -> Result<Value, ApiError> {
        self.check_available_and_authorized()?;
        let version = &new["metadata"]["resourceVersion"];
        let old = self.get(ObjectKind::CsiNode);
        if version.is_null() {
            // The API server validates a create before it notices that the object exists.
            check_admission_policy(new)?;
            if !old.is_null() {
                return Err(conflict_error());
            }
        } else {
            if *version != old["metadata"]["resourceVersion"] {
                return Err(conflict_error());
            }
            self.check_immutable(old, new)?;
            check_admission_policy(new)?;
        }
        let mut new = new.clone();
        if entries(&new).is_empty() {
            new["spec"]["drivers"] = Value::Null;
        }
        self.finish_write(ObjectKind::CsiNode, new, mode)
    }

    fn check_available_and_authorized(&self) -> Result<(), ApiError> {
        match self.state {
            ServerState::Down => Err(ApiError::new(ErrorKind::Unavailable, "connection refused")),
            ServerState::Forbidding => Err(ApiError::new(ErrorKind::Rejected, "forbidden")),
            ServerState::Throttling(delay) => Err(ApiError::throttled(delay)),
            ServerState::Healthy | ServerState::LosingReplies => Ok(()),
        }
    }

    fn check_immutable(&self, old: &Value, new: &Value) -> Result<(), ApiError> {
        let mut fields = vec!["nodeID", "topologyKeys"];
        if !self.has_mutable_limits {
            fields.push("allocatable");
        }
        for old in entries(old) {
            let Some(new) = entries(new).iter().find(|new| new["name"] == old["name"]) else {
                continue;
            };
            if fields.iter().any(|field| old[field] != new[field]) {
                return Err(ApiError::new(ErrorKind::Rejected, "field is immutable"));
            }
        }
        Ok(())
    }

    fn finish_write(
        &mut self,
        kind: ObjectKind,
        new: Value,
        mode: Mode,
    ) -> Result<Value, ApiError> {
        let reply = match mode {
            Mode::DryRun => new,
            Mode::Write => {
                self.store(kind, Some(new));
                self.get(kind).clone()
            }
        };
        if self.state == ServerState::LosingReplies {
            return Err(ApiError::new(ErrorKind::Unavailable, "no answer"));
        }
        Ok(reply)
    }
}

fn check_admission_policy(csinode: &Value) -> Result<(), ApiError> {
    if entries(csinode)
        .iter()
        .any(|entry| entry["nodeID"] == BANNED_NODE_ID)
    {
        return Err(ApiError::new(ErrorKind::Rejected, "denied by a policy"));
    }
    Ok(())
}

pub(super) fn entries(csinode: &Value) -> &[Value] {
    csinode["spec"]["drivers"]
        .as_array()
        .map_or(&[], Vec::as_slice)
}

fn conflict_error() -> ApiError {
    ApiError::new(ErrorKind::Conflict, "the object has been modified")
}
