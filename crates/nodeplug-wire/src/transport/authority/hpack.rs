//! Writes a header block again with another authority (RFC 7541).
//!
//! The output never uses the dynamic table, so a changed value cannot put the server's table out of step with the
//! client's. Strings are copied still encoded: only their decoded lengths matter, for evictions.

use std::collections::VecDeque;

pub(super) const MAX_BLOCK: usize = 64 << 10;
const DEFAULT_TABLE_SIZE: usize = 4096;
const MAX_TABLE_SIZE: usize = 64 << 10;
const ENTRY_OVERHEAD: usize = 32;

const AUTHORITY_INDEX: usize = 1;
const AUTHORITY_NAMES: [&[u8]; 2] = [b"\x0a:authority", b"\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f"];

const STATIC_NAME_LENGTHS: [u8; 61] = [
    10, 7, 7, 5, 5, 7, 7, 7, 7, 7, 7, 7, 7, 7, 14, 15, 15, 13, 6, 27, 3, 5, 13, 13, 19, 16, 16, 14,
    16, 13, 12, 6, 4, 4, 6, 7, 4, 4, 8, 17, 13, 8, 19, 13, 4, 8, 12, 18, 19, 5, 7, 7, 11, 6, 10,
    25, 17, 10, 4, 3, 16,
];

