//! Flags that say which cluster to use, and how.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::{Api, Client, Config, Resource};
use nodeplug_kube::Publisher;
use nodeplug_kube::migration::{InTreePlugin, UnknownPlugin};
use nodeplug_wire::text::with_causes;
use serde::de::DeserializeOwned;

use crate::terminal::exit::CouldNotLook;

const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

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
    /// The in-tree plugins to list as migrated, joined by commas; it may be empty [default: all seven]
    #[arg(long, value_name = "LIST", requires = "cluster", value_parser = plugin_list)]
    migrated_plugins: Option<BTreeSet<InTreePlugin>>,
    /// Publish even though a live kubelet holds the node's Lease
    #[arg(long)]
    force: bool,
}

impl Membership {
    pub(crate) async fn publisher(&self) -> anyhow::Result<Option<Publisher>> {
        let Some(node_name) = &self.node_name else {
            return Ok(None);
        };
        let config = match &self.kubeconfig {
            Some(file) => from_file(file, None).await?,
            None => Config::incluster().context(CouldNotLook(
                "--in-cluster works only in a pod; use --kubeconfig".into(),
            ))?,
        };
        let mut publisher = Publisher::new(client(config).await?, node_name)
            .context(CouldNotLook("wrong --node-name".into()))?;
        if let Some(plugins) = &self.migrated_plugins {
            publisher = publisher.migrated_plugins(plugins.iter().copied());
        }
        Ok(Some(
            publisher
                .resync_period(*self.resync_period)
                .orphan_grace(*self.orphan_grace)
                .yield_to_kubelet(!self.force),
        ))
    }
}

fn plugin_list(list: &str) -> Result<BTreeSet<InTreePlugin>, UnknownPlugin> {
    list.split(',')
        .map(str::trim)
        .filter(|name| !name.is_empty())
        .map(str::parse)
        .collect()
}

/// How a command that only reads finds its cluster: as kubectl does.
#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Cluster options")]
pub(crate) struct Access {
    /// The kubeconfig to use [default: $KUBECONFIG, ~/.kube/config, or the pod's service account]
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// The context to use
    #[arg(long, value_name = "NAME")]
    context: Option<String>,
}

impl Access {
    pub(crate) fn is_default(&self) -> bool {
        self.kubeconfig.is_none() && self.context.is_none()
    }

    pub(crate) async fn client(&self) -> anyhow::Result<Client> {
        let options = KubeConfigOptions {
            context: self.context.clone(),
            ..Default::default()
        };
        client(match &self.kubeconfig {
            Some(file) => from_file(file, options.context).await?,
            None => match Config::from_kubeconfig(&options).await {
                Ok(config) => config,
                Err(error) => Config::incluster()
                    .ok()
                    .filter(|_| self.context.is_none())
                    .ok_or(error)
                    .context(CouldNotLook("found no cluster; pass --kubeconfig".into()))?,
            },
        })
        .await
    }
}

pub(crate) async fn get<K>(client: &Client, name: &str) -> anyhow::Result<Option<K>>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + Debug,
{
    ask(
        &format!("read the {} {name}", K::kind(&())),
        Api::<K>::all(client.clone()).get_opt(name),
    )
    .await
}

/// The minor release of the API server.
pub(crate) async fn server_release(client: &Client) -> anyhow::Result<u32> {
    let version = ask("read the server's version", client.apiserver_version())
        .await?
        .git_version;
    minor_release(&version).map_err(|_| {
        CouldNotLook(format!(
            "the server's version is {version:?}; pass --controller-version"
        ))
        .into()
    })
}

/// Reads `1.25`, `v1.25.3` and `v1.30.4-eks-1`.
pub(crate) fn minor_release(version: &str) -> Result<u32, &'static str> {
    let minor = version
        .trim_start_matches('v')
        .strip_prefix("1.")
        .and_then(|rest| rest.split(|c: char| !c.is_ascii_digit()).next());
    minor
        .and_then(|minor| minor.parse().ok())
        .ok_or("write it like 1.34")
}

pub(crate) async fn ask<T>(
    purpose: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> anyhow::Result<T> {
    let reason = match tokio::time::timeout(REQUEST_DEADLINE, request).await {
        Ok(Ok(answer)) => return Ok(answer),
        Ok(Err(kube::Error::Api(status))) => status.message,
        Ok(Err(error)) => with_causes(&error),
        Err(_) => format!("no answer within {REQUEST_DEADLINE:?}"),
    };
    Err(CouldNotLook(format!("cannot {purpose}: {reason}")).into())
}

async fn from_file(file: &Path, context: Option<String>) -> anyhow::Result<Config> {
    let options = KubeConfigOptions {
        context,
        ..Default::default()
    };
    let config =
        async { Config::from_custom_kubeconfig(Kubeconfig::read_from(file)?, &options).await };
    config
        .await
        .with_context(|| CouldNotLook(format!("cannot use the kubeconfig {}", file.display())))
}

async fn client(mut config: Config) -> anyhow::Result<Client> {
    config.connect_timeout = Some(Duration::from_secs(5));
    // This runs the kubeconfig's credential helper, which may take any time.
    tokio::task::spawn_blocking(|| Client::try_from(config))
        .await?
        .context(CouldNotLook("cannot use the cluster's credentials".into()))
}
