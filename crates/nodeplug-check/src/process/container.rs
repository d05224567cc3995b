//! Controls a plugin that runs in a container. Signals are sent through the engine, because a
//! signal to the engine's client process may not reach the container.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use tokio::process::Command;
use tokio::time::timeout;

const ENGINES: [&str; 3] = ["podman", "docker", "nerdctl"];
/// The long options of `run` that take no value.
const BOOLEAN_FLAGS: [&str; 22] = [
    "--detach",
    "--disable-content-trust",
    "--env-host",
    "--http-proxy",
    "--init",
    "--interactive",
    "--no-healthcheck",
    "--no-hostname",
    "--no-hosts",
    "--oom-kill-disable",
    "--passwd",
    "--privileged",
    "--publish-all",
    "--quiet",
    "--read-only",
    "--read-only-tmpfs",
    "--replace",
    "--rm",
    "--rmi",
    "--sig-proxy",
    "--tls-verify",
    "--tty",
];
/// The short options of `run` that take no value. They can be combined, as in `-dit`.
const SHORT_BOOLEAN_FLAGS: [char; 5] = ['d', 'i', 't', 'q', 'P'];
const ENGINE_DEADLINE: Duration = Duration::from_secs(30);

/// Returns whether a command line is `podman run …`, or the equivalent for another engine.
pub(crate) fn runs_container(command: &[String]) -> bool {
    let [program, subcommand, ..] = command else {
        return false;
    };
    let name = Path::new(program).file_name().unwrap_or_default();
    subcommand == "run" && ENGINES.iter().any(|&engine| name == engine)
}

/// Removes the engine's `--name` and `--detach` options. With `--detach`, the command would exit
/// while the plugin is still running. Flags after the image name belong to the plugin, and are
/// kept.
fn remove_name_and_detach(command: &mut Vec<String>) {
    let mut index = 2;
    while let Some(option) = command.get(index).filter(|word| word.starts_with('-')) {
        // `BOOLEAN_FLAGS` may be incomplete. So if the next word looks like an option, do not treat
        // it as this option's value.
        let has_value =
            takes_next_word(option) && command.get(index + 1).is_some_and(|next| !is_option(next));
        let end = index + 1 + usize::from(has_value);

        let name = option.split('=').next().unwrap_or_default();
        if matches!(name, "--name" | "--detach" | "-d") {
            command.drain(index..end);
        } else {
            command[index] = without_short_detach(option);
            index = end;
        }
    }
}

/// Returns whether a word is an option, as opposed to a value such as `-1`.
fn is_option(word: &str) -> bool {
    let name = word.trim_start_matches('-');
    word.starts_with('-') && name.starts_with(char::is_alphabetic)
}

/// Returns whether the option's value is in the next word, as for `--volume`, `-v` and `-itv`.
fn takes_next_word(option: &str) -> bool {
    if option.starts_with("--") {
        return !option.contains('=') && !BOOLEAN_FLAGS.contains(&option);
    }
    let (_, rest) = split_short_boolean_flags(option);
    rest.len() == 1
}

/// Removes the `d` from combined short options such as `-dit`. Other options are unchanged.
fn without_short_detach(option: &str) -> String {
    let (flags, rest) = split_short_boolean_flags(option);
    flags.replace('d', "") + rest
}

/// Splits `-ditv/a:/b` into its leading boolean flags `-dit`, and the rest `v/a:/b`.
fn split_short_boolean_flags(option: &str) -> (&str, &str) {
    let letters = option.strip_prefix('-').unwrap_or(option);
    let rest = letters.trim_start_matches(SHORT_BOOLEAN_FLAGS);
    option.split_at(option.len() - rest.len())
}

/// A container with a name that we generated. Dropping it asks the engine to remove the container,
/// without waiting.
pub(super) struct Container {
    engine: String,
    name: String,
    is_removed: bool,
}

impl Container {
    /// Adds a unique container name to `command`, which must [run a container](runs_container).
    pub(super) fn assign_name(command: &mut Vec<String>) -> Self {
        let name = format!("nodeplug-check-{:016x}", fastrand::u64(..));
        // Replace the user's `--name`, because two instances cannot share a container name.
        remove_name_and_detach(command);
        command.insert(2, format!("--name={name}"));
        Self {
            engine: command[0].clone(),
            name,
            is_removed: false,
        }
    }

    /// Sends a signal through the engine, and returns whether that succeeded. Sending fails if the
    /// container has not started yet.
    pub(super) async fn signal(&self, signal: Signal) -> bool {
        let number = signal.as_raw().to_string();
        self.run_engine(&["kill", "--signal", &number]).await
    }

    pub(super) async fn remove(&mut self) {
        // Ignore the result: the command fails if the engine has already removed the container.
        self.run_engine(&["rm", "--force"]).await;
        self.is_removed = true;
    }

    async fn run_engine(&self, arguments: &[&str]) -> bool {
        let status = timeout(ENGINE_DEADLINE, self.command(arguments).status()).await;
        matches!(status, Ok(Ok(status)) if status.success())
    }

    fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(&self.engine);
        command.args(arguments).arg(&self.name);
        command
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        // Use a separate process group, so that a second Ctrl-C does not interrupt the cleanup.
        command.process_group(0);
        command
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        if !self.is_removed {
            let _ = self.command(&["rm", "--force"]).into_std().spawn();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn words(line: &str) -> Vec<String> {
        line.split(' ').map(String::from).collect()
    }

    #[test]
    fn only_an_engine_run_command_counts_as_a_container() {
        assert!(runs_container(&words("/usr/bin/podman run image")));
        assert!(!runs_container(&words("podman exec name")));
        assert!(!runs_container(&words("cargo run")));
    }

    #[test]
    fn the_engine_name_flag_is_replaced_and_the_plugin_name_flag_is_kept() {
        for (line, expected) in [
            (
                "podman run --rm --name a image",
                "podman run NAME --rm image",
            ),
            (
                "podman run -d -v a:b --name=a image",
                "podman run NAME -v a:b image",
            ),
            (
                "podman run image --name a",
                "podman run NAME image --name a",
            ),
        ] {
            let mut command = words(line);
            let mut container = Container::assign_name(&mut command);
            container.is_removed = true;

            let option = format!("--name={}", container.name);
            assert_eq!(command.join(" "), expected.replace("NAME", &option));
        }
    }

    #[test]
    fn every_spelling_of_detach_is_removed() {
        for (options, expected) in [
            ("-dit image -d", "-it image -d"),
            ("-itd --name a image", "-it image"),
            ("-dv a:b -d image", "-v a:b image"),
            ("-v/dev:/dev --detach=true image", "-v/dev:/dev image"),
            ("--new-switch -d image", "--new-switch image"),
            ("--pids-limit -1 -d image", "--pids-limit -1 image"),
            ("--no-hosts image --name a", "--no-hosts image --name a"),
        ] {
            let mut command = words(&format!("podman run {options}"));

            remove_name_and_detach(&mut command);

            assert_eq!(command[2..].join(" "), expected);
        }
    }
}
