//! The global flags for logs, which go to standard error.

use std::io;
use std::sync::OnceLock;

use anstream::{AutoStream, ColorChoice};
use clap::ValueEnum;
use nodeplug_util::log_queue::LogQueue;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::writer::BoxMakeWriter;
use tracing_subscriber::prelude::*;

static QUEUE: OnceLock<LogQueue> = OnceLock::new();

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Global options")]
pub(crate) struct LogArgs {
    /// The format of the logs on standard error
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

/// Sends all further log lines through a queue, for a command that must keep running when standard
/// error is not being read. Other commands block on standard error, and so lose no lines.
pub(crate) fn start_queue() -> io::Result<()> {
    let queue = LogQueue::start(|count| {
        tracing::warn!("{count} log lines were dropped, since standard error was not read");
    })?;
    QUEUE.get_or_init(|| queue);
    Ok(())
}

/// The queue, if one has been started.
pub(crate) fn queue() -> Option<&'static LogQueue> {
    QUEUE.get()
}

impl LogArgs {
    /// Installs the global logger that the flags describe. Call this once.
    pub(crate) fn install(&self) {
        // Keep only the logs of nodeplug's own crates. Dependencies would log the same error at
        // every retry, whereas nodeplug reports it only once.
        let own_crates = Targets::new().with_target("nodeplug", self.log_level);
        let subscriber = tracing_subscriber::registry().with(own_crates);

        let writer = match queue() {
            Some(queue) => BoxMakeWriter::new(|| queue.clone()),
            None => BoxMakeWriter::new(io::stderr),
        };
        let fmt_layer = tracing_subscriber::fmt::layer()
            .with_writer(writer)
            .with_target(false)
            // Otherwise, when a write to standard error fails, the layer would report the failure
            // on standard error too, and panic.
            .log_internal_errors(false);
        let use_colour = AutoStream::choice(&std::io::stderr()) != ColorChoice::Never;
        match self.log_format {
            Format::Text => subscriber.with(fmt_layer.with_ansi(use_colour)).init(),
            Format::Json => subscriber.with(fmt_layer.json().flatten_event(true)).init(),
        }
    }
}
