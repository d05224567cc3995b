//! Builds a JSON value from any serde parser, and fails if the value is larger or deeper than any
//! real Kubernetes object. The items of the outermost list are passed to a callback one at a time
//! instead of being kept.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};
use serde_json::{Map, Value};

/// Reading, translating and printing a value are all recursive, so this limit bounds the stack.
pub(super) const MAX_DEPTH: usize = 100;
/// The API server stores objects of up to 1.5 MiB, which have at most about 100,000 values.
const MAX_VALUES: usize = 250_000;
const MAX_TEXT_BYTES: usize = 16 << 20;

pub(super) const TOO_DEEP: &str = "it is nested over 100 levels deep";
const TOO_LARGE: &str = "one object has over 250,000 values or 16 MiB of text; split it";

/// The number of values and bytes of text that have been read for one object.
#[derive(Default, Clone, Copy)]
pub(super) struct Size {
    values: usize,
    text_bytes: usize,
}

impl Size {
    /// Counts one value and its text, and fails if a limit is exceeded.
    fn add_value<E: de::Error>(&mut self, text: &str) -> Result<(), E> {
        self.values += 1;
        self.text_bytes += text.len();
        if self.values > MAX_VALUES || self.text_bytes > MAX_TEXT_BYTES {
            return Err(E::custom(TOO_LARGE));
        }
        Ok(())
    }
}

/// The kind of container that holds the items of the outermost list.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Parent {
    /// The outermost value is an array.
    Array,
    /// The outermost value is an object with an `items` field.
    ItemsField,
}

/// Receives each item of the outermost list. The callback returns `None` to take the item, or
/// returns the item to leave it in the list.
type TakeItem<'a> = dyn FnMut(Parent, Value) -> Option<Value> + 'a;

/// Reads one value at nesting level `depth`, and adds its size to `size`.
pub(super) struct BoundedReader<'a, 'b> {
    size: &'a mut Size,
    depth: usize,
    /// This is set only for the outermost value and its `items` field.
    take_item: Option<(Parent, &'a mut TakeItem<'b>)>,
}

impl<'a, 'b> BoundedReader<'a, 'b> {
    /// Returns a reader for the outermost value.
    pub(super) fn new(size: &'a mut Size, take_item: &'a mut TakeItem<'b>) -> Self {
        Self {
            size,
            depth: 0,
            take_item: Some((Parent::Array, take_item)),
        }
    }

    /// Returns a reader for an element of this array, or for the field `key` of this object.
    fn child_reader(&mut self, key: Option<&str>) -> BoundedReader<'_, 'b> {
        let take_item = match (&mut self.take_item, self.depth, key) {
            (Some((_, take_item)), 0, Some("items")) => {
                Some((Parent::ItemsField, &mut **take_item))
            }
            _ => None,
        };
        BoundedReader {
            size: self.size,
            depth: self.depth + 1,
            take_item,
        }
    }

    fn count_scalar<E: de::Error>(self, value: impl Into<Value>) -> Result<Value, E> {
        self.size.add_value("")?;
        Ok(value.into())
    }

    fn enter_container<E: de::Error>(&mut self) -> Result<(), E> {
        if self.depth >= MAX_DEPTH {
            return Err(E::custom(TOO_DEEP));
        }
        self.size.add_value("")
    }
}

impl<'de> DeserializeSeed<'de> for BoundedReader<'_, '_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Value, D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for BoundedReader<'_, '_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a JSON-compatible value")
    }

    fn visit_unit<E: de::Error>(self) -> Result<Value, E> {
        self.count_scalar(Value::Null)
    }

    fn visit_none<E: de::Error>(self) -> Result<Value, E> {
        self.count_scalar(Value::Null)
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<Value, E> {
        self.count_scalar(value)
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<Value, E> {
        self.count_scalar(value)
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<Value, E> {
        self.count_scalar(value)
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<Value, E> {
        self.count_scalar(value)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Value, E> {
        self.size.add_value(text)?;
        Ok(text.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut items: A) -> Result<Value, A::Error> {
        self.enter_container()?;
        let mut values = Vec::new();
        let mut retained_size = *self.size;
        while let Some(value) = items.next_element_seed(self.child_reader(None))? {
            let kept = match &mut self.take_item {
                Some((parent, take_item)) => take_item(*parent, value),
                None => Some(value),
            };
            match kept {
                Some(value) => {
                    values.push(value);
                    retained_size = *self.size;
                }
                None => *self.size = retained_size,
            }
        }
        Ok(values.into())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut entries: A) -> Result<Value, A::Error> {
        self.enter_container()?;
        let mut fields = Map::new();
        while let Some(key) = entries.next_key::<String>()? {
            self.size.text_bytes += key.len();
            let value = entries.next_value_seed(self.child_reader(Some(&key)))?;
            fields.insert(key, value);
        }
        Ok(fields.into())
    }
}
