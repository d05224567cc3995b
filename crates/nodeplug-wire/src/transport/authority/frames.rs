//! Extracts the header blocks from a client's HTTP/2 byte stream, and passes all other bytes
//! through unchanged (RFC 9113).
//!
//! A client sends a fixed preface, followed by frames. A header block starts in a HEADERS frame,
//! may continue in CONTINUATION frames, and ends in the frame that has the END_HEADERS flag. No
//! other frame may come between the frames of a block. The rewriter buffers a block until it is
//! complete, then transcodes it and splits it into new frames.

use std::vec::Drain;

use super::hpack::{MAX_BLOCK_BYTES, Transcoder};
use super::malformed::RewriteError;
use crate::transport::frame_header::FrameHeader;

/// The length of the connection preface (section 3.4). The server validates its content.
const PREFACE_LENGTH: usize = 24;
/// The largest frame payload that every server must accept (section 4.2).
const MAX_PAYLOAD_BYTES: usize = 16_384;

// The frame types that carry a header block (sections 6.2 and 6.10).
const HEADERS: u8 = 0x01;
const CONTINUATION: u8 = 0x09;

/// A flag of HEADERS: the client has nothing to send on this stream after the block.
const END_STREAM: u8 = 0x01;
/// A flag of HEADERS and CONTINUATION: the block ends with this frame.
const END_HEADERS: u8 = 0x04;
/// A flag of HEADERS: the payload's first byte is the number of padding bytes at its end.
const PADDED: u8 = 0x08;
/// A flag of HEADERS: the stream's priority comes before the block.
const PRIORITY: u8 = 0x20;
const PRIORITY_LENGTH: usize = 5;

/// Receives a client's bytes in chunks of any size, and produces the bytes for the server to read.
#[derive(Debug)]
pub(super) struct Rewriter {
    /// The start of a frame that cannot be processed until more bytes arrive.
    input: Vec<u8>,
    output: Vec<u8>,
    /// The number of upcoming bytes to copy to the output unchanged.
    bytes_to_pass_through: usize,
    /// The header block whose last frame has not arrived yet.
    incomplete_block: Option<Block>,
    transcoder: Transcoder,
}

/// A header block, assembled from one or more frames.
#[derive(Debug)]
struct Block {
    stream_id: u32,
    ends_stream: bool,
    fields: Vec<u8>,
}

impl Rewriter {
    pub(super) fn new(authority: &str) -> Self {
        Self {
            input: Vec::new(),
            output: Vec::new(),
            bytes_to_pass_through: PREFACE_LENGTH,
            incomplete_block: None,
            transcoder: Transcoder::new(authority),
        }
    }

    /// Processes the client's next bytes. After an error, the connection must be closed.
    pub(super) fn feed(&mut self, bytes: &[u8]) -> Result<(), RewriteError> {
        let mut input = std::mem::take(&mut self.input);
        input.extend_from_slice(bytes);
        let mut position = 0;
        loop {
            let used = self.consume(&input[position..])?;
            if used == 0 {
                break;
            }
            position += used;
        }
        input.drain(..position);
        self.input = input;
        Ok(())
    }

    pub(super) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    pub(super) fn take_output(&mut self, at_most: usize) -> Drain<'_, u8> {
        let count = at_most.min(self.output.len());
        self.output.drain(..count)
    }

    /// Processes at most one frame. Returns the number of bytes consumed, which is 0 if more input
    /// is needed.
    fn consume(&mut self, input: &[u8]) -> Result<usize, RewriteError> {
        if self.bytes_to_pass_through > 0 {
            return Ok(self.pass_through(input));
        }
        let Some((header, rest)) = input.split_first_chunk() else {
            return Ok(0);
        };
        let header = FrameHeader::parse(header);
        let frame_length = FrameHeader::LENGTH + header.payload_length;
        if header.kind != HEADERS && self.incomplete_block.is_none() {
            self.bytes_to_pass_through = frame_length;
            return Ok(self.pass_through(input));
        }

        // Check the size before waiting for the payload, so that the input buffer cannot grow
        // beyond the limit.
        let buffered = match &self.incomplete_block {
            Some(block) => block.fields.len(),
            None => 0,
        };
        if buffered + header.payload_length > MAX_BLOCK_BYTES {
            return Err(RewriteError::BlockTooLarge);
        }
        let Some(payload) = rest.get(..header.payload_length) else {
            return Ok(0);
        };
        self.append_to_block(&header, payload)?;
        Ok(frame_length)
    }

    /// Copies up to `bytes_to_pass_through` bytes of `input` to the output, and returns the number
    /// copied.
    fn pass_through(&mut self, input: &[u8]) -> usize {
        let count = self.bytes_to_pass_through.min(input.len());
        self.output.extend_from_slice(&input[..count]);
        self.bytes_to_pass_through -= count;
        count
    }

    /// Adds a frame to the header block, and writes the block if it is complete.
    fn append_to_block(
        &mut self,
        header: &FrameHeader,
        payload: &[u8],
    ) -> Result<(), RewriteError> {
        let block = match self.incomplete_block.take() {
            None => Block {
                stream_id: header.stream,
                ends_stream: header.has_flag(END_STREAM),
                fields: block_fragment(header, payload)?.to_vec(),
            },
            Some(mut block) if header.kind == CONTINUATION && header.stream == block.stream_id => {
                block.fields.extend_from_slice(payload);
                block
            }
            Some(_) => return Err(RewriteError::BlockInterrupted),
        };
        if header.has_flag(END_HEADERS) {
            self.write_block(&block)?;
        } else {
            self.incomplete_block = Some(block);
        }
        Ok(())
    }

    /// Transcodes a block, and writes it in as many frames as the result needs. An empty block is
    /// written as one frame.
    fn write_block(&mut self, block: &Block) -> Result<(), RewriteError> {
        let fields = self.transcoder.transcode(&block.fields)?;
        let mut unwritten = fields.as_slice();
        let mut kind = HEADERS;
        loop {
            let (payload, rest) = unwritten.split_at(unwritten.len().min(MAX_PAYLOAD_BYTES));
            let mut header = FrameHeader {
                payload_length: payload.len(),
                kind,
                flags: 0,
                stream: block.stream_id,
            };
            if kind == HEADERS && block.ends_stream {
                header.flags |= END_STREAM;
            }
            if rest.is_empty() {
                header.flags |= END_HEADERS;
            }
            header.write(&mut self.output);
            self.output.extend_from_slice(payload);
            if rest.is_empty() {
                return Ok(());
            }
            unwritten = rest;
            kind = CONTINUATION;
        }
    }
}

/// Returns the payload of a HEADERS frame without its padding and its priority fields, which
/// servers ignore.
fn block_fragment<'a>(
    header: &FrameHeader,
    mut payload: &'a [u8],
) -> Result<&'a [u8], RewriteError> {
    let mut padding = 0;
    if header.has_flag(PADDED) {
        let length = payload.split_off_first().ok_or(RewriteError::BadPadding)?;
        padding = usize::from(*length);
    }
    if header.has_flag(PRIORITY) {
        payload = payload
            .get(PRIORITY_LENGTH..)
            .ok_or(RewriteError::BadPadding)?;
    }
    match payload.len().checked_sub(padding) {
        Some(end) => Ok(&payload[..end]),
        None => Err(RewriteError::BadPadding),
    }
}
