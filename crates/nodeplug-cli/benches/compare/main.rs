//! The benchmark, which `scripts/bench` runs inside the lab. It prints a Markdown table.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a benchmark")]

mod allocation;
mod chart;
mod cluster;
mod figure;
mod hosts;
mod library;
mod migration;
mod pod_volumes;
mod program;
mod registrar;
mod table;
mod untaint;
mod volumes;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
struct Args {
    /// Upstream's node-driver-registrar
    #[arg(long)]
    registrar: Option<PathBuf>,
    /// Upstream's livenessprobe
    #[arg(long, requires = "registrar")]
    livenessprobe: Option<PathBuf>,
    /// Write an SVG chart of the times that are compared with upstream to this file
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Run as a child of the benchmark, and serve 1,000 plugins whose paths have this prefix
    #[arg(long, hide = true)]
    crowd: Option<String>,
    /// The parts to run
    #[arg(default_values = ["pods", "hosts", "library", "volumes", "registrar", "untaint", "migration"])]
    parts: Vec<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args = Args::parse();
    if let Some(prefix) = args.crowd {
        hosts::crowd::serve(&prefix).await;
        return;
    }

    let wanted = |part: &str| args.parts.iter().any(|wanted| wanted == part);
    let mut table = table::Table::start();
    if wanted("pods") {
        pod_volumes::compare(&mut table).await;
    }
    if wanted("hosts") {
        hosts::compare(&mut table).await;
    } else {
        // The `hosts` part also stops the kubelet, so that it takes no CPU time from later parts.
        nodeplug_testkit::lab::control("stop-kubelet");
    }
    if wanted("library") {
        library::measure(&table).await;
        allocation::measure(&table);
    }
    if wanted("volumes") {
        volumes::measure(&table).await;
    }
    if wanted("registrar") {
        registrar::compare(
            args.registrar.as_deref(),
            args.livenessprobe.as_deref(),
            &mut table,
        );
    }
    if wanted("untaint") {
        untaint::measure(&table).await;
    }
    if wanted("migration") {
        migration::compare(&mut table).await;
    }

    if let Some(file) = args.chart {
        std::fs::write(file, chart::draw(table.times())).unwrap();
    }
}
