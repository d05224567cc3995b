//! Writes a header block again with another `:authority` (HPACK, RFC 7541).
//!
//! A block is a list of fields. Each is either spelled out, as a *literal*, or is an index into two
//! tables: a static one that the RFC fixes, and after it a dynamic one of literals that the client
//! has asked the server to remember. Both sides drop the oldest of those when the table is full, so
//! they have to agree on the size of each.
//!
//! Another authority has another size. So the dynamic table is kept here, and the output spells out
//! every field that came from it: the server's own table stays empty, and cannot fall out of step.
//! Strings are copied still encoded, since only their decoded lengths matter.

use std::collections::VecDeque;

use super::malformed::Malformed;
use super::primitives::{read_integer, read_string, write_integer, write_string};

/// Our limit on the bytes of a header block, both before and after it is rewritten.
pub(super) const MAX_BLOCK: usize = 64 << 10;

/// The capacity of the dynamic table until the client changes it (RFC 9113, section 6.5.2).
const DEFAULT_TABLE_CAPACITY: usize = 4096;
/// Our limit on the capacity that a client may choose.
const MAX_TABLE_CAPACITY: usize = 64 << 10;
/// What an entry of the dynamic table counts for, besides its name and its value (section 4.1).
const ENTRY_OVERHEAD: usize = 32;

/// In a literal, the index which says that the name is spelled out too.
const NEW_NAME: usize = 0;
const AUTHORITY_INDEX: usize = 1;
const LAST_STATIC_INDEX: usize = STATIC_NAMES.len();
const FIRST_DYNAMIC_INDEX: usize = LAST_STATIC_INDEX + 1;

/// The name `:authority` as a plain string, and as a Huffman-coded one.
const AUTHORITY_NAMES: [&[u8]; 2] = [b"\x0a:authority", b"\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f"];

/// Rewrites the header blocks of one connection, which it must be given in order.
#[derive(Debug)]
pub(super) struct Transcoder {
    /// The encoded field that takes the place of every `:authority`.
    authority: Vec<u8>,
    table: DynamicTable,
}

impl Transcoder {
    pub(super) fn new(authority: &str) -> Self {
        let mut field = start_literal(AUTHORITY_INDEX);
        write_string(authority, &mut field);
        Self {
            authority: field,
            table: DynamicTable::new(),
        }
    }

    /// Gives a block with the same fields, but our authority and no use of the dynamic table.
    pub(super) fn transcode(&mut self, mut block: &[u8]) -> Result<Vec<u8>, Malformed> {
        let mut output = Vec::with_capacity(256);
        while let Some(&first) = block.first() {
            let representation = Representation::of(first);
            let number = read_integer(&mut block, representation.prefix_bits())?;
            match representation {
                Representation::Indexed => match number {
                    AUTHORITY_INDEX => output.extend_from_slice(&self.authority),
                    // The server has the same static table, and the whole index is in this byte.
                    2..=LAST_STATIC_INDEX => output.push(first),
                    index => self.write(self.table.get(index)?, &mut output),
                },
                Representation::LiteralWithIndexing => {
                    let field = self.read_literal(number, &mut block)?;
                    self.write(&field, &mut output);
                    self.table.insert(field);
                }
                Representation::Literal => {
                    let field = self.read_literal(number, &mut block)?;
                    self.write(&field, &mut output);
                }
                Representation::TableSizeUpdate => self.table.set_capacity(number)?,
            }
            // One byte of input can stand for a whole entry of the table.
            if output.len() > MAX_BLOCK {
                return Err(Malformed::BlockTooLarge);
            }
        }
        Ok(output)
    }

