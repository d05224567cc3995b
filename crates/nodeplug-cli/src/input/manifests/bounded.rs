//! Builds a JSON value from any parser, and stops if the value is larger or deeper than any real
//! object.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// Reading, translating and printing a value are all recursive, so this limit bounds the stack.
pub(super) const MAX_DEPTH: usize = 100;
/// The API server stores objects of up to 1.5 MiB, which have at most about 100,000 values.
const MAX_VALUES: usize = 250_000;
const MAX_TEXT_BYTES: usize = 16 << 20;

pub(super) const TOO_DEEP: &str = "it is nested over 100 levels deep";
pub(super) const TOO_LARGE: &str = "one object has over 250,000 values or 16 MiB of text; split it";

/// The number of values and bytes of text that have been read for one object.
#[derive(Default, Clone, Copy)]
pub(super) struct Size {
    values: usize,
    text_bytes: usize,
}

impl Size {
    pub(super) fn add(&mut self, other: Self) {
        self.values += other.values;
        self.text_bytes += other.text_bytes;
    }

    pub(super) fn is_too_large(self) -> bool {
        self.values > MAX_VALUES || self.text_bytes > MAX_TEXT_BYTES
    }

    /// Counts one value, or one key.
    pub(super) fn count<E: de::Error>(&mut self, text: &str) -> Result<(), E> {
        self.add(Self {
            values: 1,
            text_bytes: text.len(),
        });
        if self.is_too_large() {
            return Err(E::custom(TOO_LARGE));
        }
        Ok(())
    }
}

/// Reads one value at nesting level `depth`, and adds its size to `size`.
pub(super) struct Bounded<'a> {
    pub(super) size: &'a mut Size,
    pub(super) depth: usize,
}

impl Bounded<'_> {
    fn inner(&mut self) -> Bounded<'_> {
        Bounded {
            size: self.size,
            depth: self.depth + 1,
        }
    }

    fn scalar<E: de::Error>(self, value: impl Into<Value>) -> Result<Value, E> {
        self.size.count("")?;
        Ok(value.into())
    }

    fn enter<E: de::Error>(&mut self) -> Result<(), E> {
        if self.depth >= MAX_DEPTH {
            return Err(E::custom(TOO_DEEP));
        }
        self.size.count("")
    }
}

impl<'de> DeserializeSeed<'de> for Bounded<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Bounded<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON-compatible value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        self.scalar(Value::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<Value, E> {
        self.scalar(Value::Null)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        self.scalar(value)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.size.count(text)?;
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Value, A::Error> {
        self.enter()?;
        let mut values = Vec::new();
        while let Some(value) = items.next_element_seed(self.inner())? {
            values.push(value);
        }
        Ok(values.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Value, A::Error> {
        self.enter()?;
        let mut fields = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            self.size.text_bytes += key.len();
            fields.insert(key, entries.next_value_seed(self.inner())?);
        }
        Ok(fields.into())
    }
}
