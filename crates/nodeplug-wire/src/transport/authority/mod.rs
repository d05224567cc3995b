//! Lets Go clients call a tonic server.
//!
//! gRPC-Go sends a Unix socket's path as the `:authority` header, either raw or percent-encoded.
//! The h2 crate considers a path an invalid authority, and resets the call before any service sees
//! it. This module therefore replaces the header in the byte stream before h2 reads it. [`frames`]
//! finds the header blocks in the stream, and [`hpack`] rewrites each block.

mod frames;
mod hpack;
mod malformed;
mod primitives;
#[cfg(test)]
mod tests;

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::{Connected, UdsConnectInfo};

use frames::Rewriter;

/// How many bytes are read from the socket at a time.
const READ_SIZE: usize = 4096;

/// An accepted HTTP/2 connection on which every `:authority` header is rewritten to `localhost`.
///
/// [`Listener::incoming`](crate::Listener::incoming) yields these connections, and its example
/// shows how to pass them to a tonic server. A read fails with [`io::ErrorKind::InvalidData`] if
/// the client's headers are malformed or larger than 64 KiB. Writes are passed through unchanged.
#[derive(Debug)]
pub struct AcceptedStream {
    stream: UnixStream,
    rewriter: Rewriter,
}

impl AcceptedStream {
    pub(super) fn new(stream: UnixStream) -> Self {
        Self::with_authority(stream, "localhost")
    }

    /// Wraps a connection so that every `:authority` header is rewritten to `authority`.
    pub(super) fn with_authority(stream: UnixStream, authority: &str) -> Self {
        Self {
            stream,
            rewriter: Rewriter::new(authority),
        }
    }
}

impl AsyncRead for AcceptedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // An incomplete header block produces no output. Keep reading in that case, since returning
        // zero bytes would signal the end of the stream.
        while !self.rewriter.has_output() {
            let mut storage = [0; READ_SIZE];
            let mut chunk = ReadBuf::new(&mut storage);
            ready!(Pin::new(&mut self.stream).poll_read(cx, &mut chunk))?;
            if chunk.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            self.rewriter
                .feed(chunk.filled())
                .map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
        }
        let output = self.rewriter.take_output(buf.remaining());
        buf.put_slice(output.as_slice());
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for AcceptedStream {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.stream).poll_write(cx, buf)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

impl Connected for AcceptedStream {
    type ConnectInfo = UdsConnectInfo;

    fn connect_info(&self) -> UdsConnectInfo {
        self.stream.connect_info()
    }
}
