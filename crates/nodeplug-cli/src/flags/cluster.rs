//! The flags that select a cluster and configure its use.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::Context;
use nodeplug_kube::migration::{InTreePlugin, UnknownPluginError};
use nodeplug_kube::{ClusterConfig, Publisher, api, objects};
use nodeplug_ops::command_client;
use nodeplug_util::text::with_causes;

use crate::terminal::exit::InconclusiveError;

/// The flags with which `run` joins a cluster. Without these flags, `run` never contacts a cluster.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub(crate) struct PublishArgs {
    /// Publish the plugins to the cluster in this kubeconfig
    #[arg(long, value_name = "FILE", group = "cluster", requires = "node_name")]
    kubeconfig: Option<PathBuf>,
    /// Publish the plugins to the cluster that this pod runs in
    #[arg(long, group = "cluster", requires = "node_name")]
    in_cluster: bool,
    /// The name of the Node to publish to
    #[arg(long, value_name = "NAME", requires = "cluster")]
    node_name: Option<String>,
    /// How often to re-read the Node and the CSINode, with 20 % jitter. Zero means as often as the
    /// API request budget allows
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    resync_period: humantime::Duration,
    /// How long after startup to keep the CSINode entries of drivers that have not registered again
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    orphan_grace: humantime::Duration,
    /// The in-tree plugins to list as migrated, separated by commas; may be empty [default: all
    /// seven]
    #[arg(long, value_name = "LIST", requires = "cluster", value_parser = plugin_list)]
    migrated_plugins: Option<BTreeSet<InTreePlugin>>,
    /// Publish even if a running kubelet holds the node's Lease
    #[arg(long)]
    force: bool,
}

impl PublishArgs {
    /// Creates the publisher that the flags describe, or returns `None` if they select no cluster.
    pub(crate) async fn build_publisher(&self) -> anyhow::Result<Option<Publisher>> {
        let Some(node_name) = &self.node_name else {
            return Ok(None);
        };
        // With --node-name, clap requires either --kubeconfig or --in-cluster.
        let config = match &self.kubeconfig {
            Some(path) => ClusterConfig::like_kubectl(Some(path), None),
            None => ClusterConfig::in_cluster(),
        };
        let client = config.connect().await.map_err(to_inconclusive)?;
        let mut publisher = Publisher::new(client, node_name)
            .context(InconclusiveError("invalid --node-name".into()))?
            .resync_period(*self.resync_period)
            .orphan_grace(*self.orphan_grace)
            .yield_to_kubelet(!self.force);
        if let Some(plugins) = &self.migrated_plugins {
            publisher = publisher.migrated_plugins(plugins.iter().copied());
        }
        Ok(Some(publisher))
    }
}

/// Parses the value of `--migrated-plugins`.
fn plugin_list(list: &str) -> Result<BTreeSet<InTreePlugin>, UnknownPluginError> {
    list.split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .map(str::parse)
        .collect()
}

/// The flags with which commands other than `run` find their cluster, in the same way as kubectl.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub(crate) struct ClusterArgs {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The kubeconfig context to use
    #[arg(long, value_name = "NAME")]
    pub(crate) context: Option<String>,
}

impl ClusterArgs {
    pub(crate) fn config(&self) -> ClusterConfig {
        ClusterConfig::like_kubectl(self.kubeconfig.as_deref(), self.context.as_deref())
    }

    /// Connects for a command that reads the cluster once and then exits.
    pub(crate) async fn connect(&self) -> anyhow::Result<api::Client> {
        let transport = self.config().connect_once().await;
        Ok(command_client(transport.map_err(to_inconclusive)?))
    }
}

/// Parses a Kubernetes version from a flag, and returns its minor version.
pub(crate) fn minor_version(version: &str) -> Result<u32, &'static str> {
    objects::minor_version(version).ok_or("expected a version such as 1.34")
}

/// Wraps a cluster error as [`InconclusiveError`], so that the command exits with status 2.
pub(crate) fn to_inconclusive(error: impl std::error::Error + 'static) -> anyhow::Error {
    InconclusiveError(with_causes(&error)).into()
}
