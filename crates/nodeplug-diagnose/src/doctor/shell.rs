//! Others' text in a command that the user will paste into a shell.

use std::fmt::Display;

/// `text` as one word, whatever is in it.
pub(crate) fn quote(text: impl Display) -> String {
    let text = text.to_string();
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_./:=,@".contains(c);
    if !text.is_empty() && text.chars().all(is_plain) {
        return text;
    }
    format!("'{}'", text.replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::quote;

    #[test]
    fn a_name_needs_no_quotes() {
        assert_eq!(quote("example.com/a-1=b"), "example.com/a-1=b");
    }

    #[test]
    fn a_shell_reads_any_text_back_as_it_was() {
        for text in ["", "a b", "it's", "$(id)`id`", "a;b|c", "~", "*", "\\\"!"] {
            let script = format!("printf '[%s]' {}", quote(text));
            let output = Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, format!("[{text}]").as_bytes());
        }
    }
}
