//! A non-blocking writer to standard error, for programs that must keep running when nothing reads
//! their output.
//!
//! A dedicated thread writes the lines. If the thread falls behind, new lines are dropped and
//! counted.

use std::io::{self, Write};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use crate::lock::lock;

/// The queue's capacity in lines, which is enough for a burst of thousands of plugin registrations.
/// A line is at most a few KiB long.
const CAPACITY: usize = 4096;
/// How long an exiting program waits for its remaining lines to be written.
const FLUSH_DEADLINE: Duration = Duration::from_secs(1);

/// A queue of log lines. Clones share the queue.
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
    /// Starts the writer thread. If lines are dropped, the thread calls `report_dropped` with their
    /// number once it has emptied the queue.
    ///
    /// # Errors
    ///
    /// Returns an error if the thread cannot be spawned.
    pub fn start(report_dropped: fn(u64)) -> io::Result<Self> {
        let (lines, receiver) = mpsc::sync_channel(CAPACITY);
        let shared = Arc::<Shared>::default();
        let for_thread = shared.clone();
        thread::Builder::new()
            .name("nodeplug-log".into())
            .spawn(move || write_lines(&receiver, &for_thread, report_dropped))?;
        Ok(Self { lines, shared })
    }

    /// Queues a line, which must include its newline, or drops the line if the queue is full. This
    /// never waits for the writer.
    pub fn push(&self, line: &[u8]) {
        let mut unwritten = lock(&self.shared.unwritten);
        if self.lines.try_send(line.to_vec()).is_ok() {
            *unwritten += 1;
        } else {
            self.shared.dropped.fetch_add(1, Ordering::Relaxed);
        }
    }

    /// Returns the total number of lines that have been dropped.
    pub fn dropped(&self) -> u64 {
        self.shared.dropped.load(Ordering::Relaxed)
    }

    /// Blocks until every queued line has been written, for at most one second.
    pub fn flush(&self) {
        let unwritten = lock(&self.shared.unwritten);
        let all_written = &self.shared.all_written;
        // Lines that are still queued after the deadline are lost.
        let _ = all_written.wait_timeout_while(unwritten, FLUSH_DEADLINE, |count| *count > 0);
    }
}

fn write_lines(lines: &Receiver<Vec<u8>>, shared: &Shared, report_dropped: fn(u64)) {
    let mut reported = 0;
    for line in lines {
        // If standard error is closed, there is nowhere to report the failure.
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

/// Each `write` call is treated as one line, which is how tracing-subscriber writes.
impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
