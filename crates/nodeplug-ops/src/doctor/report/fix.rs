//! The fix of a finding.

use nodeplug_util::text::printable;
use serde::ser::SerializeMap;
use serde::{Serialize, Serializer};

/// What to do about a finding.
#[derive(Debug, Clone)]
pub struct Fix {
    /// A description of what to do. It ends with a colon if there is a command.
    pub advice: String,
    /// A shell command that carries out the advice. Every name in it is quoted.
    pub command: Option<String>,
}

impl Fix {
    /// Creates a fix that has a command.
    pub(crate) fn with_command(advice: impl AsRef<str>, command: impl Into<String>) -> Self {
        let mut fix = Self::from(advice);
        fix.set_command(command.into());
        fix
    }

    pub(super) fn set_command(&mut self, command: String) {
        // Omit a command that `printable` would escape or truncate, because that would change what
        // the command does.
        if printable(&command) == command {
            self.command = Some(command);
        }
    }

    /// Adds `flags` to each call of `kubectl` or `nodeplug doctor` in the command.
    pub(super) fn add_kubectl_flags(&mut self, flags: &str) {
        let Some(command) = &self.command else {
            return;
        };
        let stages = command.split(" | ").map(|stage| {
            let program = ["kubectl", "nodeplug doctor"]
                .into_iter()
                .find(|program| stage.starts_with(program));
            match program {
                Some(program) => format!("{program}{flags}{}", &stage[program.len()..]),
                None => stage.to_owned(),
            }
        });
        self.set_command(Vec::from_iter(stages).join(" | "));
    }
}

impl<T: AsRef<str>> From<T> for Fix {
    fn from(advice: T) -> Self {
        Self {
            advice: printable(advice.as_ref()),
            command: None,
        }
    }
}

/// In JSON, `fix` contains the advice followed by the command, so a consumer can show it without
/// reading the `command` key.
impl Serialize for Fix {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        match &self.command {
            Some(command) => {
                map.serialize_entry("fix", &format!("{} {command}", self.advice))?;
                map.serialize_entry("command", command)?;
            }
            None => map.serialize_entry("fix", &self.advice)?,
        }
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::doctor::report::Finding;

    #[test]
    fn in_json_the_fix_is_the_advice_and_then_the_command() {
        let finding = Finding::error("a", "b", "c", Fix::with_command("Run:", "rm a"));
        let expected = json!({
            "code": "a", "severity": "error", "subject": "b", "message": "c",
            "fix": "Run: rm a", "command": "rm a",
        });
        assert_eq!(json!(finding), expected);
    }

    #[test]
    fn an_unprintable_command_is_omitted() {
        assert_eq!(Fix::with_command("Run:", "rm 'a\nb'").command, None);
    }

    #[test]
    fn flags_are_added_to_every_kubectl_in_a_pipeline() {
        let mut fix = Fix::with_command("Run:", "kubectl get a | sed b | kubectl replace");
        fix.add_kubectl_flags(" --context c");
        assert_eq!(
            fix.command.unwrap(),
            "kubectl --context c get a | sed b | kubectl --context c replace"
        );
    }
}
