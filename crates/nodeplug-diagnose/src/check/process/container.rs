//! A plugin in a container, which no signal to the engine's own process is sure to reach.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use rustix::process::Signal;
use tokio::process::Command;
use tokio::time::timeout;

const ENGINES: [&str; 3] = ["podman", "docker", "nerdctl"];
/// The usual options of `run` that take no value.
const SWITCHES: [&str; 12] = [
    "--rm",
    "--privileged",
    "--init",
    "--read-only",
    "--replace",
    "--interactive",
    "--tty",
    "--quiet",
    "-i",
    "-t",
    "-it",
    "-q",
];
const ENGINE_DEADLINE: Duration = Duration::from_secs(30);

/// Whether a command line is `podman run …`, or the same with another engine.
pub(crate) fn runs_container(command: &[String]) -> bool {
    let [program, subcommand, ..] = command else {
        return false;
    };
    let name = Path::new(program).file_name().unwrap_or_default();
    subcommand == "run" && ENGINES.iter().any(|&engine| name == engine)
}

/// Removes the engine's `--name`, and its `--detach`, with which the command would end before the
/// plugin. After the image, such flags are the plugin's own.
fn remove_options_of_ours(command: &mut Vec<String>) {
    let mut index = 2;
    while let Some(option) = command.get(index).filter(|word| word.starts_with('-')) {
        let is_detach = option == "-d" || option == "--detach";
        let is_one_word = is_detach || option.contains('=') || SWITCHES.contains(&option.as_str());
        let end = command.len().min(index + if is_one_word { 1 } else { 2 });
        if is_detach || option == "--name" || option.starts_with("--name=") {
            command.drain(index..end);
        } else {
            index = end;
        }
    }
}

/// A container that we have named. Dropping it has the engine remove it, but does not wait.
pub(super) struct Container {
    engine: String,
    name: String,
    is_removed: bool,
}

impl Container {
    /// Gives the container of `command` a new name. The command has to [run one](runs_container).
    pub(super) fn name_in(command: &mut Vec<String>) -> Self {
        let name = format!("nodeplug-check-{:016x}", fastrand::u64(..));
        // Two instances cannot have one name, so ours takes the place of the author's.
        remove_options_of_ours(command);
        command.insert(2, format!("--name={name}"));
        Self {
            engine: command[0].clone(),
            name,
            is_removed: false,
        }
    }

    /// Says whether the engine has sent it. It cannot before the container has started.
    pub(super) async fn signal(&self, signal: Signal) -> bool {
        let number = signal.as_raw().to_string();
        self.ask(&["kill", "--signal", &number]).await
    }

    pub(super) async fn remove(&mut self) {
        // This fails if the engine has removed it already.
        self.ask(&["rm", "--force"]).await;
        self.is_removed = true;
    }

    async fn ask(&self, arguments: &[&str]) -> bool {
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
        // A second Ctrl-C must not stop the clean-up of the first.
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
    fn only_an_engines_run_starts_a_container() {
        assert!(runs_container(&words("/usr/bin/podman run image")));
        assert!(!runs_container(&words("podman exec name")));
        assert!(!runs_container(&words("cargo run")));
    }

    #[test]
    fn the_engines_name_is_replaced_and_the_plugins_is_kept() {
        for (line, kept) in [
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
            let mut container = Container::name_in(&mut command);
            container.is_removed = true;

            let option = format!("--name={}", container.name);
            assert_eq!(command.join(" "), kept.replace("NAME", &option));
        }
    }
}
