//! Wraps the text of a report to the width of the terminal.

use crate::terminal::output::{paragraph_with_width, terminal_width};

/// The width when the output does not go to a terminal. It may go to a file or a pod's log, and
/// later be pasted into a ticket.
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
    paragraph_with_width(width(), label, text)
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
    for segment in split_into_segments(command) {
        if let Some(ending) = ending {
            if line.len() + 1 + segment.text.len() + CONTINUATION.len() > width {
                text += &format!("{line}{ending}\n");
                line = " ".repeat(indent + 2);
            } else {
                line.push(' ');
            }
        }

        let room = width.saturating_sub(line.len() + CONTINUATION.len());
        match segment.last_fitting_break(room) {
            // Do not indent the next line, because the indent would split the word.
            Some(BreakPoint { offset, quote }) => {
                let (head, tail) = segment.text.split_at(offset);
                text += &format!("{line}{head}{quote}\\\n");
                line = format!("{quote}{tail}");
            }
            None => line += segment.text,
        }
        ending = Some(if segment.ends_in_json {
            ""
        } else {
            CONTINUATION
        });
    }
    format!("{text}{line}\n")
}

/// A part of a command, up to a space at which a line may end.
struct Segment<'a> {
    text: &'a str,
    /// Whether the segment ends inside quoted JSON. A backslash would be literal there, and none is
    /// needed, because JSON treats a line break as white space.
    ends_in_json: bool,
    /// The places where the segment can be broken: one before each slash.
    break_points: Vec<BreakPoint>,
}

/// A place at which a word that is longer than a line can be broken.
#[derive(Clone, Copy)]
struct BreakPoint {
    offset: usize,
    /// The quote that must be closed before the break and reopened after it, if any.
    quote: &'static str,
}

impl Segment<'_> {
    /// Returns the last break point that fits in `room`. Returns `None` if the whole segment fits,
    /// or if no break point does.
    fn last_fitting_break(&self, room: usize) -> Option<BreakPoint> {
        if self.text.len() <= room {
            return None;
        }
        self.break_points
            .iter()
            .copied()
            .rfind(|point| point.offset <= room)
    }
}

/// The quoting context of a character in a command.
#[derive(Clone, Copy, PartialEq)]
enum Quoting {
    Unquoted,
    Quoted,
    /// Inside quotes that contain JSON, such as a patch.
    Json,
    JsonString,
}

fn split_into_segments(command: &str) -> Vec<Segment<'_>> {
    let mut segments = Vec::new();
    let mut start = 0;
    let mut break_points = Vec::new();
    let mut quoting = Quoting::Unquoted;
    let mut characters = command.char_indices();
    while let Some((index, character)) = characters.next() {
        match (quoting, character) {
            (Quoting::Unquoted | Quoting::Json, ' ') => {
                segments.push(Segment {
                    text: &command[start..index],
                    ends_in_json: quoting == Quoting::Json,
                    break_points: std::mem::take(&mut break_points),
                });
                start = index + 1;
            }
            (Quoting::Unquoted | Quoting::JsonString, '\\') => {
                characters.next();
            }
            (Quoting::Unquoted, '\'') => {
                let is_patch = command[..index].ends_with(" -p ");
                quoting = if is_patch {
                    Quoting::Json
                } else {
                    Quoting::Quoted
                };
            }
            (_, '\'') => quoting = Quoting::Unquoted,
            (_, '/') => break_points.push(BreakPoint {
                offset: index - start,
                quote: if quoting == Quoting::Unquoted {
                    ""
                } else {
                    "'"
                },
            }),
            (Quoting::Json, '"') => quoting = Quoting::JsonString,
            (Quoting::JsonString, '"') => quoting = Quoting::Json,
            _ => {}
        }
    }
    segments.push(Segment {
        text: &command[start..],
        ends_in_json: false,
        break_points,
    });
    segments
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use serde_json::{Value, json};

    use super::command_within;

    /// Wraps `arguments` to a narrow width, and returns the arguments that a shell parses from the
    /// result.
    fn wrap_and_parse_in_shell(arguments: &str) -> Vec<String> {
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
        assert_eq!(
            wrap_and_parse_in_shell(r"a 'b c' 'd'\''s e' f"),
            ["a", "b c", "d's e", "f"]
        );
    }

    #[test]
    fn a_wrapped_patch_is_the_same_json() {
        let arguments = wrap_and_parse_in_shell(r#"-p '{"a": "b \" c", "d": [1, 2]}' e"#);

        assert!(arguments[1].contains('\n'));
        let patch: Value = serde_json::from_str(&arguments[1]).unwrap();
        assert_eq!(patch, json!({"a": "b \" c", "d": [1, 2]}));
        assert_eq!(arguments[2], "e");
    }

    #[test]
    fn a_path_that_is_longer_than_a_line_is_broken_and_stays_one_word() {
        let path = "/var/lib/kubelet";
        let arguments = format!("{path} '{path}'");
        assert_eq!(wrap_and_parse_in_shell(&arguments), [path, path]);

        let wrapped = command_within(16, 4, &arguments);
        assert!(wrapped.lines().all(|line| line.len() <= 16), "{wrapped}");
    }
}
