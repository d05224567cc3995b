//! Writes log lines to standard error, as text or in Kubernetes' JSON log format.
//!
//! This replaces tracing-subscriber, to keep the binary small.

use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::time::SystemTime;

use nodeplug_util::log_queue::LogQueue;
use serde_json::json;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

use crate::command_line::{DEBUG_VERBOSITY, LogFormat};

/// Installs the global subscriber, which logs events from nodeplug's own crates. Returns the queue
/// that the lines pass through.
pub(crate) fn install(format: LogFormat, verbosity: i64) -> io::Result<LogQueue> {
    let queue = LogQueue::start(|count| {
        tracing::warn!("{count} log lines were dropped, since standard error was not read");
    })?;
    let level = if verbosity >= DEBUG_VERBOSITY {
        Level::DEBUG
    } else {
        Level::INFO
    };
    // This is the only subscriber, so setting it cannot fail.
    let _ = tracing::subscriber::set_global_default(LogSubscriber {
        format,
        max_level: level,
        queue: queue.clone(),
    });
    Ok(queue)
}

/// Prints to standard error in one write, so that other output cannot appear in the middle of the
/// line.
pub(crate) fn print_line(mut line: String) {
    line.push('\n');
    // If standard error is closed, there is nowhere to report the error.
    let _ = io::stderr().write_all(line.as_bytes());
}

struct LogSubscriber {
    format: LogFormat,
    /// The most verbose level that is logged.
    max_level: Level,
    queue: LogQueue,
}

impl Subscriber for LogSubscriber {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("nodeplug") && *metadata.level() <= self.max_level
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = MessageVisitor::default();
        event.record(&mut message);

        let line = match self.format {
            LogFormat::Text => text_line(event.metadata(), &message.text),
            LogFormat::Json => json_line(event.metadata(), &message.text),
        };
        self.queue.push(format!("{line}\n").as_bytes());
    }

    // This program creates no spans.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

fn text_line(metadata: &Metadata<'_>, message: &str) -> String {
    let time = humantime::format_rfc3339_millis(SystemTime::now());
    format!("{time} {:>5} {message}", metadata.level())
}

fn json_line(metadata: &Metadata<'_>, message: &str) -> String {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    let milliseconds = since_epoch.as_secs_f64() * 1e3;
    let mut line = json!({"ts": milliseconds, "caller": metadata.target(), "msg": message});

    // Kubernetes' format has no level field. An error has `err`, and every other line has a
    // verbosity.
    match *metadata.level() {
        Level::ERROR => line["err"] = message.into(),
        Level::DEBUG => line["v"] = DEBUG_VERBOSITY.into(),
        _ => line["v"] = 0.into(),
    }
    line.to_string()
}

/// Collects an event's text. Our events have only a message field.
#[derive(Default)]
struct MessageVisitor {
    text: String,
}

impl Visit for MessageVisitor {
    fn record_debug(&mut self, _: &Field, value: &dyn fmt::Debug) {
        // Writing to a `String` cannot fail.
        let _ = write!(self.text, "{value:?}");
    }
}
