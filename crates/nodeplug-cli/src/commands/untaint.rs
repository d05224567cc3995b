//! `nodeplug untaint`: removes startup taints from nodes until it receives a termination signal.

use std::process::ExitCode;

use nodeplug_ops::taints::{Rule, Status, Untainter};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::flags::cluster::{ClusterArgs, to_inconclusive};
use crate::monitoring::{self, StatusSource};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The taint <driver>/agent-not-ready needs no rule. It is removed once that CSI \
                  driver is registered on the node."
)]
pub(crate) struct Args {
    /// Remove the taint KEY once every named CSI driver is registered and every named device
    /// resource is allocatable, such as example.com/no-gpu=nvidia.com/gpu; can be repeated
    #[arg(long, value_name = "KEY=NAME[,NAME...]")]
    rule: Vec<Rule>,
    /// Log the taints that would be removed, without changing anything
    #[arg(long)]
    dry_run: bool,
    /// Serve /metrics, /healthz and /readyz on this address, such as :9811 [default: off]
    #[arg(long, value_name = "HOST:PORT")]
    metrics_address: Option<String>,
    #[command(flatten)]
    cluster: ClusterArgs,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let shutdown = nodeplug_util::signals::termination_token()?;
    match shutdown.run_until_cancelled(remove_taints(args)).await {
        Some(result) => result,
        None => Ok(ExitCode::SUCCESS),
    }
}

/// Runs the controller. Returns only if it fails to start.
async fn remove_taints(args: Args) -> anyhow::Result<ExitCode> {
    let client = args
        .cluster
        .config()
        .connect()
        .await
        .map_err(to_inconclusive)?;
    let untainter = Untainter::new(client, args.rule).dry_run(args.dry_run);
    if let Some(address) = &args.metrics_address {
        let listener = monitoring::bind(address).await?;
        tokio::spawn(monitoring::serve(listener, untainter.status()));
    }
    match untainter.run().await {}
}

impl StatusSource for Status {
    fn why_not_ready(&self) -> Option<String> {
        self.not_ready_reason()
    }

    fn metrics(&self) -> Registry {
        let counts = self.counts();
        let mut metrics = Registry::with_prefix("nodeplug_untaint");
        let is_ready = self.not_ready_reason().is_none();
        metrics.register(
            "ready",
            "1 while /readyz passes",
            ConstGauge::new(i64::from(is_ready)),
        );
        metrics.register(
            "nodes",
            "Nodes in the cluster",
            ConstGauge::new(counts.nodes as i64),
        );
        metrics.register(
            "tainted_nodes",
            "Nodes that still have a startup taint",
            ConstGauge::new(counts.tainted_nodes as i64),
        );
        metrics.register(
            "removals",
            "Taints removed",
            ConstCounter::new(counts.removals),
        );
        metrics.register(
            "failures",
            "Removal attempts that the API server rejected or did not respond to",
            ConstCounter::new(counts.failures),
        );
        metrics
    }
}
