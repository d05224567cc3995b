//! The `<json>` argument, which describes a volume to a driver.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

pub(super) const SECRET_PREFIX: &str = "kubernetes.io/secret/";
/// The kubelet passes these keys to `mount` even when their values are empty.
const REQUIRED_MOUNT_KEYS: [&str; 4] = [
    "pod.namespace",
    "pod.name",
    "pod.uid",
    "serviceAccount.name",
];

/// The description of a volume that a driver receives as its `<json>` argument. The `Debug` output
/// omits the secrets.
///
/// ```
/// use nodeplug::flex::Options;
///
/// let options = Options::new("data")
///     .option("server", "nfs.example.com")
///     .secret("password", "hunter2");
///
/// assert!(options.to_argument("mount").contains("kubernetes.io/secret/password"));
/// assert!(!options.to_argument("attach").contains("password"));
/// ```
#[derive(Clone)]
#[must_use]
pub struct Options {
    /// The built-in keys that every call receives.
    common: BTreeMap<String, String>,
    /// The built-in keys for the pod and the secrets, which only `mount` receives.
    mount_only: BTreeMap<String, String>,
    /// The `options` in the volume's spec.
    from_spec: BTreeMap<String, String>,
}

impl Options {
    /// Creates the options for a writable volume. `volume_name` is the name of the
    /// PersistentVolume, or the name in the pod's spec for an inline volume.
    pub fn new(volume_name: &str) -> Self {
        let options = Self {
            common: BTreeMap::new(),
            mount_only: BTreeMap::new(),
            from_spec: BTreeMap::new(),
        };
        options
            .set_common("pvOrVolumeName", volume_name)
            .fs_type("")
            .read_only(false)
    }

    /// Sets the file system type.
    pub fn fs_type(self, fs_type: &str) -> Self {
        self.set_common("fsType", fs_type)
    }

    /// Sets whether the volume is read-only.
    pub fn read_only(self, read_only: bool) -> Self {
        self.set_common("readwrite", if read_only { "ro" } else { "rw" })
    }

    /// Adds one key and value from the `options` map in the volume's spec. As with the kubelet, it
    /// overrides a built-in key of the same name.
    pub fn option(mut self, key: &str, value: &str) -> Self {
        self.from_spec.insert(key.into(), value.into());
        self
    }

    /// Sets the pod that mounts the volume.
    pub fn pod(self, namespace: &str, name: &str, uid: &str) -> Self {
        self.set_mount_only("pod.namespace", namespace)
            .set_mount_only("pod.name", name)
            .set_mount_only("pod.uid", uid)
    }

    /// Sets the name of the pod's service account.
    pub fn service_account(self, name: &str) -> Self {
        self.set_mount_only("serviceAccount.name", name)
    }

    /// Sets the pod's `fsGroup`.
    pub fn fs_group(self, group: i64) -> Self {
        self.set_mount_only("mounterArgs.FsGroup", &group.to_string())
    }

    /// Adds one entry of the volume's Secret. The protocol puts it on the command line, in base64,
    /// where other processes on the node can read it.
    pub fn secret(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.mount_only
            .insert(format!("{SECRET_PREFIX}{key}"), STANDARD.encode(value));
        self
    }

    /// Returns the JSON argument for a call such as `mount` or `attach`, byte for byte as the
    /// kubelet writes it.
    pub fn to_argument(&self, call: &str) -> String {
        let mut all = self.common.clone();
        if call == "mount" {
            for key in REQUIRED_MOUNT_KEYS {
                all.insert(built_in_key(key), String::new());
            }
            all.extend(self.mount_only.clone());
        }
        all.extend(self.from_spec.clone());
        nodeplug_util::text::escape_like_go(Value::from_iter(all).to_string())
    }

    fn set_common(mut self, key: &str, value: &str) -> Self {
        self.common.insert(built_in_key(key), value.into());
        self
    }

    fn set_mount_only(mut self, key: &str, value: &str) -> Self {
        self.mount_only.insert(built_in_key(key), value.into());
        self
    }
}

fn built_in_key(key: &str) -> String {
    format!("kubernetes.io/{key}")
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = self
            .common
            .iter()
            .chain(&self.mount_only)
            .chain(&self.from_spec);
        f.debug_map()
            .entries(all.filter(|(key, _)| !key.starts_with(SECRET_PREFIX)))
            .finish()
    }
}
