//! Which cluster to read, and with whose credentials.

use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use kube::Client;
use nodeplug_kube::{ClusterConfig, ConnectError};

use super::host_root::HostRoot;
use super::node::Node;
use crate::doctor::shell::quote;

/// The user's settings for the cluster, and the progress callback.
pub(crate) struct Access {
    pub(crate) kubeconfig: Option<PathBuf>,
    pub(crate) context: Option<String>,
    /// The Node and the CSINode as JSON. This is set in a debug pod, by the `doctor` that created
    /// it.
    pub(crate) given_objects: Option<String>,
    pub(crate) progress: Box<dyn Fn(usize) + Send + Sync>,
}

/// A source of credentials for the cluster.
pub(crate) enum Credentials<'a> {
    /// The credentials that kubectl would use.
    Users,
    /// A kubeconfig on the node. Its own path, and the paths inside it, are resolved in the given
    /// file system.
    InFileSystem(&'a Arc<HostRoot>, PathBuf),
}

impl Access {
    pub(crate) async fn connect(&self) -> Result<Client, ConnectError> {
        let config =
            ClusterConfig::like_kubectl(self.kubeconfig.as_deref(), self.context.as_deref());
        config.connect_once().await
    }

    pub(crate) async fn connect_with(
        &self,
        credentials: Credentials<'_>,
    ) -> Result<Client, ConnectError> {
        match credentials {
            Credentials::Users => self.connect().await,
            Credentials::InFileSystem(root, file) => {
                let root = Arc::clone(root);
                let resolve = move |path: &Path| root.resolve(path);
                let config = ClusterConfig::in_root(file, self.context.as_deref(), resolve);
                config.connect_once().await
            }
        }
    }

    /// Returns the flags that point kubectl at the same cluster, each preceded by a space.
    pub(crate) fn kubectl_flags(&self) -> String {
        let mut flags = String::new();
        if let Some(file) = &self.kubeconfig {
            flags += &format!(" --kubeconfig {}", quote(file.display()));
        }
        if let Some(context) = &self.context {
            flags += &format!(" --context {}", quote(context));
        }
        flags
    }

    /// Returns the credentials to try on a node, in order. If the user named a kubeconfig or a
    /// context, only that is tried.
    pub(crate) fn credentials_on<'a>(&self, node: &'a Node) -> Vec<Credentials<'a>> {
        if let Some(file) = &self.kubeconfig
            && !node.host.is_ours()
            && let Ok(on_node) = file.strip_prefix(node.host.path())
        {
            return vec![Credentials::InFileSystem(
                &node.host,
                Path::new("/").join(on_node),
            )];
        }

        let of_kubelet = node
            .settings()
            .and_then(|settings| settings.kubeconfig.clone());
        match of_kubelet {
            Some(file) if self.kubeconfig.is_none() && self.context.is_none() => {
                let of_kubelet = Credentials::InFileSystem(&node.view, file);
                if node.host.is_ours() {
                    vec![Credentials::Users, of_kubelet]
                } else {
                    // The service account of a `kubectl debug` pod has no permissions, so try it
                    // last.
                    vec![of_kubelet, Credentials::Users]
                }
            }
            _ => vec![Credentials::Users],
        }
    }
}

impl Default for Access {
    fn default() -> Self {
        Self {
            kubeconfig: None,
            context: None,
            given_objects: None,
            progress: Box::new(|_| {}),
        }
    }
}

impl fmt::Debug for Access {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Access")
            .field("kubeconfig", &self.kubeconfig)
            .field("context", &self.context)
            .finish_non_exhaustive()
    }
}
