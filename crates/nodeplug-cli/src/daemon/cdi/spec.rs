//! One allocation as a file of the Container Device Interface.

use std::path::Path;

use nodeplug::device::Allocation;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

/// The newest that Debian 12's Podman reads, and the first that has a device's `hostPath`.
const VERSION: &str = "0.5.0";
const KIND: &str = "nodeplug/device";
const SUFFIX: &str = ".json";
/// How much of an owner's name is kept, for people to know the device by.
const MAX_OWNER: usize = 40;

/// Gives the names of one host's devices. Other hosts may use the same directory.
#[derive(Debug, Clone)]
pub(super) struct Names {
    /// It stands for the host's root.
    host: String,
}

impl Names {
    pub(super) fn of_host(root: &Path) -> Self {
        let root: std::path::PathBuf = root.components().collect();
        let host = short_hash(&[root.as_os_str().as_encoded_bytes()]);
        Self { host }
    }

    /// What `--device` takes.
    pub(super) fn qualified(&self, allocation: &Allocation) -> String {
        format!("{KIND}={}", self.device(allocation))
    }

    pub(super) fn file(&self, allocation: &Allocation) -> String {
        format!("nodeplug-{}-{}{SUFFIX}", self.host, self.device(allocation))
    }

    /// This includes a temporary file that a crash has left.
    pub(super) fn is_own_file(&self, name: &str) -> bool {
        name.starts_with(&format!("nodeplug-{}-", self.host))
    }

    /// An owner may have any characters and a device's name few, so a hash tells them apart.
    fn device(&self, allocation: &Allocation) -> String {
        let (owner, resource) = (allocation.owner(), allocation.resource());
        let words = owner.split(|c: char| !c.is_ascii_alphanumeric());
        let mut name = String::new();
        for word in words.filter(|word| !word.is_empty()) {
            name += word;
            name.push('-');
        }
        name.truncate(MAX_OWNER);
        name + &short_hash(&[self.host.as_bytes(), resource.as_bytes(), owner.as_bytes()])
    }

    /// `vendor_edits` are those of the CDI devices that the plugin has named.
    pub(super) fn spec(&self, allocation: &Allocation, vendor_edits: &Edits) -> Value {
        let mut edits = vendor_edits.clone();
        edits.append(own_edits(allocation));
        // A device with no edits would void its file.
        if edits.is_empty() {
            let ids = allocation.device_ids().join(",");
            edits
                .fields
                .insert("env".into(), json!([format!("NODEPLUG_DEVICES={ids}")]));
        }
        let device = json!({"name": self.device(allocation), "containerEdits": edits.fields});
        json!({"cdiVersion": edits.version, "kind": KIND, "devices": [device]})
    }
}

/// A device's `containerEdits`, with the CDI version that they need. The fields are untyped, so
/// that those of later versions are passed on too.
#[derive(Clone)]
pub(super) struct Edits {
    version: String,
    fields: Map<String, Value>,
}

impl Edits {
    pub(super) fn new() -> Self {
        Self {
            version: VERSION.into(),
            fields: Map::new(),
        }
    }

    pub(super) fn require_version(&mut self, version: &str) {
        let numbers = |version: &str| -> Vec<u32> {
            let parts = version.trim_start_matches('v').split('.');
            parts.map(|part| part.parse().unwrap_or(0)).collect()
        };
        if numbers(version) > numbers(&self.version) {
            self.version = version.into();
        }
    }

    /// Lists are joined. For any other field, the later value wins.
    pub(super) fn append(&mut self, fields: Map<String, Value>) {
        for (key, value) in fields {
            match (self.fields.entry(key).or_insert(Value::Null), value) {
                (Value::Array(list), Value::Array(more)) => list.extend(more),
                (_, Value::Null) => {}
                (field, value) => *field = value,
            }
        }
    }

    fn is_empty(&self) -> bool {
        let is_empty = |field: &Value| field.is_null() || *field == json!([]);
        self.fields.values().all(is_empty)
    }
}

fn short_hash(parts: &[&[u8]]) -> String {
    format!("{:x}", Sha256::digest(parts.join(&0)))[..12].to_owned()
}

/// The variables, mounts and device nodes in the plugin's answer.
fn own_edits(allocation: &Allocation) -> Map<String, Value> {
    let mut env = Vec::new();
    for (name, value) in allocation.envs() {
        env.push(format!("{name}={value}"));
    }

    let mut mounts = Vec::new();
    for mount in allocation.mounts() {
        let mode = if mount.is_read_only() { "ro" } else { "rw" };
        mounts.push(json!({
            "hostPath": mount.host_path(),
            "containerPath": mount.container_path(),
            "options": ["rbind", mode],
        }));
    }

    let mut nodes = Vec::new();
    for node in allocation.devices() {
        // As with the kubelet, a node with no path of its own has the host's.
        let path = match node.container_path() {
            "" => node.host_path(),
            path => path,
        };
        nodes.push(json!({
            "path": path,
            "hostPath": node.host_path(),
            "permissions": node.permissions(),
        }));
    }

    Map::from_iter([
        ("env".into(), env.into()),
        ("mounts".into(), mounts.into()),
        ("deviceNodes".into(), nodes.into()),
    ])
}
