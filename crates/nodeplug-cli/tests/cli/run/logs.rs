//! The log neither stalls the host nor grows without bound.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixListener;
use std::process::Command;
use std::time::Instant;

use nodeplug_testkit::{Process, Script, eventually, http_get};

use crate::fixture::{NODEPLUG, Root};

/// A host that logs to a pipe, which is not read after the first lines.
struct HostWithUnreadLog {
    process: Process,
    address: String,
    log: BufReader<File>,
}

impl HostWithUnreadLog {
    fn start(root: &Root) -> Self {
        let script = r#"mkfifo "$1/log" && exec "$0" run --root-dir "$1" --log-level debug \
            --metrics-address 127.0.0.1:0 2>"$1/log""#;
        let mut command = Command::new("sh");
        let process = Process::spawn(command.args(["-c", script, NODEPLUG]).arg(root.path("")));
        eventually("the pipe exists", || root.path("log").exists());

        let mut log = BufReader::new(File::open(root.path("log")).unwrap());
        let address = read_past(&mut log, "address=");
        Self {
            process,
            address,
            log,
        }
    }

    /// Overflows the pipe and the log queue, by adding many sockets that each cause a log line.
    fn overflow_log(&self, root: &Root) {
        let dir = root.path("stale");
        fs::create_dir(&dir).unwrap();
        for index in 0..6000 {
            UnixListener::bind(dir.join(index.to_string())).unwrap();
        }
        let in_registry = root.path("plugins_registry/stale");
        fs::rename(&dir, &in_registry).unwrap();
        eventually("lines are dropped", || self.dropped_lines() > 0);
        fs::rename(in_registry, dir).unwrap();
    }

    fn dropped_lines(&self) -> u64 {
        let (_, metrics) = http_get(&self.address, "/metrics");
        let mut lines = metrics.lines();
        let count = lines.find_map(|line| line.strip_prefix("nodeplug_dropped_log_lines_total "));
        count.unwrap().parse().unwrap()
    }
}

/// Reads up to the line that contains `text`, and returns the rest of that line.
fn read_past(log: &mut BufReader<File>, text: &str) -> String {
    for line in log.lines() {
        if let Some((_, rest)) = line.unwrap().split_once(text) {
            return rest.to_owned();
        }
    }
    panic!("the log has ended without {text:?}");
}

#[test]
fn an_unread_log_does_not_block_the_host() {
    let root = Root::new();
    let mut host = HostWithUnreadLog::start(&root);
    host.overflow_log(&root);

    let _plugin = root.serve("a", Script::csi("a"));

    root.wait_for_state("a", "registered");
    assert_eq!(host.process.terminate(), Some(0));
}

#[test]
fn dropped_lines_are_reported_once_the_log_is_read_again() {
    let root = Root::new();
    let mut host = HostWithUnreadLog::start(&root);
    host.overflow_log(&root);

    let rest = read_past(&mut host.log, "log lines were dropped");

    assert_eq!(rest, ", since standard error was not read");
}

#[test]
fn a_flapping_plugin_does_not_flood_the_log() {
    let root = Root::new();
    let host = root.start_host("");

    let started = Instant::now();
    for round in 0..200 {
        let plugin = root.serve(&round.to_string(), Script::dra("flapping"));
        eventually("the plugin is notified", || {
            plugin.registration_results() == [true]
        });
        plugin.shut_down();
    }

    host.wait_for_log("too many changes");
    let line_count = host.log().lines().count();
    // The log's rate limit allows one more line every 10 s, and each of those lines may be followed
    // by a "too many changes" notice.
    let max_lines = 60 + 2 * (started.elapsed().as_secs() / 10) as usize;
    assert!(line_count < max_lines, "{line_count}");
}
