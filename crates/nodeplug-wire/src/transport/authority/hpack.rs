//! Re-encodes a header block with a different `:authority` (HPACK, RFC 7541).
//!
//! A block is a list of fields. Each field is either a *literal*, which contains its text, or an
//! index into one of two tables. The static table is defined by the RFC. The dynamic table contains
//! the literals that the client has asked the server to store, and its indexes come after the
//! static table's. Both sides evict the oldest entries when the dynamic table is full, so they must
//! agree on the size of each entry.
//!
//! Replacing the authority changes the size of its entry, so the server's table would diverge from
//! the client's. To avoid that, the transcoder maintains the dynamic table itself, and writes every
//! field from that table as a literal. The server's own dynamic table stays empty. Strings are
//! copied without being decoded, since only their decoded lengths matter.

use std::collections::VecDeque;

use super::malformed::RewriteError;
use super::primitives::{read_integer, read_string, write_integer, write_string};

/// The maximum size in bytes of a header block, both before and after it is rewritten.
pub(super) const MAX_BLOCK_BYTES: usize = 64 << 10;

/// The capacity of the dynamic table until the client changes it (RFC 9113, section 6.5.2).
const DEFAULT_TABLE_CAPACITY: usize = 4096;
/// The maximum dynamic table capacity that a client may set.
const MAX_TABLE_CAPACITY: usize = 64 << 10;
/// The size of a dynamic table entry is this overhead plus the lengths of its name and value
/// (section 4.1).
const ENTRY_OVERHEAD: usize = 32;

/// The name index of a literal whose name follows as a string.
const NEW_NAME_INDEX: usize = 0;
const AUTHORITY_INDEX: usize = 1;
const LAST_STATIC_INDEX: usize = STATIC_NAMES.len();
const FIRST_DYNAMIC_INDEX: usize = LAST_STATIC_INDEX + 1;

/// The name `:authority` as a plain string and as a Huffman-coded string.
const AUTHORITY_NAMES: [&[u8]; 2] = [b"\x0a:authority", b"\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f"];

/// Rewrites the header blocks of one connection. The blocks must be transcoded in order.
#[derive(Debug)]
pub(super) struct Transcoder {
    /// The encoded field that replaces every `:authority` field.
    authority: Vec<u8>,
    table: DynamicTable,
}

impl Transcoder {
    pub(super) fn new(authority: &str) -> Self {
        let mut field = encode_literal_start(AUTHORITY_INDEX);
        write_string(authority, &mut field);
        Self {
            authority: field,
            table: DynamicTable::new(),
        }
    }

    /// Returns an equivalent block that has the replacement authority and does not use the dynamic
    /// table.
    pub(super) fn transcode(&mut self, mut block: &[u8]) -> Result<Vec<u8>, RewriteError> {
        let mut output = Vec::with_capacity(256);
        while let Some(&first) = block.first() {
            let representation = Representation::from_first_byte(first);
            let number = read_integer(&mut block, representation.prefix_bits())?;
            match representation {
                Representation::Indexed => match number {
                    AUTHORITY_INDEX => output.extend_from_slice(&self.authority),
                    // The server has the same static table, and the index fits in this one byte.
                    2..=LAST_STATIC_INDEX => output.push(first),
                    index => self.write_field(self.table.get(index)?, &mut output),
                },
                Representation::LiteralWithIndexing => {
                    let field = self.read_literal(number, &mut block)?;
                    self.write_field(&field, &mut output);
                    self.table.insert(field);
                }
                Representation::Literal => {
                    let field = self.read_literal(number, &mut block)?;
                    self.write_field(&field, &mut output);
                }
                Representation::TableSizeUpdate => self.table.set_capacity(number)?,
            }
            // Check the size after each field, since one byte of input can expand to a whole table
            // entry.
            if output.len() > MAX_BLOCK_BYTES {
                return Err(RewriteError::BlockTooLarge);
            }
        }
        Ok(output)
    }

    /// Reads the rest of a literal, after its name index.
    fn read_literal(&self, name_index: usize, block: &mut &[u8]) -> Result<Field, RewriteError> {
        let name = match name_index {
            NEW_NAME_INDEX => Name::read(block)?,
            1..=LAST_STATIC_INDEX => Name::from_static_table(name_index),
            _ => self.table.get(name_index)?.name.clone(),
        };
        let value = read_string(block)?;
        Ok(Field {
            size: name.decoded_length + value.decoded_length + ENTRY_OVERHEAD,
            name,
            value: value.bytes.to_vec(),
        })
    }

    fn write_field(&self, field: &Field, output: &mut Vec<u8>) {
        if field.name.is_authority {
            output.extend_from_slice(&self.authority);
        } else {
            output.extend_from_slice(&field.name.encoded);
            output.extend_from_slice(&field.value);
        }
    }
}

/// The representations of an item in a header block (section 6).
///
/// The high bits of the first byte identify the representation. The remaining bits are the start of
/// an integer.
#[derive(Clone, Copy)]
enum Representation {
    /// `1xxxxxxx`: the index of a whole field.
    Indexed,
    /// `01xxxxxx`: the index of a name, then a value. The field is added to the dynamic table.
    LiteralWithIndexing,
    /// `001xxxxx`: a new capacity for the dynamic table.
    TableSizeUpdate,
    /// `0000xxxx` or `0001xxxx`: the index of a name, then a value. The field is not added to the
    /// dynamic table.
    Literal,
}

