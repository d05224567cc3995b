//! Log lines on standard error, as text or with the JSON keys of Kubernetes.

use std::fmt::{self, Write as _};
use std::io::{self, Write};
use std::time::SystemTime;

use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

pub(crate) struct Log {
    pub(crate) json: bool,
    pub(crate) verbose: bool,
}

struct Message(String);

impl Visit for Message {
    fn record_debug(&mut self, _: &Field, value: &dyn fmt::Debug) {
        let _ = write!(self.0, "{value:?}");
    }
}

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("nodeplug")
            && *metadata.level()
                <= if self.verbose {
                    Level::DEBUG
                } else {
                    Level::INFO
                }
    }

    fn event(&self, event: &Event<'_>) {
        let mut message = Message(String::new());
        event.record(&mut message);
        let (now, level) = (SystemTime::now(), *event.metadata().level());
        let line = if self.json {
            let millis = now
                .duration_since(SystemTime::UNIX_EPOCH)
                .unwrap_or_default()
                .as_secs_f64()
                * 1e3;
            let mut line = serde_json::json!({"ts": millis, "caller": event.metadata().target(), "msg": message.0});
            match level {
                Level::ERROR => line["err"] = line["msg"].clone(),
                level => line["v"] = if level == Level::DEBUG { 4 } else { 0 }.into(),
            }
            format!("{line}\n")
        } else {
            format!(
                "{} {level:>5} {}\n",
                humantime::format_rfc3339_millis(now),
                message.0
            )
        };
        print(&line);
    }

    // Nothing here makes spans.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}

pub(crate) fn print(text: &str) {
    // With standard error closed there is nobody left to tell.
    let _ = io::stderr().write_all(text.as_bytes());
}
