//! Extracts the code blocks of a docs page, and checks that its commands print the output shown.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use nodeplug_testkit::isolation::repository_root;
use nodeplug_testkit::settles_within;
use regex::Regex;

use super::shell::Shell;

/// Read-only commands, whose output depends on work that earlier commands started in the background.
const READ_ONLY_COMMANDS: [&str; 7] = [
    "nodeplug status",
    "nodeplug doctor",
    "kubectl get pod ",
    "kubectl get csinode",
    "cat ",
    "ls ",
    "tail ",
];
/// How long a read-only command's output may take to settle. It covers the kubelet's back-offs.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(180);

/// Patterns for output that differs between runs.
const VARIABLE_OUTPUT_PATTERNS: [&str; 7] = [
    // A log timestamp.
    r"\d{4}-\d\d-\d\dT[\d:.]+Z",
    // A pod's UID.
    r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    // The suffix of a volume handle or of a CDI device name.
    r"-[0-9a-f]{12}\b",
    // The name of a DaemonSet's pod.
    r"csi-example-[a-z0-9]{5}\b",
    // The temporary root of `check`.
    r"\S*/check\w{6}/",
    // How long an object has been stuck.
    r", for \d+[ms], ",
    // An age, with its column's padding.
    r"(?m) +(\d+m)?\d+[ms]( {2,}|$)",
];

pub(super) struct Page {
    name: String,
    text: String,
}

/// One command of a `console` block, and its expected output.
#[derive(Debug, Default, PartialEq)]
struct Step {
    command: String,
    output: String,
}

impl Page {
    pub(super) fn read(name: &str) -> Self {
        Self {
            name: name.into(),
            text: fs::read_to_string(repository_root().join(name)).unwrap(),
        }
    }

    /// Returns the page with its text changed by `edit`.
    pub(super) fn map(mut self, edit: impl FnOnce(&str) -> String) -> Self {
        self.text = edit(&self.text);
        self
    }

    pub(super) fn text(&self) -> &str {
        &self.text
    }

    /// Returns the content of each fenced code block that is marked as `language`.
    pub(super) fn blocks(&self, language: &str) -> Vec<&str> {
        let opening = format!("```{language}\n");
        let after_openings = self.text.split(&opening).skip(1);
        after_openings
            .map(|rest| rest.split_once("```").unwrap().0)
            .collect()
    }

    /// Runs the page's commands in one shell, with `nodeplug` and `programs` on its `PATH`.
    pub(super) fn run_commands(&self, programs: &[&Path]) {
        let steps = parse_steps(&self.blocks("console").concat());
        assert!(!steps.is_empty(), "{} has no command", self.name);

        let mut shell = Shell::spawn(programs);
        for (index, step) in steps.iter().enumerate() {
            let status = self.run_step(&mut shell, step);
            let next = steps.get(index + 1);
            let is_status_shown = next.is_some_and(|next| next.command == "echo $?");
            assert!(status == 0 || is_status_shown, "{status}: {}", step.command);
        }
    }

    /// Runs one command, asserts that it prints the output shown, and returns its exit status.
    fn run_step(&self, shell: &mut Shell, step: &Step) -> i32 {
        let Step { command, output } = step;
        let matches = |printed: &str| mask_variable_output(printed) == mask_variable_output(output);
        let is_read_only = READ_ONLY_COMMANDS
            .iter()
            .any(|prefix| command.starts_with(prefix));
        let has_settled =
            !is_read_only || settles_within(SETTLE_TIMEOUT, || matches(&shell.run(command).1));

        let (status, printed) = shell.run(command);

        // The docs do not show the output of background commands.
        assert!(
            command.ends_with('&') || matches(&printed),
            "{} shows\n$ {command}\n{output}but it prints\n{printed}",
            self.name
        );
        assert!(has_settled, "the output of `{command}` keeps changing");
        status
    }
}

fn parse_steps(console: &str) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    for line in console.lines() {
        match (line.strip_prefix("$ "), steps.last_mut()) {
            (_, Some(step)) if continues_on_next_line(&step.command) => {
                step.command += &format!("\n{line}")
            }
            (Some(command), _) => steps.push(Step {
                command: command.into(),
                output: String::new(),
            }),
            (None, step) => step.unwrap().output += &format!("{line}\n"),
        }
    }
    steps
}

fn continues_on_next_line(command: &str) -> bool {
    command.ends_with('\\') || (command.contains("<<EOF") && !command.ends_with("\nEOF"))
}

fn mask_variable_output(text: &str) -> String {
    static PATTERN: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&VARIABLE_OUTPUT_PATTERNS.join("|")).unwrap());
    PATTERN.replace_all(text, "…").into_owned()
}

#[test]
fn only_what_varies_is_masked() {
    let row = "a  registered  1s   a.sock\n";
    assert_eq!(
        mask_variable_output(row),
        mask_variable_output("a  registered  2m3s  a.sock\n")
    );
    assert_ne!(
        mask_variable_output(row),
        mask_variable_output("a  pending  1s   a.sock\n")
    );
    assert_ne!(
        mask_variable_output("within 2s; it"),
        mask_variable_output("within 9s; it")
    );
}
