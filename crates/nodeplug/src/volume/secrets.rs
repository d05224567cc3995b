//! Finds the secrets for a call: in the volume's secrets file, or in a Secret that the volume names.

use std::fmt;
use std::path::Path;

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};

use super::error::Error;
use super::secrets_file;
use super::shared::Shared;
use crate::csi::Secrets;

/// The calls that a Secret is sent with. These are the uses that a StorageClass distinguishes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub enum SecretUse {
    /// `CreateVolume` and `DeleteVolume`.
    Provisioner,
    /// `ControllerPublishVolume` and `ControllerUnpublishVolume`.
    ControllerPublish,
    /// `NodeStageVolume`.
    NodeStage,
    /// `NodePublishVolume`.
    NodePublish,
    /// `ControllerExpandVolume`.
    ControllerExpand,
    /// `NodeExpandVolume`.
    NodeExpand,
}

/// The namespace and the name of a Secret in a [`SecretStore`].
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SecretRef {
    namespace: String,
    name: String,
}

impl SecretRef {
    /// Refers to a Secret.
    pub fn new(namespace: impl Into<String>, name: impl Into<String>) -> Self {
        let (namespace, name) = (namespace.into(), name.into());
        Self { namespace, name }
    }

    /// Returns the Secret's namespace.
    pub fn namespace(&self) -> &str {
        &self.namespace
    }

    /// Returns the Secret's name.
    pub fn name(&self) -> &str {
        &self.name
    }
}

impl fmt::Display for SecretRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// Provides the Secrets that volumes refer to. See
/// [`Manager::set_secret_store`](super::Manager::set_secret_store).
pub trait SecretStore: fmt::Debug + Send + Sync + 'static {
    /// Returns a Secret's current content. The manager calls this before each CSI call that takes
    /// the Secret, and never stores the result on disk. An error must not quote a secret.
    fn get<'a>(&'a self, secret: &'a SecretRef) -> BoxFuture<'a, Result<Secrets, String>>;
}

/// Returns the secrets for one call. A secrets file applies to every call, and takes precedence.
pub(super) async fn read(
    shared: &Shared,
    file: Option<&Path>,
    secret: Option<&SecretRef>,
) -> Result<Secrets, Error> {
    let result = match (file, secret, shared.secret_store.get()) {
        (Some(file), ..) => secrets_file::read(file).await,
        (None, None, _) => Ok(Secrets::none()),
        (None, Some(secret), Some(store)) => store.get(secret).await.map_err(Error::invalid),
        (None, Some(secret), None) => Err(Error::invalid(format!(
            "it needs the Secret {secret}, but the host has no Secrets; start the host with \
             --classes and put the Secret there, or specify a secrets file"
        ))),
    };
    result.map_err(|mut error| {
        error.lacks_secrets = true;
        error
    })
}
