//! Reads the answer to a watch, which has one event on each line.

use bytes::BytesMut;
use http_body_util::BodyExt;

use crate::api::connection::{Body, MAX_ANSWER, describe};

pub(super) struct Lines {
    body: Body,
    buffer: BytesMut,
    /// How much of the buffer is known to have no line's end.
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

    /// `None` once the server has ended the watch. Dropping the future loses nothing.
    pub(super) async fn next(&mut self) -> Result<Option<BytesMut>, String> {
        loop {
            let unsearched = &self.buffer[self.searched..];
            if let Some(end) = unsearched.iter().position(|&byte| byte == b'\n') {
                return Ok(Some(self.take(self.searched + end + 1)));
            }
            self.searched = self.buffer.len();
            if self.searched > MAX_ANSWER {
                return Err(format!("an event has over {MAX_ANSWER} bytes"));
            }

            match self.body.frame().await {
                Some(Ok(frame)) => self.buffer.extend(frame.into_data()),
                Some(Err(error)) => return Err(describe(error)),
                None if self.buffer.is_empty() => return Ok(None),
                None => {
                    // A body must not be read past its end.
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
