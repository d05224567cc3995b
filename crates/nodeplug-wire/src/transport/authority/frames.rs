//! Picks the header blocks out of a client's HTTP/2 stream, and passes all else through.

use super::hpack::{MAX_BLOCK, Malformed, Transcoder};

const PREFACE: usize = 24;
const HEAD: usize = 9;
/// The size of frame that every server must take.
const MAX_PAYLOAD: usize = 16_384;

const HEADERS: u8 = 1;
const CONTINUATION: u8 = 9;

const END_STREAM: u8 = 0x01;
const END_HEADERS: u8 = 0x04;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;

#[derive(Debug)]
pub(super) struct Rewriter {
    input: Vec<u8>,
    output: Vec<u8>,
    /// How many of the next bytes are copied as they are.
    passing: usize,
    block: Option<Block>,
    transcoder: Transcoder,
}

/// A header block whose last frame has not come yet.
#[derive(Debug)]
struct Block {
    stream: [u8; 4],
    end_stream: u8,
    fields: Vec<u8>,
}

impl Rewriter {
    pub(super) fn new(authority: &str) -> Self {
        Self {
            input: Vec::new(),
            output: Vec::new(),
            passing: PREFACE,
            block: None,
            transcoder: Transcoder::new(authority),
        }
    }

    pub(super) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(super) fn take_output(&mut self, at_most: usize) -> std::vec::Drain<'_, u8> {
        self.output.drain(..at_most.min(self.output.len()))
    }

    pub(super) fn feed(&mut self, bytes: &[u8]) -> Result<(), Malformed> {
        let mut input = std::mem::take(&mut self.input);
        input.extend_from_slice(bytes);
        let mut used = 0;
        while let step @ 1.. = self.consume(&input[used..])? {
            used += step;
        }
        input.drain(..used);
        self.input = input;
        Ok(())
    }

    /// Returns how many bytes it used; 0 asks for more.
    fn consume(&mut self, input: &[u8]) -> Result<usize, Malformed> {
        if self.passing > 0 {
            let count = self.passing.min(input.len());
            self.output.extend_from_slice(&input[..count]);
            self.passing -= count;
            return Ok(count);
        }
        let Some((&[high, middle, low, kind, flags, stream @ ..], rest)) =
            input.split_first_chunk::<HEAD>()
        else {
            return Ok(0);
        };
        let length = u32::from_be_bytes([0, high, middle, low]) as usize;
        if kind != HEADERS && self.block.is_none() {
            self.passing = HEAD + length;
            return self.consume(input);
        }
        if length + self.block.as_ref().map_or(0, |block| block.fields.len()) > MAX_BLOCK {
            return Err(Malformed::TOO_LARGE);
        }
        let Some(payload) = rest.get(..length) else {
            return Ok(0);
        };
        let block = match (kind, self.block.take()) {
            (HEADERS, None) => Block {
                stream,
                end_stream: flags & END_STREAM,
                fields: fragment(flags, payload)?.to_vec(),
            },
            (CONTINUATION, Some(mut block)) if block.stream == stream => {
                block.fields.extend_from_slice(payload);
                block
            }
            _ => return Err(Malformed("another frame interrupts a header block")),
        };
        if flags & END_HEADERS == 0 {
            self.block = Some(block);
        } else {
            self.emit(&block)?;
        }
        Ok(HEAD + length)
    }

    fn emit(&mut self, block: &Block) -> Result<(), Malformed> {
        let fields = self.transcoder.transcode(&block.fields)?;
        let mut rest = fields.as_slice();
        let (mut kind, mut flags) = (HEADERS, block.end_stream);
        loop {
            let (payload, later) = rest.split_at(rest.len().min(MAX_PAYLOAD));
            self.output
                .extend_from_slice(&(payload.len() as u32).to_be_bytes()[1..]);
            self.output.extend([
                kind,
                if later.is_empty() {
                    flags | END_HEADERS
                } else {
                    flags
                },
            ]);
            self.output.extend(block.stream);
            self.output.extend_from_slice(payload);
            if later.is_empty() {
                return Ok(());
            }
            (rest, kind, flags) = (later, CONTINUATION, 0);
        }
    }
}

/// The payload of a HEADERS frame without its padding and its priority, which servers ignore.
fn fragment(flags: u8, payload: &[u8]) -> Result<&[u8], Malformed> {
    let padded = flags & PADDED != 0;
    let start = usize::from(padded) + if flags & PRIORITY != 0 { 5 } else { 0 };
    let padding = payload
        .first()
        .filter(|_| padded)
        .map_or(0, |&length| usize::from(length));
    payload
        .len()
        .checked_sub(padding)
        .and_then(|end| payload.get(start..end))
        .ok_or(Malformed("a HEADERS frame is shorter than its padding"))
}
