//! A codec that rejects a reply with too many entries before decoding it.
//!
//! A limit on the message size is not enough to bound memory use. An empty entry takes two bytes on
//! the wire, but about a hundred bytes once it is decoded.

use std::marker::PhantomData;
use std::sync::Arc;

use prost::Message;
use prost::bytes::Buf;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_length_delimiter, skip_field};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::{ProstCodec, ProstEncoder};

use super::error::ENTRY_LIMIT_PREFIX;

/// A limit on the total number of entries (encoded fields) in a message and in its nested messages.
#[derive(Debug, Clone, Copy)]
pub(super) struct EntryLimit {
    /// The protobuf field numbers that lead from the reply to its nested messages. The entries of
    /// the reply and of every message along this path are counted. For example, `[1, 3]` counts the
    /// entries of the reply, of each message in its field 1, and of each message in their field 3.
    pub(super) field_path: &'static [u32],
    pub(super) max: usize,
    /// The word for the entries in the error message, such as "devices".
    pub(super) noun: &'static str,
}

/// A protobuf codec that checks each reply against a list of [`EntryLimit`]s.
pub(super) struct EntryLimitCodec<Request, Reply> {
    limits: &'static [EntryLimit],
    types: PhantomData<fn(Request) -> Reply>,
}

impl<Request, Reply> EntryLimitCodec<Request, Reply> {
    pub(super) fn new(limits: &'static [EntryLimit]) -> Self {
        Self {
            limits,
            types: PhantomData,
        }
    }
}

impl<Request, Reply> Codec for EntryLimitCodec<Request, Reply>
where
    Request: Message + Send + 'static,
    Reply: Message + Default + Send + 'static,
{
    type Encode = Request;
    type Decode = Reply;
    type Encoder = ProstEncoder<Request>;
    type Decoder = Self;

    fn encoder(&mut self) -> Self::Encoder {
        ProstCodec::<Request, Reply>::default().encoder()
    }

    fn decoder(&mut self) -> Self {
        Self::new(self.limits)
    }
}

impl<Request, Reply: Message + Default> Decoder for EntryLimitCodec<Request, Reply> {
    type Item = Reply;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Reply>, Status> {
        let bytes = buffer.copy_to_bytes(buffer.remaining());
        for EntryLimit {
            field_path: nested,
            max,
            noun,
        } in self.limits
        {
            if count_entries(&bytes, nested) > *max {
                // tonic uses the same status code for its own message size limit.
                let reason = format!("{ENTRY_LIMIT_PREFIX} {max} {noun}");
                return Err(Status::out_of_range(reason));
            }
        }
        Reply::decode(bytes).map(Some).map_err(|error| {
            // `Error::from_status` treats a status that has a source as a local error, not as a
            // rejection by the server. That is correct here: the server sent a reply, so the call
            // has taken effect.
            let mut status = Status::internal(error.to_string());
            status.set_source(Arc::new(error));
            status
        })
    }
}

/// Counts the entries in an encoded message. Counting stops at the first malformed entry, since
/// decoding will fail there too.
fn count_entries(mut message: &[u8], field_path: &[u32]) -> usize {
    let mut count = 0;
    while let Ok((number, wire_type)) = decode_key(&mut message) {
        count += 1;
        let mut value = message;
        if skip_field(wire_type, number, &mut message, DecodeContext::default()).is_err() {
            break;
        }
        if let Some((&wanted, rest_of_path)) = field_path.split_first()
            && number == wanted
            && wire_type == WireType::LengthDelimited
            && let Ok(length) = decode_length_delimiter(&mut value)
            && let Some(inner) = value.get(..length)
        {
            count += count_entries(inner, rest_of_path);
        }
        if message.is_empty() {
            break;
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::device::{Device, ListAndWatchResponse, NumaNode, TopologyInfo};

    #[test]
    fn entries_are_counted_at_each_level_of_the_nested_path() {
        let nodes = vec![NumaNode::default(); 5];
        let device = Device {
            topology: Some(TopologyInfo { nodes }),
            ..Device::default()
        };
        let devices = vec![device, Device::default()];
        let bytes = ListAndWatchResponse { devices }.encode_to_vec();

        assert_eq!(count_entries(&bytes, &[]), 2);
        assert_eq!(count_entries(&bytes, &[1, 3]), 2 + 1 + 5);
    }

    #[test]
    fn a_length_beyond_the_end_stops_the_count() {
        assert_eq!(count_entries(&[0x0a, 0x7f, 0x0a, 0x00], &[1]), 1);
    }
}
