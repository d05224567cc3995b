//! Collects one of a driver's output streams, up to the size limit.

use std::io::{self, ErrorKind};
use std::process::Stdio;

use nodeplug_util::disk;
use tokio::net::unix::pipe;
use tokio::process::Command;

use super::output::MAX_OUTPUT;

const READ_SIZE: usize = 16 << 10;

/// The read end of a pipe, and the bytes that have been read from it.
pub(super) struct Capture {
    pipe: pipe::Receiver,
    /// Grows to at most one byte over [`MAX_OUTPUT`]. Any further output is read and discarded.
    bytes: Vec<u8>,
    is_at_eof: bool,
}

impl Capture {
    /// Creates a pipe, and returns the capture together with the write end for the driver.
    pub(super) fn new() -> io::Result<(Self, Stdio)> {
        let (sender, pipe) = pipe::pipe()?;
        let capture = Self {
            pipe,
            bytes: Vec::new(),
            is_at_eof: false,
        };
        Ok((capture, sender.into_blocking_fd()?.into()))
    }

    pub(super) fn is_over_limit(&self) -> bool {
        self.bytes.len() > MAX_OUTPUT
    }

    /// Waits for output, and reads once. After end-of-file this never returns, so that it can stay
    /// in a `select!` loop.
    pub(super) async fn read_some(&mut self) {
        if self.is_at_eof || self.pipe.readable().await.is_err() {
            return std::future::pending().await;
        }
        let mut buffer = [0; READ_SIZE];
        let result = self.pipe.try_read(&mut buffer);
        self.record_read(result, &buffer);
    }

    /// Returns the output that has been read so far. Used for a driver that was killed.
    pub(super) fn into_partial_output(self) -> Vec<u8> {
        self.bytes
    }

    /// Returns everything that the driver wrote before it exited. This does not wait for
    /// end-of-file, because a daemon that the driver started may have inherited the pipe.
    pub(super) fn finish(mut self) -> Vec<u8> {
        let mut buffer = [0; READ_SIZE];
        loop {
            // Read the pipe directly. Tokio's `try_read` would skip the system call until its
            // reactor has seen the new data.
            let result = rustix::io::read(&self.pipe, &mut buffer).map_err(io::Error::from);
            let count = self.record_read(result, &buffer);
            if count == 0 || self.is_over_limit() {
                break;
            }
        }

        if !self.is_at_eof {
            drain_in_background(self.pipe);
        }
        self.bytes
    }

    /// Records the result of a read into `buffer`, and returns the number of bytes read.
    fn record_read(&mut self, result: io::Result<usize>, buffer: &[u8]) -> usize {
        match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Ok(0) | Err(_) => {
                self.is_at_eof = true;
                0
            }
            Ok(count) => {
                let remaining = MAX_OUTPUT + 1 - self.bytes.len();
                self.bytes
                    .extend_from_slice(&buffer[..count.min(remaining)]);
                count
            }
        }
    }
}

/// Hands the pipe to a `cat` process, which outlives this process. If the pipe had no reader, the
/// next write by the driver's daemon would kill that daemon with `SIGPIPE`.
fn drain_in_background(pipe: pipe::Receiver) {
    // Searching `PATH` may block, and nothing needs to wait for the result.
    drop(disk::spawn(move || {
        if let Err(error) = start_cat(pipe) {
            tracing::warn!("cannot run cat to drain the output of a driver's daemon: {error}");
        }
    }));
}

#[expect(clippy::disallowed_methods, reason = "it runs on a thread of its own")]
fn start_cat(pipe: pipe::Receiver) -> io::Result<()> {
    Command::new("cat")
        .stdin(pipe.into_blocking_fd()?)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()?;
    Ok(())
}
