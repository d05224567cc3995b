//! The `<json>` argument, which describes a volume to a driver.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

pub(super) const SECRET_PREFIX: &str = "kubernetes.io/secret/";
/// The kubelet passes these keys to `mount` even when their values are empty.
const ALWAYS_IN_MOUNT: [&str; 4] = [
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
    volume: BTreeMap<String, String>,
    /// The built-in keys for the pod and the secrets, which only `mount` receives.
    mount: BTreeMap<String, String>,
    /// The `options` in the volume's spec.
    own: BTreeMap<String, String>,
}

impl Options {
    /// Creates the options for a writable volume. `volume_name` is the name of the
    /// PersistentVolume, or the name in the pod's spec for an inline volume.
    pub fn new(volume_name: &str) -> Self {
        let options = Self {
            volume: BTreeMap::new(),
            mount: BTreeMap::new(),
            own: BTreeMap::new(),
        };
        options
            .set("pvOrVolumeName", volume_name)
            .fs_type("")
            .read_only(false)
    }

    /// Sets the file system type.
    pub fn fs_type(self, fs_type: &str) -> Self {
        self.set("fsType", fs_type)
    }

    /// Sets whether the volume is read-only.
    pub fn read_only(self, read_only: bool) -> Self {
        self.set("readwrite", if read_only { "ro" } else { "rw" })
    }

    /// Adds one key and value from the `options` map in the volume's spec. As with the kubelet, it
    /// overrides a built-in key of the same name.
    pub fn option(mut self, key: &str, value: &str) -> Self {
        self.own.insert(key.into(), value.into());
        self
    }

    /// Sets the pod that mounts the volume.
    pub fn pod(self, namespace: &str, name: &str, uid: &str) -> Self {
        self.set_for_mount("pod.namespace", namespace)
            .set_for_mount("pod.name", name)
            .set_for_mount("pod.uid", uid)
    }

    /// Sets the name of the pod's service account.
    pub fn service_account(self, name: &str) -> Self {
        self.set_for_mount("serviceAccount.name", name)
    }

    /// Sets the pod's `fsGroup`.
    pub fn fs_group(self, group: i64) -> Self {
        self.set_for_mount("mounterArgs.FsGroup", &group.to_string())
    }

    /// Adds one entry of the volume's Secret. The protocol puts it on the command line, in base64,
    /// where other processes on the node can read it.
    pub fn secret(mut self, key: &str, value: impl AsRef<[u8]>) -> Self {
        self.mount
            .insert(format!("{SECRET_PREFIX}{key}"), STANDARD.encode(value));
        self
    }

    /// Returns the JSON argument for a call such as `mount` or `attach`, byte for byte as the
    /// kubelet writes it.
    pub fn to_argument(&self, call: &str) -> String {
        let mut all = self.volume.clone();
        if call == "mount" {
            for key in ALWAYS_IN_MOUNT {
                all.insert(built_in(key), String::new());
            }
            all.extend(self.mount.clone());
        }
        all.extend(self.own.clone());
        nodeplug_util::text::escape_like_go(Value::from_iter(all).to_string())
    }

    fn set(mut self, key: &str, value: &str) -> Self {
        self.volume.insert(built_in(key), value.into());
        self
    }

    fn set_for_mount(mut self, key: &str, value: &str) -> Self {
        self.mount.insert(built_in(key), value.into());
        self
    }
}

fn built_in(key: &str) -> String {
    format!("kubernetes.io/{key}")
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = self.volume.iter().chain(&self.mount).chain(&self.own);
        f.debug_map()
            .entries(all.filter(|(key, _)| !key.starts_with(SECRET_PREFIX)))
            .finish()
    }
}
