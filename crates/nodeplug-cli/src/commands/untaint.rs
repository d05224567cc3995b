//! `nodeplug untaint`: lifts start-up taints until it is told to stop.

use std::process::ExitCode;

use nodeplug_kube::taints::{Rule, Status, Untainter};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::registry::Registry;

use crate::flags::cluster::Access;
use crate::monitoring::{self, Monitored};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "With no rule, <driver>/agent-not-ready goes once that CSI driver is registered."
)]
pub(crate) struct Args {
    /// Lift the taint KEY once all these CSI drivers are registered and device resources are
    /// allocatable, such as example.com/no-gpu=nvidia.com/gpu; repeat it for more
    #[arg(long, value_name = "KEY=NAME[,NAME...]")]
    rule: Vec<Rule>,
    /// Log what would be removed, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Serve /metrics, /healthz and /readyz here, such as :9811 [default: off]
    #[arg(long, value_name = "HOST:PORT")]
    metrics_address: Option<String>,
    #[command(flatten)]
    cluster: Access,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let shutdown = nodeplug_wire::signals::termination()?;
    match shutdown.run_until_cancelled(lift_taints(args)).await {
        Some(result) => result,
        None => Ok(ExitCode::SUCCESS),
    }
}

/// This ends only if it cannot start.
async fn lift_taints(args: Args) -> anyhow::Result<ExitCode> {
    let client = args.cluster.lasting_client().await?;
    let untainter = Untainter::new(client, args.rule).dry_run(args.dry_run);
    if let Some(address) = &args.metrics_address {
        let listener = monitoring::bind(address).await?;
        tokio::spawn(monitoring::serve(listener, untainter.status()));
    }
    match untainter.run().await {}
}

impl Monitored for Status {
    fn why_not_ready(&self) -> Option<String> {
        self.problem()
    }

    fn metrics(&self) -> Registry {
        let counts = self.counts();
        let mut metrics = Registry::with_prefix("nodeplug_untaint");
        let is_ready = self.problem().is_none();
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
            "Nodes that still have a start-up taint",
            ConstGauge::new(counts.tainted_nodes as i64),
        );
        metrics.register(
            "removals",
            "Taints removed",
            ConstCounter::new(counts.removals),
        );
        metrics.register(
            "failures",
            "Tries that the API server refused or did not answer",
            ConstCounter::new(counts.failures),
        );
        metrics
    }
}