    /// Reads what follows the index of a literal's name.
    fn read_literal(&self, name_index: usize, block: &mut &[u8]) -> Result<Field, Malformed> {
        let name = match name_index {
            NEW_NAME => Name::read(block)?,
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

    fn write(&self, field: &Field, output: &mut Vec<u8>) {
        if field.name.is_authority {
            output.extend_from_slice(&self.authority);
        } else {
            output.extend_from_slice(&field.name.encoded);
            output.extend_from_slice(&field.value);
        }
    }
}

/// The forms that an item of a block can have (section 6).
///
/// The high bits of the first byte tell them apart, and an integer starts in the others.
#[derive(Clone, Copy)]
enum Representation {
    /// `1xxxxxxx`: the index of a whole field.
    Indexed,
    /// `01xxxxxx`: the index of a name, then a value. The field enters the dynamic table.
    LiteralWithIndexing,
    /// `001xxxxx`: a new capacity for the dynamic table.
    TableSizeUpdate,
    /// `0000xxxx` or `0001xxxx`: the index of a name, then a value. The field enters no table.
    Literal,
}

impl Representation {
    fn of(first_byte: u8) -> Self {
        match first_byte.leading_zeros() {
            0 => Self::Indexed,
            1 => Self::LiteralWithIndexing,
            2 => Self::TableSizeUpdate,
            _ => Self::Literal,
        }
    }

    /// How many bits of the first byte belong to the integer.
    fn prefix_bits(self) -> u8 {
        match self {
            Self::Indexed => 7,
            Self::LiteralWithIndexing => 6,
            Self::TableSizeUpdate => 5,
            Self::Literal => 4,
        }
    }
}

/// The first bytes of a [`Representation::Literal`], the only form of literal in the output.
fn start_literal(name_index: usize) -> Vec<u8> {
    let mut start = Vec::new();
    write_integer(
        name_index,
        Representation::Literal.prefix_bits(),
        &mut start,
    );
    start
}

/// A header, ready to be written as a literal.
#[derive(Debug)]
struct Field {
    name: Name,
    /// The string as the client sent it.
    value: Vec<u8>,
    /// How much of the dynamic table's capacity it takes.
    size: usize,
}

#[derive(Debug, Clone)]
struct Name {
    /// All of the literal that comes before the value.
    encoded: Vec<u8>,
    decoded_length: usize,
    is_authority: bool,
}

impl Name {
    /// Reads a name that is spelled out.
    fn read(block: &mut &[u8]) -> Result<Self, Malformed> {
        let name = read_string(block)?;
        let mut encoded = start_literal(NEW_NAME);
        encoded.extend_from_slice(name.bytes);
        Ok(Self {
            encoded,
            decoded_length: name.decoded_length,
            is_authority: AUTHORITY_NAMES.contains(&name.bytes),
        })
    }

    /// `index` must be from 1 to [`LAST_STATIC_INDEX`].
    fn from_static_table(index: usize) -> Self {
        Self {
            encoded: start_literal(index),
            decoded_length: STATIC_NAMES[index - 1].len(),
            is_authority: index == AUTHORITY_INDEX,
        }
    }
}

/// The fields that the client takes the server to remember (section 4).
#[derive(Debug)]
struct DynamicTable {
    /// The newest comes first, and has [`FIRST_DYNAMIC_INDEX`].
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

    fn get(&self, index: usize) -> Result<&Field, Malformed> {
        let Some(position) = index.checked_sub(FIRST_DYNAMIC_INDEX) else {
            return Err(Malformed::BadIndex);
        };
        self.entries.get(position).ok_or(Malformed::BadIndex)
    }

    fn insert(&mut self, field: Field) {
        self.size += field.size;
        self.entries.push_front(field);
        self.evict();
    }

    fn set_capacity(&mut self, capacity: usize) -> Result<(), Malformed> {
        if capacity > MAX_TABLE_CAPACITY {
            return Err(Malformed::TableTooLarge);
        }
        self.capacity = capacity;
        self.evict();
        Ok(())
    }

    /// Drops the oldest entries until the rest fit. One that is too large by itself leaves none.
    fn evict(&mut self) {
        while self.size > self.capacity
            && let Some(oldest) = self.entries.pop_back()
        {
            self.size -= oldest.size;
        }
    }
}

/// The names in the static table, from index 1 on (appendix A). A name that comes several times
/// has another value each time.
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
