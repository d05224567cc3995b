//! Parses the outermost value of a document, and spools its items as text in the meantime.
//!
//! kubectl writes a list's `kind` after its `items`, so the type of the items is known only at the
//! end.

use std::fmt;
use std::io::{self, BufRead, BufReader, BufWriter, Seek, Write};

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};
use tempfile::SpooledTempFile;

use super::bounded::{Bounded, Size};

/// Items beyond this size are spilled to a temporary file.
const MAX_BYTES_IN_MEMORY: usize = 64 << 20;
/// The limit on the total size of the items. Only YAML aliases can make them larger than the input.
const MAX_BYTES: u64 = 1 << 30;

#[derive(Default)]
pub(super) struct Outermost {
    /// Everything except the items. It is null if the outermost value is an array.
    pub(super) rest: Value,
    pub(super) items: Option<Items>,
}

/// The spooled items, as one line of JSON each.
pub(super) struct Items {
    lines: SpooledTempFile,
    /// The total size of all items.
    pub(super) size: Size,
}

impl Items {
    pub(super) fn read(self) -> impl Iterator<Item = io::Result<Value>> {
        let lines = BufReader::new(self.lines).lines();
        lines.map(|line| Ok(serde_json::from_str(&line?)?))
    }

    /// Reads and spools a sequence. `depth` is the nesting level of each item.
    fn spool<'de, A: SeqAccess<'de>>(mut items: A, depth: usize) -> Result<Self, A::Error> {
        let failed = |error: io::Error| {
            <A::Error as de::Error>::custom(format!(
                "cannot keep its items in a temporary file: {error}"
            ))
        };
        let mut lines = BufWriter::new(SpooledTempFile::new(MAX_BYTES_IN_MEMORY));
        let (mut total, mut bytes) = (Size::default(), 0);

        loop {
            let mut size = Size::default();
            let Some(item) = items.next_element_seed(Bounded {
                size: &mut size,
                depth,
            })?
            else {
                break;
            };
            let line = item.to_string();
            total.add(size);
            bytes += line.len() as u64;
            if bytes > MAX_BYTES {
                return Err(de::Error::custom("its YAML aliases expand too far"));
            }
            writeln!(lines, "{line}").map_err(failed)?;
        }

        let mut lines = lines
            .into_inner()
            .map_err(|error| failed(error.into_error()))?;
        lines.rewind().map_err(failed)?;
        Ok(Self { lines, size: total })
    }
}

impl<'de> Deserialize<'de> for Outermost {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        Reader { depth: 0 }.deserialize(parser)
    }
}

/// Reads the outermost value at depth 0, and its `items` at depth 1.
struct Reader {
    depth: usize,
}

impl Reader {
    fn scalar<E>(value: impl Into<Value>) -> Result<Outermost, E> {
        Ok(Outermost {
            rest: value.into(),
            items: None,
        })
    }
}

impl<'de> DeserializeSeed<'de> for Reader {
    type Value = Outermost;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Outermost, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Reader {
    type Value = Outermost;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a Kubernetes object, or a list of them")
    }

    fn visit_unit<E>(self) -> Result<Outermost, E> {
        Self::scalar(Value::Null)
    }

    fn visit_none<E>(self) -> Result<Outermost, E> {
        Self::scalar(Value::Null)
    }

    fn visit_bool<E>(self, value: bool) -> Result<Outermost, E> {
        Self::scalar(value)
    }

    fn visit_i64<E>(self, value: i64) -> Result<Outermost, E> {
        Self::scalar(value)
    }

    fn visit_u64<E>(self, value: u64) -> Result<Outermost, E> {
        Self::scalar(value)
    }

    fn visit_f64<E>(self, value: f64) -> Result<Outermost, E> {
        Self::scalar(value)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Outermost, E> {
        Size::default().count(text)?;
        Self::scalar(text)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, items: A) -> Result<Outermost, A::Error> {
        Ok(Outermost {
            rest: Value::Null,
            items: Some(Items::spool(items, self.depth + 1)?),
        })
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Outermost, A::Error> {
        let (mut fields, mut items) = (Map::new(), None);
        let (mut size, depth) = (Size::default(), self.depth + 1);

        while let Some(key) = entries.next_key::<String>()? {
            size.count(&key)?;
            let value = if key == "items" && self.depth == 0 {
                let inner = entries.next_value_seed(Self { depth })?;
                items = inner.items;
                inner.rest
            } else {
                entries.next_value_seed(Bounded {
                    size: &mut size,
                    depth,
                })?
            };
            fields.insert(key, value);
        }
        Ok(Outermost {
            rest: fields.into(),
            items,
        })
    }
}
