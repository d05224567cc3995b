//! Flags that say which cluster to use, and how.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Client, Config};
use nodeplug_kube::Publisher;

use crate::exit::CouldNotLook;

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
    /// How often to read the Node and the CSINode again, give or take 20 %
    #[arg(long, value_name = "DURATION", default_value = "60s")]
    resync_period: humantime::Duration,
    /// How long after the start to keep the entries of drivers that have not come back
    #[arg(long, value_name = "DURATION", default_value = "2m")]
    orphan_grace: humantime::Duration,
    /// Publish even though a live kubelet holds the node's Lease
    #[arg(long)]
    force: bool,
}

impl Membership {
    pub(crate) async fn publisher(&self) -> anyhow::Result<Option<Publisher>> {
        let Some(node_name) = &self.node_name else { return Ok(None) };
        let config = match &self.kubeconfig {
            Some(file) => from_file(file, None).await?,
            None => Config::incluster()
                .context(CouldNotLook("--in-cluster works only in a pod; use --kubeconfig".into()))?,
        };
        let publisher = Publisher::new(client(config)?, node_name).context(CouldNotLook("wrong --node-name".into()))?;
        Ok(Some(
            publisher.resync_period(*self.resync_period).orphan_grace(*self.orphan_grace).yield_to_kubelet(!self.force),
        ))
    }
}

async fn from_file(file: &Path, context: Option<String>) -> anyhow::Result<Config> {
    let options = KubeConfigOptions { context, ..Default::default() };
    let config = async { Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await };
    config.await.with_context(|| CouldNotLook(format!("cannot use the kubeconfig {}", file.display())))
}

fn client(mut config: Config) -> anyhow::Result<Client> {
    config.connect_timeout = Some(Duration::from_secs(5));
    Client::try_from(config).context(CouldNotLook("cannot use the cluster's credentials".into()))
}
