//! Standard error for a program that must go on while nobody reads it.
//!
//! A thread of its own writes the lines. When it falls behind, lines are dropped and counted.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use crate::lock::lock;

/// Room for a burst in which thousands of plugins register. A line has a few KiB at most.
const CAPACITY: usize = 4096;
/// How long the end of a program waits for its last lines.
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

/// A queue of lines. Clones share it.
#[derive(Debug, Clone)]
pub struct LogQueue {
    lines: SyncSender<Vec<u8>>,
    shared: Arc<Shared>,
}

#[derive(Debug, Default)]
struct Shared {
    dropped: AtomicU64,
    unwritten: Mutex<usize>,
    all_written: Condvar,
}

impl LogQueue {
    /// Starts the thread. It tells `report_dropped` how many lines were lost, once lines get
    /// through again.
    ///
    /// # Errors
    ///
    /// Fails if the system refuses a thread.
    pub fn start(report_dropped: fn(u64)) -> io::Result<Self> {
        let (lines, receiver) = mpsc::sync_channel(CAPACITY);
        let shared = Arc::<Shared>::default();
        let for_thread = shared.clone();
        thread::Builder::new()
            .name("nodeplug-log".into())
            .spawn(move || write_lines(&receiver, &for_thread, report_dropped))?;
        Ok(Self { lines, shared })
    }

    /// Queues a line with its line end, or drops it. This never waits.
    pub fn push(&self, line: &[u8]) {
        let mut unwritten = lock(&self.shared.unwritten);
        if self.lines.try_send(line.to_vec()).is_ok() {
            *unwritten += 1;
        } else {
            self.shared.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// How many lines have been dropped since the start.
    pub fn dropped(&self) -> u64 {
        self.shared.dropped.load(Ordering::Relaxed)
    }

    /// Blocks until every line is written, for a second at most.
    pub fn flush(&self) {
        let unwritten = lock(&self.shared.unwritten);
        let all_written = &self.shared.all_written;
        // What is left after the deadline is lost.
        let _ = all_written.wait_timeout_while(unwritten, FLUSH_DEADLINE, |count| *count > 0);
    }
}

fn write_lines(lines: &Receiver<Vec<u8>>, shared: &Shared, report_dropped: fn(u64)) {
    let mut reported = 0;
    for line in lines {
        // With standard error closed there is nobody left to tell.
        let _ = io::stderr().write_all(&line);

        let mut unwritten = lock(&shared.unwritten);
        *unwritten -= 1;
        if *unwritten > 0 {
            continue;
        }
        drop(unwritten);

        let dropped = shared.dropped.load(Ordering::Relaxed);
        if dropped > reported {
            report_dropped(dropped - reported);
            reported = dropped;
        }
        shared.all_written.notify_all();
    }
}

/// Each write is one line, as it is with tracing-subscriber.
impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
