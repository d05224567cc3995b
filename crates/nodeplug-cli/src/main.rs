//! The `nodeplug` program.

mod commands;
mod control;
mod daemon;
mod flags;
mod input;
mod mocks;
mod root;
mod terminal;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use flags::root::RootArgs;
use terminal::{exit, logging};

/// Host, inspect and test Kubernetes node plugins
#[derive(Debug, Parser)]
#[command(name = "nodeplug", version, max_term_width = 100)]
#[command(after_help = "To see it work: nodeplug run --with-samples")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    root: RootArgs,
    #[command(flatten)]
    logging: logging::LogArgs,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Host plugins until SIGTERM or SIGINT
    Run(Box<commands::run::Args>),
    /// List the running host's plugins
    Status(commands::status::Args),
    /// Wait until a plugin is registered
    Wait(commands::wait::Args),
    /// Serve a sample plugin
    Mock(commands::mock::Args),
    /// List, allocate and release devices through the running host
    Device(commands::device::Args),
    /// Prepare and unprepare DRA claims through the running host
    #[command(subcommand)]
    Dra(commands::dra::Command),
    /// Install a Flexvolume driver, or call one
    #[command(subcommand)]
    Flex(commands::flex::Command),
    /// Report on, decide and translate CSI migration
    #[command(subcommand)]
    Migration(commands::migration::Command),
    /// Find why plugins are not registered with the kubelet. Changes nothing
    Doctor(commands::doctor::Args),
    /// Test a plugin's registration against scripted kubelet behaviour
    Check(commands::check::Args),
    /// Print a script that completes commands in your shell
    Completions(commands::completions::Args),
}

async fn dispatch(cli: Cli) -> anyhow::Result<ExitCode> {
    let root = cli.root;
    match cli.command {
        Command::Run(args) => commands::run::run(*args, root.resolve()?).await,
        Command::Status(args) => commands::status::run(args, root.resolve()?).await,
        Command::Wait(args) => commands::wait::run(args, root.resolve()?).await,
        Command::Mock(args) => commands::mock::run(args, root.resolve()?).await,
        Command::Device(args) => commands::device::run(args, root.resolve()?).await,
        Command::Dra(command) => commands::dra::run(command, root.resolve()?).await,
        Command::Flex(command) => commands::flex::run(command, root.resolve()?).await,
        Command::Migration(command) => commands::migration::run(command).await,
        Command::Doctor(args) => commands::doctor::run(args, root).await,
        Command::Check(args) => commands::check::run(args, root).await,
        Command::Completions(args) => commands::completions::run(&args),
    }
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    cli.logging.install();
    // One thread keeps up with thousands of plugins, and hands no work between cores.
    let result = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .build()
        .map(|runtime| {
            let result = runtime.block_on(dispatch(cli));
            // A scan that is stuck on a dead disk must not hold up the exit.
            runtime.shutdown_timeout(std::time::Duration::from_millis(300));
            result
        });
    result
        .unwrap_or_else(|error| Err(error.into()))
        .unwrap_or_else(|error| exit::report(&error).into())
}
