//! The benchmark, which `scripts/bench` runs inside the lab (an isolated test cluster). It prints a
//! Markdown table.
#![allow(clippy::unwrap_used, clippy::panic, reason = "a benchmark")]

mod allocation;
mod chart;
mod cluster;
mod cost;
mod figure;
mod hosts;
mod library;
mod migration;
mod pod_volumes;
mod program;
mod registrar;
mod stuck_pods;
mod table;
mod untaint;
mod volumes;

use std::path::PathBuf;

use clap::Parser;

#[derive(Parser)]
struct Args {
    /// The path of upstream's node-driver-registrar executable
    #[arg(long)]
    registrar: Option<PathBuf>,
    /// The path of upstream's livenessprobe executable
    #[arg(long, requires = "registrar")]
    livenessprobe: Option<PathBuf>,
    /// Write an SVG chart to this file, showing nodeplug's times beside upstream's
    #[arg(long)]
    chart: Option<PathBuf>,
    /// Run as a child of the benchmark, and serve 1,000 plugins whose paths have this prefix
    #[arg(long, hide = true)]
    crowd: Option<String>,
    /// The parts to run
    #[arg(default_values = ["pods", "hosts", "library", "volumes", "registrar", "untaint", "migration", "doctor"])]
    parts: Vec<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let args = Args::parse();
    if let Some(prefix) = args.crowd {
        hosts::mass_registration::serve(&prefix).await;
        return;
    }

    let is_selected = |part: &str| args.parts.iter().any(|wanted| wanted == part);
    let mut table = table::Table::start();
    if is_selected("pods") {
        pod_volumes::compare(&mut table).await;
    }
    if is_selected("hosts") {
        hosts::compare(&mut table).await;
    } else {
        // Stop the kubelet, as the `hosts` part would have done, so that the kubelet takes no CPU
        // time from later parts.
        nodeplug_testkit::lab::run_command("stop-kubelet");
    }
    if is_selected("library") {
        library::measure(&table).await;
        allocation::measure(&table);
    }
    if is_selected("volumes") {
        volumes::measure(&table).await;
    }
    if is_selected("registrar") {
        registrar::compare(
            args.registrar.as_deref(),
            args.livenessprobe.as_deref(),
            &mut table,
        );
    }
    if is_selected("untaint") {
        untaint::measure(&table).await;
    }
    if is_selected("migration") {
        migration::compare(&mut table).await;
    } else if is_selected("doctor") {
        migration::create_nodes().await;
    }
    if is_selected("doctor") {
        stuck_pods::compare(&mut table).await;
    }

    if let Some(file) = args.chart {
        std::fs::write(file, chart::draw(table.times())).unwrap();
    }
}
