//! Splits the body of a watch response into lines. Each line is one event.

use bytes::BytesMut;
use http_body_util::BodyExt;

use crate::api::connection::{Body, MAX_RESPONSE_BYTES, describe};

pub(super) struct Lines {
    body: Body,
    buffer: BytesMut,
    /// How many bytes at the start of the buffer are known to contain no newline.
    searched: usize,
}

impl Lines {
    pub(super) fn new(body: Body) -> Self {
        Self {
            body,
            buffer: BytesMut::new(),
            searched: 0,
        }
    }

    /// Returns the next line, or `None` once the server has ended the watch. This is cancel safe.
    pub(super) async fn next(&mut self) -> Result<Option<BytesMut>, String> {
        loop {
            let unsearched = &self.buffer[self.searched..];
            if let Some(end) = unsearched.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.take(self.searched + end + 1)));
            }
            self.searched = self.buffer.len();
            if self.searched > MAX_RESPONSE_BYTES {
                return Err(format!(
                    "a watch event is larger than {MAX_RESPONSE_BYTES} bytes"
                ));
            }

            match self.body.frame().await {
                Some(Ok(frame)) => self.buffer.extend(frame.into_data()),
                Some(Err(error)) => return Err(describe(error)),
                None if self.buffer.is_empty() => return Ok(None),
                None => {
                    // A body must not be polled again after it has ended.
                    self.body = Body::default();
                    return Ok(Some(self.take(self.searched)));
                }
            }
        }
    }

    fn take(&mut self, length: usize) -> BytesMut {
        self.searched = 0;
        self.buffer.split_to(length)
    }
}
