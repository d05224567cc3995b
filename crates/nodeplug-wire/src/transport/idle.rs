//! A minimal HTTP/2 connection that makes no calls. It is used only to detect that the server has
//! exited.
//!
//! A full HTTP/2 client keeps about 30 KiB of buffers. This connection keeps none, and sends only
//! the frames that a server requires to keep the connection open (RFC 9113, sections 3.4, 6.5 and
//! 6.7).

use std::io;
use std::path::Path;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use super::frame_header::{FrameHeader, GOAWAY, PING, SETTINGS};
use super::socket_path::connect_and_identify;
use nodeplug_util::FileId;

const PREFACE: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// The flag that marks a SETTINGS or PING frame as an acknowledgement.
const ACK: u8 = 0x01;
const PING_LENGTH: usize = 8;

/// A connection to a gRPC server. Its only purpose is to detect when the server closes it.
#[derive(Debug)]
pub struct IdleConnection {
    stream: UnixStream,
    file: FileId,
}

impl IdleConnection {
    /// Connects to `path`. Dropping the future cancels the attempt.
    ///
    /// # Errors
    ///
    /// Returns the same errors as [`connect`](crate::connect).
    pub async fn dial(path: &Path) -> io::Result<Self> {
        let (stream, file) = connect_and_identify(path).await?;
        Ok(Self { stream, file })
    }

    /// Returns the ID of the socket file that was connected to.
    pub fn file_id(&self) -> FileId {
        self.file
    }

    /// Keeps the connection open until the server closes it or sends GOAWAY.
    ///
    /// Dropping the future closes the connection.
    pub async fn hold_until_closed(mut self) {
        // The reason for the disconnect is ignored. In every case, the caller must probe the server
        // to find out whether it has exited.
        let _ = self.acknowledge_until_goaway().await;
    }

    async fn acknowledge_until_goaway(&mut self) -> io::Result<()> {
        let preface_and_settings = [PREFACE, &frame(SETTINGS, 0, &[])].concat();
        self.stream.write_all(&preface_and_settings).await?;

        loop {
            let mut header = [0; FrameHeader::LENGTH];
            self.stream.read_exact(&mut header).await?;
            let header = FrameHeader::parse(&header);

            match header.kind {
                GOAWAY => return Ok(()),
                PING if !header.has_flag(ACK) && header.payload_length == PING_LENGTH => {
                    let mut payload = [0; PING_LENGTH];
                    self.stream.read_exact(&mut payload).await?;
                    self.stream.write_all(&frame(PING, ACK, &payload)).await?;
                }
                SETTINGS if !header.has_flag(ACK) => {
                    self.skip(header.payload_length).await?;
                    self.stream.write_all(&frame(SETTINGS, ACK, &[])).await?;
                }
                _ => self.skip(header.payload_length).await?,
            }
        }
    }

    async fn skip(&mut self, mut length: usize) -> io::Result<()> {
        let mut discarded = [0; 64];
        while length > 0 {
            let chunk_length = length.min(discarded.len());
            self.stream
                .read_exact(&mut discarded[..chunk_length])
                .await?;
            length -= chunk_length;
        }
        Ok(())
    }
}

/// Encodes a frame for stream 0, which applies to the whole connection.
fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
    let header = FrameHeader {
        payload_length: payload.len(),
        kind,
        flags,
        stream: 0,
    };
    let mut bytes = Vec::new();
    header.write(&mut bytes);
    bytes.extend_from_slice(payload);
    bytes
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use tokio::time::timeout;

    use super::*;
    use crate::Listener;

    /// Sends `frames` from a server, and returns everything that the server receives until the
    /// client closes the connection.
    async fn collect_client_responses(frames: &[Vec<u8>]) -> Vec<u8> {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("a.sock");
        let listener = Listener::bind(&path).await.unwrap();
        tokio::spawn(
            IdleConnection::dial(&path)
                .await
                .unwrap()
                .hold_until_closed(),
        );

        let mut server = listener.accept_raw().await;
        server.write_all(&frames.concat()).await.unwrap();
        let mut received = Vec::new();
        let reading = timeout(Duration::from_secs(60), server.read_to_end(&mut received));
        reading.await.unwrap().unwrap();
        received
    }

    #[tokio::test]
    async fn settings_and_pings_are_acknowledged_and_goaway_closes_the_connection() {
        const WINDOW_UPDATE: u8 = 0x08;

        let responses = collect_client_responses(&[
            frame(SETTINGS, 0, &[0; 6 * 20]),
            frame(SETTINGS, ACK, &[]),
            frame(WINDOW_UPDATE, 0, &[0, 0, 0, 1]),
            frame(PING, 0, b"12345678"),
            frame(GOAWAY, 0, &[]),
        ])
        .await;

        let expected = [
            PREFACE,
            &frame(SETTINGS, 0, &[]),
            &frame(SETTINGS, ACK, &[]),
            &frame(PING, ACK, b"12345678"),
        ];
        assert_eq!(responses, expected.concat());
    }
}
