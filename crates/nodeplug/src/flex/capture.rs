//! Collects one of a driver's output streams, up to the size limit.

use std::io::{self, ErrorKind};
use std::process::Stdio;

use nodeplug_wire::disk;
use tokio::net::unix::pipe;
use tokio::process::Command;

use super::output::MAX_OUTPUT;

const READ_SIZE: usize = 16 << 10;

/// The reading end of a pipe, and what has come through it.
pub(super) struct Capture {
    pipe: pipe::Receiver,
    /// It grows to one byte over [`MAX_OUTPUT`]. What comes after that is read and thrown away.
    bytes: Vec<u8>,
    has_ended: bool,
}

impl Capture {
    /// Gives the capture, and the pipe's other end for the driver.
    pub(super) fn new() -> io::Result<(Self, Stdio)> {
        let (sender, pipe) = pipe::pipe()?;
        let capture = Self {
            pipe,
            bytes: Vec::new(),
            has_ended: false,
        };
        Ok((capture, sender.into_blocking_fd()?.into()))
    }

    pub(super) fn is_over_limit(&self) -> bool {
        self.bytes.len() > MAX_OUTPUT
    }

    /// Waits for output, and reads once. After the stream's end it never returns, so that it can
    /// stay in a `select!`.
    pub(super) async fn read_some(&mut self) {
        if self.has_ended || self.pipe.readable().await.is_err() {
            return std::future::pending().await;
        }
        let mut buffer = [0; READ_SIZE];
        let result = self.pipe.try_read(&mut buffer);
        self.on_read(result, &buffer);
    }

    /// Gives what has been read so far, for a driver that was killed.
    pub(super) fn abort(self) -> Vec<u8> {
        self.bytes
    }

    /// Gives all that the driver wrote before it exited. It does not wait for the stream's end,
    /// since a daemon may have inherited the pipe.
    pub(super) fn finish(mut self) -> Vec<u8> {
        let mut buffer = [0; READ_SIZE];
        loop {
            // Tokio's `try_read` would not ask the kernel until its reactor has seen the new data.
            let result = rustix::io::read(&self.pipe, &mut buffer).map_err(io::Error::from);
            let count = self.on_read(result, &buffer);
            if count == 0 || self.is_over_limit() {
                break;
            }
        }

        if !self.has_ended {
            drain_in_background(self.pipe);
        }
        self.bytes
    }

    /// Takes in the result of a read into `buffer`, and returns how many bytes were read.
    fn on_read(&mut self, result: io::Result<usize>, buffer: &[u8]) -> usize {
        match result {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            Ok(0) | Err(_) => {
                self.has_ended = true;
                0
            }
            Ok(count) => {
                let room = MAX_OUTPUT + 1 - self.bytes.len();
                self.bytes.extend_from_slice(&buffer[..count.min(room)]);
                count
            }
        }
    }
}

/// Gives the pipe a reader that outlives even our process. With no reader left, a daemon's next
/// write would kill it with `SIGPIPE`.
fn drain_in_background(pipe: pipe::Receiver) {
    // The search of `PATH` may block, and nothing depends on its end.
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