/// How many Huffman codes have 1, 2, 3... bits. The code is canonical, so this says where each symbol ends.
const CODES_BY_LENGTH: [u8; 30] = [
    0, 0, 0, 0, 10, 26, 32, 6, 0, 5, 3, 2, 6, 2, 3, 0, 0, 0, 3, 8, 13, 26, 29, 12, 4, 15, 19, 29,
    0, 4,
];

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("malformed HTTP/2: {0}")]
pub(super) struct Malformed(pub(super) &'static str);

impl Malformed {
    pub(super) const TOO_LARGE: Self = Self("a header block is over 64 KiB");
    const TRUNCATED: Self = Self("a header field is cut short");
    const BAD_INDEX: Self = Self("a header index is out of range");
}

#[derive(Debug, Clone)]
struct Field {
    /// As the start of a literal that is not indexed.
    name: Vec<u8>,
    name_length: usize,
    is_authority: bool,
    value: Vec<u8>,
    value_length: usize,
}

impl Field {
    fn size(&self) -> usize {
        self.name_length + self.value_length + ENTRY_OVERHEAD
    }

    fn write(&self, authority: &[u8], output: &mut Vec<u8>) {
        if self.is_authority {
            output.extend_from_slice(authority);
        } else {
            output.extend_from_slice(&self.name);
            output.extend_from_slice(&self.value);
        }
    }
}

/// Follows one client's dynamic table.
#[derive(Debug)]
pub(super) struct Transcoder {
    /// The field that takes the place of every `:authority`.
    authority: Vec<u8>,
    table: VecDeque<Field>,
    size: usize,
    capacity: usize,
}

impl Transcoder {
    pub(super) fn new(authority: &str) -> Self {
        Self {
            authority: authority_field(authority),
            table: VecDeque::new(),
            size: 0,
            capacity: DEFAULT_TABLE_SIZE,
        }
    }

    pub(super) fn transcode(&mut self, mut block: &[u8]) -> Result<Vec<u8>, Malformed> {
        let mut output = Vec::with_capacity(256);
        while let Some(&first) = block.first() {
            match first {
                0x80.. => match integer(&mut block, 7)? {
                    AUTHORITY_INDEX => output.extend_from_slice(&self.authority),
                    2..=61 => output.push(first),
                    index => self.entry(index)?.write(&self.authority, &mut output),
                },
                0x40.. => {
                    let field = self.literal(&mut block, 6)?;
                    field.write(&self.authority, &mut output);
                    self.size += field.size();
                    self.table.push_front(field);
                }
                0x20.. => match integer(&mut block, 5)? {
                    capacity @ ..=MAX_TABLE_SIZE => self.capacity = capacity,
                    _ => return Err(Malformed("the header table is over 64 KiB")),
                },
                _ => self
                    .literal(&mut block, 4)?
                    .write(&self.authority, &mut output),
            }
            while self.size > self.capacity
                && let Some(oldest) = self.table.pop_back()
            {
                self.size -= oldest.size();
            }
            if output.len() > MAX_BLOCK {
                return Err(Malformed::TOO_LARGE);
            }
        }
        Ok(output)
    }

    fn entry(&self, index: usize) -> Result<&Field, Malformed> {
        index
            .checked_sub(STATIC_NAME_LENGTHS.len() + 1)
            .and_then(|age| self.table.get(age))
            .ok_or(Malformed::BAD_INDEX)
    }

    fn literal(&self, block: &mut &[u8], prefix_bits: u8) -> Result<Field, Malformed> {
        let (name, name_length, is_authority) = match integer(block, prefix_bits)? {
            0 => {
                let (name, length) = string(block)?;
                (
                    [&[0], name].concat(),
                    length,
                    AUTHORITY_NAMES.contains(&name),
                )
            }
            index @ 1..=61 => {
                let name = if index < 15 {
                    vec![index as u8]
                } else {
                    vec![15, index as u8 - 15]
                };
                (
                    name,
                    STATIC_NAME_LENGTHS[index - 1].into(),
                    index == AUTHORITY_INDEX,
                )
            }
            index => self
                .entry(index)
                .map(|entry| (entry.name.clone(), entry.name_length, entry.is_authority))?,
        };
        let (value, value_length) = string(block)?;
        Ok(Field {
            name,
            name_length,
            is_authority,
            value: value.to_vec(),
            value_length,
        })
    }
}

fn authority_field(value: &str) -> Vec<u8> {
    let mut field = vec![AUTHORITY_INDEX as u8, value.len().min(0x7f) as u8];
    let mut rest = value.len().checked_sub(0x7f);
    while let Some(length) = rest {
        rest = Some(length >> 7).filter(|&higher| higher > 0);
        field.push(length as u8 & 0x7f | if rest.is_some() { 0x80 } else { 0 });
    }
    [&field, value.as_bytes()].concat()
}

fn integer(block: &mut &[u8], prefix_bits: u8) -> Result<usize, Malformed> {
    let mut next = || {
        block
            .split_off_first()
            .map(|&byte| usize::from(byte))
            .ok_or(Malformed::TRUNCATED)
    };
    let full = (1 << prefix_bits) - 1;
    let mut value = next()? & full;
    if value < full {
        return Ok(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Ok(value);
        }
    }
    Err(Malformed("an integer in a header is too long"))
}

/// Returns the string as it was encoded, and its decoded length.
fn string<'a>(block: &mut &'a [u8]) -> Result<(&'a [u8], usize), Malformed> {
    let start = *block;
    let length = integer(block, 7)?;
    let bytes = block.split_off(..length).ok_or(Malformed::TRUNCATED)?;
    let decoded_length = if start[0] & 0x80 == 0 {
        length
    } else {
        huffman_symbols(bytes)
    };
    Ok((&start[..start.len() - block.len()], decoded_length))
}

fn huffman_symbols(bytes: &[u8]) -> usize {
    // `rank` is the place of the bits read so far among all codes and prefixes of their length.
    let (mut symbols, mut length, mut rank) = (0, 0, 0_u32);
    for bit in bytes
        .iter()
        .flat_map(|byte| (0..8).rev().map(move |shift| u32::from(byte >> shift & 1)))
    {
        rank = rank * 2 + bit;
        // The code is complete, so a symbol always ends within the table.
        match rank.checked_sub(CODES_BY_LENGTH[length].into()) {
            Some(among_prefixes) => (length, rank) = (length + 1, among_prefixes),
            None => (symbols, length, rank) = (symbols + 1, 0, 0),
        }
    }
    symbols
}
