//! HPACK's integers and strings (RFC 7541, section 5).
//!
//! An integer starts in the low bits of a byte, which are called its *prefix*. The high bits of
//! that byte belong to the enclosing field or string. If the value does not fit in the prefix, the
//! prefix is all ones and the remainder follows in groups of seven bits, least significant first. A
//! string consists of one bit that indicates Huffman coding, the length in bytes as an integer, and
//! then the bytes.
//!
//! Each `read_` function advances its input past the bytes that it has read.

use super::malformed::RewriteError;

/// How many bits of an integer each byte after the first one carries.
const GROUP_BITS: usize = 7;
const GROUP_MASK: u8 = 0b0111_1111;
/// The continuation bit, which is set in every group except the last.
const CONTINUATION_BIT: u8 = 0b1000_0000;
/// The maximum number of groups in an integer. The RFC lets implementations choose this limit. Four
/// groups are enough for any length or index that the transcoder accepts.
const MAX_GROUPS: usize = 4;

/// Set in the first byte of a string that is Huffman-coded.
const HUFFMAN_CODED: u8 = 0b1000_0000;
const STRING_LENGTH_BITS: u8 = 7;

/// The number of HPACK's Huffman codes of each length, from 1 bit to 30 bits (appendix B).
const CODE_COUNTS_BY_LENGTH: [u8; 30] = [
    0, 0, 0, 0, 10, 26, 32, 6, 0, 5, 3, 2, 6, 2, 3, 0, 0, 0, 3, 8, 13, 26, 29, 12, 4, 15, 19, 29,
    0, 4,
];

/// An encoded string and its decoded length.
pub(super) struct EncodedString<'a> {
    /// The bytes as the client sent them, including the length prefix.
    pub(super) bytes: &'a [u8],
    pub(super) decoded_length: usize,
}

pub(super) fn read_integer(input: &mut &[u8], prefix_bits: u8) -> Result<usize, RewriteError> {
    let full_prefix = (1 << prefix_bits) - 1;
    let mut value = usize::from(read_byte(input)?) & full_prefix;
    if value < full_prefix {
        return Ok(value);
    }
    for group in 0..MAX_GROUPS {
        let byte = read_byte(input)?;
        value += usize::from(byte & GROUP_MASK) << (group * GROUP_BITS);
        if byte & CONTINUATION_BIT == 0 {
            return Ok(value);
        }
    }
    Err(RewriteError::IntegerTooLong)
}

/// Writes an integer, with zeros in the bits above its prefix.
pub(super) fn write_integer(value: usize, prefix_bits: u8, output: &mut Vec<u8>) {
    let full_prefix = (1 << prefix_bits) - 1;
    if value < full_prefix {
        output.push(value as u8);
        return;
    }
    output.push(full_prefix as u8);
    let mut rest = value - full_prefix;
    while rest > usize::from(GROUP_MASK) {
        output.push(CONTINUATION_BIT | (rest as u8 & GROUP_MASK));
        rest >>= GROUP_BITS;
    }
    output.push(rest as u8);
}

pub(super) fn read_string<'a>(input: &mut &'a [u8]) -> Result<EncodedString<'a>, RewriteError> {
    let start = *input;
    let first = start.first().ok_or(RewriteError::FieldTruncated)?;
    let length = read_integer(input, STRING_LENGTH_BITS)?;
    let content = input
        .split_off(..length)
        .ok_or(RewriteError::FieldTruncated)?;
    let decoded_length = if first & HUFFMAN_CODED == 0 {
        length
    } else {
        count_huffman_symbols(content)
    };
    Ok(EncodedString {
        bytes: &start[..start.len() - input.len()],
        decoded_length,
    })
}

/// Writes a string without Huffman coding.
pub(super) fn write_string(text: &str, output: &mut Vec<u8>) {
    write_integer(text.len(), STRING_LENGTH_BITS, output);
    output.extend_from_slice(text.as_bytes());
}

fn read_byte(input: &mut &[u8]) -> Result<u8, RewriteError> {
    let byte = input
        .split_off_first()
        .ok_or(RewriteError::FieldTruncated)?;
    Ok(*byte)
}

/// Returns the decoded length in bytes of a Huffman-coded string.
///
/// The Huffman code is canonical: at each depth of its tree, the leaves come before the inner
/// nodes. The number of codes of each length is therefore enough to find where each symbol ends.
/// The padding bits in the last byte do not complete a symbol.
fn count_huffman_symbols(bytes: &[u8]) -> usize {
    let mut symbols = 0;
    // The current position in the code tree: the depth, and the index of the inner node at that
    // depth, counted from the left.
    let mut depth = 0;
    let mut node_index = 0;
    for byte in bytes {
        for shift in (0..8).rev() {
            let bit = u32::from((byte >> shift) & 1);
            let child = node_index * 2 + bit;
            // Every node at the last depth is a leaf, so `depth` stays within the table.
            let leaves = u32::from(CODE_COUNTS_BY_LENGTH[depth]);
            if child < leaves {
                symbols += 1;
                depth = 0;
                node_index = 0;
            } else {
                depth += 1;
                node_index = child - leaves;
            }
        }
    }
    symbols
}
