//! Wraps the text of a report to the width of the terminal.

use crate::terminal::output::{paragraph_within, terminal_width};

/// The width when the output is not a terminal, such as a file or a pod's log that is later pasted
/// into a ticket.
const DEFAULT_WIDTH: usize = 80;
/// The width limit on a wide terminal. Longer lines are hard to read.
const MAX_WIDTH: usize = 100;
/// The end of a line when the command continues on the next line.
const CONTINUATION: &str = " \\";

fn width() -> usize {
    terminal_width().unwrap_or(DEFAULT_WIDTH).min(MAX_WIDTH)
}

/// Wraps `doctor`'s own text after a label. Long words such as paths are not broken.
pub(super) fn prose(label: &str, text: &str) -> String {
    paragraph_within(width(), label, text)
}

/// Wraps text from a log or an event after a label. Such text may be one very long word, so words
/// are broken too.
pub(super) fn quotation(label: &str, text: &str) -> String {
    let indent = " ".repeat(textwrap::core::display_width(label) + 2);
    let options = textwrap::Options::new(width())
        .initial_indent(label)
        .subsequent_indent(&indent)
        .word_splitter(textwrap::WordSplitter::NoHyphenation);
    textwrap::fill(text, options) + "\n"
}

/// Wraps a shell command so that it is still the same command when it is pasted.
pub(super) fn command(indent: usize, command: &str) -> String {
    command_within(width(), indent, command)
}

fn command_within(width: usize, indent: usize, command: &str) -> String {
    let mut text = String::new();
    let mut line = " ".repeat(indent);
    let mut ending = None;
    for piece in pieces(command) {
        if let Some(ending) = ending {
            if line.len() + 1 + piece.text.len() + CONTINUATION.len() > width {
                text += &format!("{line}{ending}\n");
                line = " ".repeat(indent + 2);
            } else {
                line.push(' ');
            }
        }

        let room = width.saturating_sub(line.len() + CONTINUATION.len());
        match piece.cut_to_fit(room) {
            // Do not indent the next line, because the indent would split the word.
            Some(Cut { offset, quote }) => {
                let (head, tail) = piece.text.split_at(offset);
                text += &format!("{line}{head}{quote}\\\n");
                line = format!("{quote}{tail}");
            }
            None => line += piece.text,
        }
        ending = Some(if piece.ends_in_json { "" } else { CONTINUATION });
    }
    format!("{text}{line}\n")
}

/// A part of a command, up to a space at which a line may end.
struct Piece<'a> {
    text: &'a str,
    /// Whether the piece ends inside quoted JSON. A backslash would be literal there, and none is
    /// needed, because JSON treats a line break as white space.
    ends_in_json: bool,
    /// The places where the piece can be broken: one before each slash.
    cuts: Vec<Cut>,
}

/// A place at which a word that is longer than a line can be broken.
#[derive(Clone, Copy)]
struct Cut {
    offset: usize,
    /// The quote that must be closed before the break and reopened after it, if any.
    quote: &'static str,
}

impl Piece<'_> {
    /// Returns the last cut that fits in `room`, or `None` if the whole piece fits or no cut does.
    fn cut_to_fit(&self, room: usize) -> Option<Cut> {
        if self.text.len() <= room {
            return None;
        }
        self.cuts.iter().copied().rfind(|cut| cut.offset <= room)
    }
}

/// The quoting context of a character in a command.
#[derive(Clone, Copy, PartialEq)]
enum Place {
    Unquoted,
    Quoted,
    /// Inside quotes that contain JSON, such as a patch.
    Json,
    JsonString,
}

fn pieces(command: &str) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    let mut start = 0;
    let mut cuts = Vec::new();
    let mut place = Place::Unquoted;
    let mut characters = command.char_indices();
    while let Some((index, character)) = characters.next() {
        match (place, character) {
            (Place::Unquoted | Place::Json, ' ') => {
                pieces.push(Piece {
                    text: &command[start..index],
                    ends_in_json: place == Place::Json,
                    cuts: std::mem::take(&mut cuts),
                });
                start = index + 1;
            }
            (Place::Unquoted | Place::JsonString, '\\') => {
                characters.next();
            }
            (Place::Unquoted, '\'') => {
                let is_patch = command[..index].ends_with(" -p ");
                place = if is_patch { Place::Json } else { Place::Quoted };
            }
            (_, '\'') => place = Place::Unquoted,
            (_, '/') => cuts.push(Cut {
                offset: index - start,
                quote: if place == Place::Unquoted { "" } else { "'" },
            }),
            (Place::Json, '"') => place = Place::JsonString,
            (Place::JsonString, '"') => place = Place::Json,
            _ => {}
        }
    }
    pieces.push(Piece {
        text: &command[start..],
        ends_in_json: false,
        cuts,
    });
    pieces
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use serde_json::{Value, json};

    use super::command_within;

    /// Wraps `arguments` to a narrow width, and returns the arguments that a shell parses from the
    /// result.
    fn pasted(arguments: &str) -> Vec<String> {
        let wrapped = command_within(16, 4, &format!(r"printf '%s\0' {arguments}"));
        let output = Command::new("sh").args(["-c", &wrapped]).output().unwrap();
        let printed = String::from_utf8(output.stdout).unwrap();
        printed.split_terminator('\0').map(String::from).collect()
    }

    #[test]
    fn a_command_that_fits_stays_on_one_line() {
        assert_eq!(command_within(80, 2, "rm 'a b'"), "  rm 'a b'\n");
    }

    #[test]
    fn a_wrapped_command_has_the_same_arguments() {
        assert_eq!(pasted(r"a 'b c' 'd'\''s e' f"), ["a", "b c", "d's e", "f"]);
    }

    #[test]
    fn a_wrapped_patch_is_the_same_json() {
        let arguments = pasted(r#"-p '{"a": "b \" c", "d": [1, 2]}' e"#);

        assert!(arguments[1].contains('\n'));
        let patch: Value = serde_json::from_str(&arguments[1]).unwrap();
        assert_eq!(patch, json!({"a": "b \" c", "d": [1, 2]}));
        assert_eq!(arguments[2], "e");
    }

    #[test]
    fn a_path_that_is_longer_than_a_line_is_broken_and_stays_one_word() {
        let path = "/var/lib/kubelet";
        let arguments = format!("{path} '{path}'");
        assert_eq!(pasted(&arguments), [path, path]);

        let wrapped = command_within(16, 4, &arguments);
        assert!(wrapped.lines().all(|line| line.len() <= 16), "{wrapped}");
    }
}
