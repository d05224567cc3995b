//! Splits text into documents at `---` before parsing, as kubectl does, so that an error in one
//! document does not prevent reading the next document.

/// One document, including the `---` and any directives before it.
#[derive(Clone, Copy)]
pub(super) struct Document<'a> {
    pub(super) text: &'a str,
    /// The line number at which the document starts, counted from 1.
    pub(super) first_line: u64,
}

/// An iterator over the documents in a text.
pub(super) struct Documents<'a> {
    rest: &'a str,
    /// The line number at which `rest` starts.
    line: u64,
}

impl<'a> Documents<'a> {
    pub(super) fn new(text: &'a str) -> Self {
        Self {
            rest: text,
            line: 1,
        }
    }
}

impl<'a> Iterator for Documents<'a> {
    type Item = Document<'a>;

    fn next(&mut self) -> Option<Document<'a>> {
        if self.rest.is_empty() {
            return None;
        }

        let first_line = self.line;
        let mut length = 0;
        // A directive such as `%YAML` belongs with the document that the next marker starts.
        let mut follows_directive = false;
        for line in self.rest.split_inclusive('\n') {
            if is_marker(line, "---") {
                if length > 0 && !follows_directive {
                    break;
                }
                follows_directive = false;
            } else if line.starts_with('%') {
                follows_directive = true;
            }
            length += line.len();
            self.line += 1;
            // `...` ends a document, and the next document needs no start marker.
            if is_marker(line, "...") {
                break;
            }
        }

        let (text, rest) = self.rest.split_at(length);
        self.rest = rest;
        Some(Document { text, first_line })
    }
}

fn is_marker(line: &str, marker: &str) -> bool {
    match line.strip_prefix(marker) {
        Some(rest) => rest.is_empty() || rest.starts_with(char::is_whitespace),
        None => false,
    }
}
