//! Decodes the escapes in a driver's message, and maps each decoded byte back to its source.
//!
//! Encoders differ in which characters they escape, so a secret has too many escaped forms to list.
//! Existing decoding libraries do not report which input produced which output.

use std::ops::Range;

/// A text whose escapes have been decoded.
pub(super) struct Unescaped {
    text: String,
    /// For each byte of `text`, and for its end, the offset in the original text.
    offsets: Vec<usize>,
}

/// Decodes the escape at the start of a text. Returns the character and the length of the escape.
type Decoder = fn(&str) -> Option<(char, usize)>;

impl Unescaped {
    /// Wraps the original text without decoding anything.
    pub(super) fn verbatim(text: &str) -> Self {
        Self {
            text: text.to_owned(),
            offsets: (0..=text.len()).collect(),
        }
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    /// Returns the range of the original text that a range of the decoded text came from.
    pub(super) fn source_range(&self, part: Range<usize>) -> Range<usize> {
        self.offsets[part.start]..self.offsets[part.end]
    }

    /// Decodes URL percent-encoding.
    pub(super) fn decode_percent_escapes(&self) -> Self {
        self.decode(|text| parse_escaped_utf8(text, "%"))
    }

    /// Decodes the backslash escapes of JSON and of Go's quoted strings.
    pub(super) fn decode_backslash_escapes(&self) -> Self {
        self.decode(parse_backslash_escape)
    }

    fn decode(&self, decoder: Decoder) -> Self {
        let (mut text, mut offsets) = (String::new(), Vec::new());
        let mut position = 0;
        while let Some(next) = self.text[position..].chars().next() {
            let (character, length) =
                decoder(&self.text[position..]).unwrap_or((next, next.len_utf8()));
            text.push(character);
            offsets.resize(text.len(), self.offsets[position]);
            position += length;
        }
        offsets.push(self.offsets[position]);
        Self { text, offsets }
    }
}

fn parse_backslash_escape(text: &str) -> Option<(char, usize)> {
    let character = match text.strip_prefix('\\')?.chars().next()? {
        'x' => return parse_escaped_utf8(text, r"\x"),
        'U' => return Some((char::from_u32(parse_hex_after_prefix(text, r"\U", 8)?)?, 10)),
        'u' => {
            let unit = |start: usize| {
                u16::try_from(parse_hex_after_prefix(text.get(start..)?, r"\u", 4)?).ok()
            };
            let character = char::decode_utf16([0, 6].into_iter().map_while(unit))
                .next()?
                .ok()?;
            return Some((character, 6 * character.len_utf16()));
        }
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        character if character.is_ascii_punctuation() => character,
        _ => return None,
    };
    Some((character, 2))
}

/// Decodes one character whose bytes are each written as `prefix` and two hexadecimal digits.
fn parse_escaped_utf8(text: &str, prefix: &str) -> Option<(char, usize)> {
    let escape_length = prefix.len() + 2;
    let byte = |index: usize| {
        u8::try_from(parse_hex_after_prefix(
            text.get(index * escape_length..)?,
            prefix,
            2,
        )?)
        .ok()
    };
    let bytes: Vec<u8> = (0..4).map_while(byte).collect();
    let character = bytes.utf8_chunks().next()?.valid().chars().next()?;
    Some((character, escape_length * character.len_utf8()))
}

fn parse_hex_after_prefix(text: &str, prefix: &str, digits: usize) -> Option<u32> {
    u32::from_str_radix(text.strip_prefix(prefix)?.get(..digits)?, 16).ok()
}
