//! The `nodeplug` program. This file parses the command line and starts one of [`commands`].
//!
//! Each module imports only from those below it in this table.
//!
//! | Module | Contents |
//! | --- | --- |
//! | [`commands`] | Each command's own flags, and how it prints its result |
//! | [`daemon`] | The host and the services of `nodeplug run` |
//! | [`control`] | The API through which the other commands reach a running host |
//! | [`monitoring`] | The server for probes and metrics |
//! | [`mocks`] | Sample plugins |
//! | [`flags`], [`input`] | The flags and input files that several commands share |
//! | [`root`] | The paths in the root directory, and its lock |
//! | [`terminal`] | Output, logs and exit statuses |
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod commands;
mod control;
mod daemon;
mod flags;
mod input;
mod mocks;
mod monitoring;
mod root;
mod terminal;

use std::process::ExitCode;
use std::time::Duration;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};

use flags::kubectl;
use flags::root::RootArgs;
use terminal::{exit, logging};

/// How long to wait at exit for blocking tasks, such as a DNS lookup.
const EXIT_DEADLINE: Duration = Duration::from_millis(300);
/// Limits Tokio's blocking pool. kube runs a credential helper on a blocking thread, and if the
/// helper hangs, kube starts another thread for each request.
const MAX_BLOCKING_THREADS: usize = 16;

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
    /// Create, mount and remove CSI volumes through the running host
    Volume(Box<commands::volume::Args>),
    /// Take, list and remove snapshots of volumes through the running host
    Snapshot(commands::snapshot::Args),
    /// List, allocate and release devices through the running host
    Device(commands::device::Args),
    /// Prepare and unprepare DRA claims through the running host
    #[command(subcommand)]
    Dra(commands::dra::Command),
    /// Install a Flexvolume driver, or call one
    #[command(subcommand)]
    Flex(commands::flex::Command),
    /// Show CSI migration status, decide how a volume is routed, and translate manifests
    #[command(subcommand)]
    Migration(commands::migration::Command),
    /// Remove each node's startup taints once its drivers are registered
    Untaint(commands::untaint::Args),
    /// Diagnose why a pod is stuck, or why a plugin is not registered with the kubelet
    Doctor(Box<commands::doctor::Args>),
    /// Test a plugin's registration against scripted kubelet behaviour
    Check(Box<commands::check::Args>),
    /// Print a shell completion script
    Completions(commands::completions::Args),
    /// Write a manual page for each command
    #[command(hide = true)]
    ManPages(commands::man_pages::Args),
}

/// Parses the command line. For `--help` or a usage error, this prints the message and exits.
fn parse_command_line() -> anyhow::Result<Cli> {
    let mut args = Vec::from_iter(std::env::args_os());
    let mut command = Cli::command();
    if kubectl::is_invoked_as_plugin(&args) {
        kubectl::move_doctor_first(&mut args);
        command = command
            .bin_name(kubectl::BIN_NAME)
            .after_help("For a stuck pod: kubectl nodeplug doctor -n NAMESPACE --pod NAME");
    }
    flags::config::append_flags(&command, &mut args)?;
    Ok(Cli::from_arg_matches(&command.get_matches_from(args)).unwrap_or_else(|error| error.exit()))
}

async fn dispatch(cli: Cli) -> anyhow::Result<ExitCode> {
    let root = cli.root;
    match cli.command {
        Command::Run(args) => commands::run::run(*args, root.resolve()?).await,
        Command::Status(args) => commands::status::run(args, root.resolve()?).await,
        Command::Wait(args) => commands::wait::run(args, root.resolve()?).await,
        Command::Mock(args) => commands::mock::run(args, root.resolve()?).await,
        Command::Volume(args) => commands::volume::run(*args, root.resolve()?).await,
        Command::Snapshot(args) => commands::snapshot::run(args, root.resolve()?).await,
        Command::Device(args) => commands::device::run(args, root.resolve()?).await,
        Command::Dra(command) => commands::dra::run(command, root.resolve()?).await,
        Command::Flex(command) => commands::flex::run(command, root.resolve()?).await,
        Command::Migration(command) => commands::migration::run(command).await,
        Command::Untaint(args) => commands::untaint::run(args).await,
        // These two commands have different defaults for the root, so they get the raw flags.
        Command::Doctor(args) => commands::doctor::run(*args, root).await,
        Command::Check(args) => commands::check::run(*args, root).await,
        Command::Completions(args) => commands::completions::run(&args, Cli::command()),
        Command::ManPages(args) => commands::man_pages::run(&args, Cli::command()),
    }
}

fn run(cli: Cli) -> anyhow::Result<ExitCode> {
    if matches!(
        cli.command,
        Command::Run(_) | Command::Mock(_) | Command::Untaint(_)
    ) {
        logging::start_queue()?;
    }
    cli.logging.install();

    // One thread is enough for thousands of plugins, and avoids moving work between cores.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(MAX_BLOCKING_THREADS)
        .enable_all()
        .build()?;
    let result = runtime.block_on(dispatch(cli));
    runtime.shutdown_timeout(EXIT_DEADLINE);
    result
}

fn main() -> ExitCode {
    let status = match parse_command_line().and_then(run) {
        Ok(status) => status,
        Err(error) => exit::report_error(&error).into(),
    };
    if let Some(queue) = logging::queue() {
        queue.flush();
    }
    status
}
