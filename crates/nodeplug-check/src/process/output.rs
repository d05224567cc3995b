//! Captures the last lines of a plugin's output.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use nodeplug_util::lock;
use nodeplug_util::text::printable;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio_util::task::AbortOnDropHandle;

/// How much output to keep. This is enough for a usage error or the start of a panic, and bounds
/// memory however much the plugin logs.
const MAX_TAIL_BYTES: usize = 8 << 10;
const MAX_TAIL_LINES: usize = 10;

/// Keeps reading a pipe until dropped, so that the plugin never blocks on a full pipe.
pub(super) struct OutputTail {
    tail: Arc<Mutex<Tail>>,
    _reader: AbortOnDropHandle<()>,
}

impl OutputTail {
    pub(super) fn read_from(pipe: pipe::Receiver) -> Self {
        let tail = Arc::<Mutex<Tail>>::default();
        let reader = tokio::spawn(read_to_end(pipe, Arc::clone(&tail)));
        Self {
            tail,
            _reader: AbortOnDropHandle::new(reader),
        }
    }

    /// Returns the last lines so far, escaped for printing.
    pub(super) fn last_lines(&self) -> Vec<String> {
        let tail = lock(&self.tail);
        tail.last_lines()
    }
}

async fn read_to_end(mut pipe: pipe::Receiver, tail: Arc<Mutex<Tail>>) {
    let mut chunk = vec![0; MAX_TAIL_BYTES];
    while let Ok(count @ 1..) = pipe.read(&mut chunk).await {
        let mut tail = lock(&tail);
        tail.push(&chunk[..count]);
    }
}

/// The last [`MAX_TAIL_BYTES`] of the output.
///
/// This keeps bytes instead of using a line codec. A codec would hold back an unterminated last
/// line, and would fail on a line that is too long or is not UTF-8. The report needs those lines.
#[derive(Default)]
struct Tail(VecDeque<u8>);

impl Tail {
    fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        let excess = self.0.len().saturating_sub(MAX_TAIL_BYTES);
        self.0.drain(..excess);
    }

    fn last_lines(&self) -> Vec<String> {
        let bytes = Vec::from(self.0.clone());
        let text = String::from_utf8_lossy(&bytes);
        let excess = text.lines().count().saturating_sub(MAX_TAIL_LINES);
        text.lines().skip(excess).map(printable).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_last_lines_are_returned() {
        let mut tail = Tail::default();
        for number in 1..=25 {
            tail.push(format!("{number}\n").as_bytes());
        }
        let expected: Vec<_> = (16..=25).map(|number| number.to_string()).collect();
        assert_eq!(tail.last_lines(), expected);
    }

    #[test]
    fn an_unterminated_line_uses_bounded_memory() {
        let mut tail = Tail::default();
        tail.push(&vec![b'a'; 3 * MAX_TAIL_BYTES]);
        assert_eq!(tail.0.len(), MAX_TAIL_BYTES);
    }

    #[test]
    fn control_characters_and_invalid_bytes_are_made_printable() {
        let mut tail = Tail::default();
        tail.push(b"\x1b[2J\xff");
        assert_eq!(tail.last_lines(), ["\\u{1b}[2J\u{fffd}"]);
    }
}
