//! Flags that say which cluster to use, and how.
//!
//! The functions here wrap those of [`nodeplug_kube::cluster`], so that a cluster which cannot be
//! read ends a command with the status of [`CouldNotLook`].

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::path::PathBuf;

use anyhow::Context;
use kube::{Client, Resource};
use nodeplug_kube::migration::{InTreePlugin, UnknownPlugin};
use nodeplug_kube::{Publisher, cluster};
use nodeplug_wire::text::with_causes;
use serde::de::DeserializeOwned;

use crate::terminal::exit::CouldNotLook;

/// How `run` joins a cluster. It never does so unasked.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub(crate) struct Membership {
    /// Publish to the cluster in this file
    #[arg(long, value_name = "FILE", group = "cluster", requires = "node_name")]
    kubeconfig: Option<PathBuf>,
    /// Publish to the cluster that this pod runs in
    #[arg(long, group = "cluster", requires = "node_name")]
    in_cluster: bool,
    /// The Node to publish to
    #[arg(long, value_name = "NAME", requires = "cluster")]
    node_name: Option<String>,
    /// How often to read the Node and the CSINode again, give or take 20 %. Zero means as often
    /// as the budget of requests allows
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    resync_period: humantime::Duration,
    /// How long after the start to keep the entries of drivers that have not come back
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    orphan_grace: humantime::Duration,
    /// The in-tree plugins to list as migrated, joined by commas; it may be empty
    /// [default: all seven]
    #[arg(long, value_name = "LIST", requires = "cluster", value_parser = plugin_list)]
    migrated_plugins: Option<BTreeSet<InTreePlugin>>,
    /// Publish even though a live kubelet holds the node's Lease
    #[arg(long)]
    force: bool,
}

impl Membership {
    /// The publisher that the flags describe, or `None` if they name no cluster.
    pub(crate) async fn publisher(&self) -> anyhow::Result<Option<Publisher>> {
        let Some(node_name) = &self.node_name else {
            return Ok(None);
        };
        // With --node-name, clap requires either --kubeconfig or --in-cluster.
        let client = cluster::connect_for_publishing(self.kubeconfig.as_deref()).await;
        let mut publisher = Publisher::new(client.map_err(could_not_look)?, node_name)
            .context(CouldNotLook("wrong --node-name".into()))?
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
fn plugin_list(list: &str) -> Result<BTreeSet<InTreePlugin>, UnknownPlugin> {
    list.split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .map(str::parse)
        .collect()
}

/// How any other command finds its cluster: as kubectl does.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub(crate) struct Access {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub(crate) kubeconfig: Option<PathBuf>,
    /// The context to use
    #[arg(long, value_name = "NAME")]
    pub(crate) context: Option<String>,
}

impl Access {
    pub(crate) async fn client(&self) -> anyhow::Result<Client> {
        cluster::connect(self.kubeconfig.as_deref(), self.context.as_deref())
            .await
            .map_err(could_not_look)
    }

    /// For a command that runs until it is stopped, and so outlives its credentials.
    pub(crate) async fn lasting_client(&self) -> anyhow::Result<Client> {
        cluster::connect_for_controller(self.kubeconfig.as_deref(), self.context.as_deref())
            .await
            .map_err(could_not_look)
    }
}

/// Reads an object that is in no namespace. `None` means that it does not exist.
pub(crate) async fn get<K>(client: &Client, name: &str) -> anyhow::Result<Option<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    cluster::get(client, name).await.map_err(could_not_look)
}

/// Reads the minor release of the API server.
pub(crate) async fn server_release(client: &Client) -> anyhow::Result<u32> {
    cluster::server_release(client)
        .await
        .map_err(could_not_look)
}

/// Parses a flag's Kubernetes version into its minor release.
pub(crate) fn minor_release(version: &str) -> Result<u32, &'static str> {
    cluster::minor_release(version).ok_or("write it like 1.34")
}

/// Marks an error of the cluster as one after which the question is still open.
pub(crate) fn could_not_look(error: cluster::Error) -> anyhow::Error {
    CouldNotLook(with_causes(&error)).into()
}
