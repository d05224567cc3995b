//! The nine-byte header of an HTTP/2 frame (RFC 9113, section 4.1).

// The frame types that apply to the whole connection. A server's first frame is always SETTINGS.
pub(crate) const SETTINGS: u8 = 0x04;
pub(crate) const PING: u8 = 0x06;
pub(crate) const GOAWAY: u8 = 0x07;

/// A parsed frame header. The wire format is a three-byte length, a one-byte type, one byte of
/// flags, and a four-byte stream ID.
#[derive(Debug)]
pub(crate) struct FrameHeader {
    pub(crate) payload_length: usize,
    pub(crate) kind: u8,
    pub(crate) flags: u8,
    pub(crate) stream: u32,
}

impl FrameHeader {
    pub(crate) const LENGTH: usize = 9;
    pub(crate) const KIND_OFFSET: usize = 3;

    pub(crate) fn parse(bytes: &[u8; Self::LENGTH]) -> Self {
        let [high, middle, low, kind, flags, stream @ ..] = *bytes;
        Self {
            payload_length: u32::from_be_bytes([0, high, middle, low]) as usize,
            kind,
            flags,
            stream: u32::from_be_bytes(stream),
        }
    }

    pub(crate) fn write(&self, output: &mut Vec<u8>) {
        let [_, high, middle, low] = (self.payload_length as u32).to_be_bytes();
        output.extend_from_slice(&[high, middle, low, self.kind, self.flags]);
        output.extend_from_slice(&self.stream.to_be_bytes());
    }

    pub(crate) fn has_flag(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }
}
