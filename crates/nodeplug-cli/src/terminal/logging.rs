//! The global flags for logs, which go to standard error.

use anstream::{AutoStream, ColorChoice};
use clap::ValueEnum;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct LogArgs {
    /// How to write logs on standard error
    #[arg(
        long,
        global = true,
        value_name = "FORMAT",
        default_value = "text",
        env = "NODEPLUG_LOG_FORMAT"
    )]
    log_format: Format,
    /// The least severe level to log: error, warn, info, debug or trace
    #[arg(
        long,
        global = true,
        value_name = "LEVEL",
        default_value = "info",
        env = "NODEPLUG_LOG_LEVEL"
    )]
    log_level: Level,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
enum Format {
    Text,
    Json,
}

impl LogArgs {
    /// Makes the flags hold for the whole process. It is called once.
    pub(crate) fn install(&self) {
        // Only our own crates log. The others would repeat at each retry what we report once.
        let own_crates = Targets::new().with_target("nodeplug", self.log_level);
        let logs = tracing_subscriber::registry().with(own_crates);

        let lines = tracing_subscriber::fmt::layer()
            .with_writer(std::io::stderr)
            .with_target(false)
            // It would report a failed write on standard error too, and panic.
            .log_internal_errors(false);
        let colour = AutoStream::choice(&std::io::stderr()) != ColorChoice::Never;
        match self.log_format {
            Format::Text => logs.with(lines.with_ansi(colour)).init(),
            Format::Json => logs.with(lines.json().flatten_event(true)).init(),
        }
    }
}
