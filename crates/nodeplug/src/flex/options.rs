//! The `<json>` argument, which describes a volume to a driver.

use std::collections::BTreeMap;
use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::Value;

pub(super) const SECRET_PREFIX: &str = "kubernetes.io/secret/";
/// The kubelet gives `mount` these keys even when they are empty.
const ALWAYS_IN_MOUNT: [&str; 4] = [
    "pod.namespace",
    "pod.name",
    "pod.uid",
    "serviceAccount.name",
];

/// A volume as a driver is told of it: the `<json>` argument. Its `Debug` form leaves the secrets
/// out.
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
    /// The built-in keys that every call gets.
    volume: BTreeMap<String, String>,
    /// The built-in keys of the pod and the secrets, which only `mount` gets.
    mount: BTreeMap<String, String>,
    /// The `options` in the volume's spec.
    own: BTreeMap<String, String>,
}

impl Options {
    /// A writable volume of this name: that of the PV, or of the pod's volume if it is inline.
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

    /// Sets the type of file system.
    pub fn fs_type(self, fs_type: &str) -> Self {
        self.set("fsType", fs_type)
    }

    /// Sets whether the volume is read-only.
    pub fn read_only(self, read_only: bool) -> Self {
        self.set("readwrite", if read_only { "ro" } else { "rw" })
    }

    /// Adds one of the volume's own `options`. As with the kubelet, it wins over a built-in key.
    pub fn option(mut self, key: &str, value: &str) -> Self {
        self.own.insert(key.into(), value.into());
        self
    }

    /// Names the pod that mounts the volume.
    pub fn pod(self, namespace: &str, name: &str, uid: &str) -> Self {
        self.set_for_mount("pod.namespace", namespace)
            .set_for_mount("pod.name", name)
            .set_for_mount("pod.uid", uid)
    }

    /// Names the pod's service account.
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

    /// The argument for a call such as `mount` or `attach`, byte for byte as the kubelet writes it.
    pub fn to_argument(&self, call: &str) -> String {
        let mut all = self.volume.clone();
        if call == "mount" {
            for key in ALWAYS_IN_MOUNT {
                all.insert(built_in(key), String::new());
            }
            all.extend(self.mount.clone());
        }
        all.extend(self.own.clone());
        nodeplug_wire::text::escape_like_go(Value::from_iter(all).to_string())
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