impl Representation {
    fn from_first_byte(first_byte: u8) -> Self {
        match first_byte.leading_zeros() {
            0 => Self::Indexed,
            1 => Self::LiteralWithIndexing,
            2 => Self::TableSizeUpdate,
            _ => Self::Literal,
        }
    }

    /// Returns how many bits of the first byte belong to the integer.
    fn prefix_bits(self) -> u8 {
        match self {
            Self::Indexed => 7,
            Self::LiteralWithIndexing => 6,
            Self::TableSizeUpdate => 5,
            Self::Literal => 4,
        }
    }
}

/// Encodes the start of a [`Representation::Literal`], which is the only kind of literal in the
/// output.
fn encode_literal_start(name_index: usize) -> Vec<u8> {
    let mut start = Vec::new();
    write_integer(
        name_index,
        Representation::Literal.prefix_bits(),
        &mut start,
    );
    start
}

/// A header field, ready to be written as a literal.
#[derive(Debug)]
struct Field {
    name: Name,
    /// The encoded string, as the client sent it.
    value: Vec<u8>,
    /// The field's size as an entry of the dynamic table.
    size: usize,
}

#[derive(Debug, Clone)]
struct Name {
    /// The encoded bytes of the literal that come before the value.
    encoded: Vec<u8>,
    decoded_length: usize,
    is_authority: bool,
}

impl Name {
    /// Reads a name that is sent as a string and not as an index.
    fn read(block: &mut &[u8]) -> Result<Self, RewriteError> {
        let name = read_string(block)?;
        let mut encoded = encode_literal_start(NEW_NAME_INDEX);
        encoded.extend_from_slice(name.bytes);
        Ok(Self {
            encoded,
            decoded_length: name.decoded_length,
            is_authority: AUTHORITY_NAMES.contains(&name.bytes),
        })
    }

    /// Returns the name at `index` in the static table. `index` must be from 1 to
    /// [`LAST_STATIC_INDEX`].
    fn from_static_table(index: usize) -> Self {
        Self {
            encoded: encode_literal_start(index),
            decoded_length: STATIC_NAMES[index - 1].len(),
            is_authority: index == AUTHORITY_INDEX,
        }
    }
}

/// The dynamic table, as the client expects the server to have it (section 4).
#[derive(Debug)]
struct DynamicTable {
    /// The entries, newest first. The newest has the index [`FIRST_DYNAMIC_INDEX`].
    entries: VecDeque<Field>,
    /// The sum of the entries' sizes.
    size: usize,
    capacity: usize,
}

impl DynamicTable {
    fn new() -> Self {
        Self {
            entries: VecDeque::new(),
            size: 0,
            capacity: DEFAULT_TABLE_CAPACITY,
        }
    }

    fn get(&self, index: usize) -> Result<&Field, RewriteError> {
        let Some(position) = index.checked_sub(FIRST_DYNAMIC_INDEX) else {
            return Err(RewriteError::BadIndex);
        };
        self.entries.get(position).ok_or(RewriteError::BadIndex)
    }

    fn insert(&mut self, field: Field) {
        self.size += field.size;
        self.entries.push_front(field);
        self.evict();
    }

    fn set_capacity(&mut self, capacity: usize) -> Result<(), RewriteError> {
        if capacity > MAX_TABLE_CAPACITY {
            return Err(RewriteError::TableTooLarge);
        }
        self.capacity = capacity;
        self.evict();
        Ok(())
    }

    /// Evicts the oldest entries until the rest fit. An entry that is larger than the capacity
    /// empties the table.
    fn evict(&mut self) {
        while self.size > self.capacity
            && let Some(oldest) = self.entries.pop_back()
        {
            self.size -= oldest.size;
        }
    }
}

/// The names in the static table, starting at index 1 (appendix A). A name that appears several
/// times has a different value in each entry.
const STATIC_NAMES: [&str; 61] = [
    ":authority",
    ":method",
    ":method",
    ":path",
    ":path",
    ":scheme",
    ":scheme",
    ":status",
    ":status",
    ":status",
    ":status",
    ":status",
    ":status",
    ":status",
    "accept-charset",
    "accept-encoding",
    "accept-language",
    "accept-ranges",
    "accept",
    "access-control-allow-origin",
    "age",
    "allow",
    "authorization",
    "cache-control",
    "content-disposition",
    "content-encoding",
    "content-language",
    "content-length",
    "content-location",
    "content-range",
    "content-type",
    "cookie",
    "date",
    "etag",
    "expect",
    "expires",
    "from",
    "host",
    "if-match",
    "if-modified-since",
    "if-none-match",
    "if-range",
    "if-unmodified-since",
    "last-modified",
    "link",
    "location",
    "max-forwards",
    "proxy-authenticate",
    "proxy-authorization",
    "range",
    "referer",
    "refresh",
    "retry-after",
    "server",
    "set-cookie",
    "strict-transport-security",
    "transfer-encoding",
    "user-agent",
    "vary",
    "via",
    "www-authenticate",
];
