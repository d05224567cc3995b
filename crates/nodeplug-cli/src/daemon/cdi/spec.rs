//! Converts an allocation to a Container Device Interface (CDI) spec file.

use std::path::Path;

use nodeplug::device::Allocation;
use serde_json::{Map, Value, json};
use sha2::{Digest, Sha256};

/// The newest CDI version that Debian 12's Podman reads, and the first in which a device node has a
/// `hostPath`.
const MIN_CDI_VERSION: &str = "0.5.0";
const KIND: &str = "nodeplug/device";
const SUFFIX: &str = ".json";
/// How many characters of the owner's name a device name includes, so that people can recognise it.
const MAX_OWNER_CHARS: usize = 40;

/// Generates the names of one host's CDI devices and files. Other hosts may share the directory.
#[derive(Debug, Clone)]
pub(super) struct Names {
    /// A hash of the host's root directory.
    root_hash: String,
}

impl Names {
    pub(super) fn from_root(root: &Path) -> Self {
        let root: std::path::PathBuf = root.components().collect();
        let root_hash = short_hash(&[root.as_os_str().as_encoded_bytes()]);
        Self { root_hash }
    }

    /// Returns the qualified device name, which `--device` accepts.
    pub(super) fn qualified_name(&self, allocation: &Allocation) -> String {
        format!("{KIND}={}", self.device_name(allocation))
    }

    pub(super) fn file_name(&self, allocation: &Allocation) -> String {
        format!(
            "nodeplug-{}-{}{SUFFIX}",
            self.root_hash,
            self.device_name(allocation)
        )
    }

    /// Whether a file belongs to this host. That includes a temporary file left by a crash.
    pub(super) fn is_own_file(&self, name: &str) -> bool {
        name.starts_with(&format!("nodeplug-{}-", self.root_hash))
    }

    /// Returns the device's name. An owner's name may contain characters that a CDI name cannot,
    /// so only its runs of ASCII letters and digits are kept, joined by hyphens. A hash is
    /// appended so that different allocations still get different names.
    fn device_name(&self, allocation: &Allocation) -> String {
        let (owner, resource) = (allocation.owner(), allocation.resource());
        let words = owner.split(|c: char| !c.is_ascii_alphanumeric());
        let mut name = String::new();
        for word in words.filter(|word| !word.is_empty()) {
            name += word;
            name.push('-');
        }
        name.truncate(MAX_OWNER_CHARS);
        name + &short_hash(&[
            self.root_hash.as_bytes(),
            resource.as_bytes(),
            owner.as_bytes(),
        ])
    }

    /// Builds the spec file. `vendor_edits` are the `containerEdits` of the CDI devices that the
    /// plugin named in its response to `Allocate`.
    pub(super) fn build_spec(&self, allocation: &Allocation, vendor_edits: &Edits) -> Value {
        let mut edits = vendor_edits.clone();
        edits.append(allocation_edits(allocation));
        // A device with no edits would make the whole file invalid.
        if edits.is_empty() {
            let ids = allocation.device_ids().join(",");
            edits
                .fields
                .insert("env".into(), json!([format!("NODEPLUG_DEVICES={ids}")]));
        }
        let device = json!({"name": self.device_name(allocation), "containerEdits": edits.fields});
        json!({"cdiVersion": edits.version, "kind": KIND, "devices": [device]})
    }
}

/// A device's `containerEdits`, with the CDI version that they require. The fields are untyped, so
/// that fields from later CDI versions are passed through too.
#[derive(Clone)]
pub(super) struct Edits {
    version: String,
    fields: Map<String, Value>,
}

impl Edits {
    pub(super) fn new() -> Self {
        Self {
            version: MIN_CDI_VERSION.into(),
            fields: Map::new(),
        }
    }

    /// Raises the CDI version of these edits to `version`, if that is newer.
    pub(super) fn require_version(&mut self, version: &str) {
        let parse_version = |version: &str| -> Vec<u32> {
            let parts = version.trim_start_matches('v').split('.');
            parts.map(|part| part.parse().unwrap_or(0)).collect()
        };
        if parse_version(version) > parse_version(&self.version) {
            self.version = version.into();
        }
    }

    /// Adds more edits. Lists are concatenated. For any other field, the later value wins.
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

/// Returns the environment variables, mounts and device nodes from the plugin's response.
fn allocation_edits(allocation: &Allocation) -> Map<String, Value> {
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
        // As with the kubelet, an empty container path defaults to the host path.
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
