//! Which cluster to read, and with whose credentials.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use kube::Client;
use nodeplug_kube::{ClusterConfig, ConnectError};

use super::api::reader::Reader;
use super::host::host_root::HostRoot;
use super::host::locate::LocalNode;
use super::saved::Recording;
use crate::doctor::shell::quote;

/// The user's settings for the cluster, and the progress callback.
pub struct Access {
    /// The kubeconfig file. The default is `$KUBECONFIG`, then `~/.kube/config`, then the pod's
    /// service account. On a node, the kubelet's kubeconfig is tried too.
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use instead of the current context.
    pub context: Option<String>,
    /// The user to impersonate.
    pub user: Option<String>,
    /// The groups to impersonate along with `user`.
    pub groups: Vec<String>,
    /// Receives a copy of the facts that are read.
    pub recording: Option<Recording>,
    /// Called with the number of objects in each page that is read from the API server.
    pub progress: Box<dyn Fn(usize) + Send + Sync>,
}

/// A source of credentials for the cluster.
pub(crate) enum Credentials<'a> {
    /// The credentials that kubectl would use.
    User,
    /// A kubeconfig on the node. Its own path, and the paths inside it, are resolved in the given
    /// file system.
    InFileSystem(&'a Arc<HostRoot>, PathBuf),
}

impl Access {
    pub(crate) async fn connect(&self) -> Result<Client, ConnectError> {
        let config =
            ClusterConfig::like_kubectl(self.kubeconfig.as_deref(), self.context.as_deref());
        self.connect_to(config).await
    }

    pub(crate) fn reader(&self, client: Client) -> Reader<'_> {
        match &self.recording {
            Some(recording) => Reader::new(recording.wrap(client), &self.progress),
            None => Reader::new(client, &self.progress),
        }
    }

    async fn connect_to(&self, config: ClusterConfig) -> Result<Client, ConnectError> {
        match &self.user {
            Some(user) => {
                config
                    .connect_once_as(user.clone(), self.groups.clone())
                    .await
            }
            None => config.connect_once().await,
        }
    }

    pub(crate) async fn connect_with(
        &self,
        credentials: Credentials<'_>,
    ) -> Result<Client, ConnectError> {
        match credentials {
            Credentials::User => self.connect().await,
            Credentials::InFileSystem(root, file) => {
                let root = Arc::clone(root);
                let resolve = move |path: &Path| root.resolve(path);
                let config = ClusterConfig::in_root(file, self.context.as_deref(), resolve);
                self.connect_to(config).await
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
        if let Some(user) = &self.user {
            flags += &format!(" --as {}", quote(user));
        }
        for group in &self.groups {
            flags += &format!(" --as-group {}", quote(group));
        }
        flags
    }

    /// Returns the credentials to try on a node, in order. If the user named a kubeconfig or a
    /// context, the kubelet's kubeconfig is not added to the list.
    pub(crate) fn credentials_to_try<'a>(&self, node: &'a LocalNode) -> Vec<Credentials<'a>> {
        if let Some(file) = &self.kubeconfig
            && !node.host_root.is_our_root()
            && let Ok(path_on_node) = file.strip_prefix(node.host_root.path())
        {
            return vec![Credentials::InFileSystem(
                &node.host_root,
                Path::new("/").join(path_on_node),
            )];
        }

        let kubelet_kubeconfig = node
            .settings()
            .and_then(|settings| settings.kubeconfig.clone());
        match kubelet_kubeconfig {
            Some(file)
                if self.kubeconfig.is_none() && self.context.is_none() && self.user.is_none() =>
            {
                let kubelet_credentials = Credentials::InFileSystem(&node.kubelet_view, file);
                if node.host_root.is_our_root() {
                    vec![Credentials::User, kubelet_credentials]
                } else {
                    // The service account of a `kubectl debug` pod has no permissions, so try it
                    // last.
                    vec![kubelet_credentials, Credentials::User]
                }
            }
            _ => vec![Credentials::User],
        }
    }
}
