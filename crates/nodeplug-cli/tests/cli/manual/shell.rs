//! A shell that a test types commands into, as a reader of the docs would.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, fs};

use nodeplug_testkit::isolation::repository_root;
use rustix::process::{Pid, Signal, kill_process_group};
use tempfile::TempDir;

use crate::fixture::NODEPLUG;

/// Longer than the longest timeout of any command in the docs.
const COMMAND_TIMEOUT: Duration = Duration::from_secs(240);

/// A bash process that starts in the repository. Dropping it kills every process that it started.
pub(super) struct Shell {
    bash: Child,
    /// Receives one line with the exit status of each command.
    statuses: mpsc::Receiver<String>,
    /// Contains one file with the output of each command.
    output_dir: TempDir,
    command_count: usize,
}

impl Shell {
    /// Starts a shell with `nodeplug` and `programs` on its `PATH`.
    pub(super) fn spawn(programs: &[&Path]) -> Self {
        let programs = programs.iter().copied().chain([Path::new(NODEPLUG)]);
        let mut dirs: Vec<PathBuf> = programs.map(|path| path.parent().unwrap().into()).collect();
        dirs.extend(env::split_paths(&env::var_os("PATH").unwrap()));

        let mut bash = Command::new("bash")
            .current_dir(repository_root())
            .env("PATH", env::join_paths(dirs).unwrap())
            .env_remove("NODEPLUG_ROOT_DIR")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()
            .unwrap();

        let lines = BufReader::new(bash.stdout.take().unwrap()).lines();
        let (sender, statuses) = mpsc::channel();
        std::thread::spawn(move || {
            lines
                .map_while(Result::ok)
                .try_for_each(|line| sender.send(line))
        });
        Self {
            statuses,
            bash,
            output_dir: TempDir::new().unwrap(),
            command_count: 0,
        }
    }

    /// Runs a command, and returns its exit status and its combined output.
    pub(super) fn run(&mut self, command: &str) -> (i32, String) {
        self.command_count += 1;
        let output_file = self.output_dir.path().join(self.command_count.to_string());
        // The subshell restores `$?` to the exit status of the previous command.
        let script = format!(
            "(exit ${{status:-0}}); {{ {command}\n}} >{output_file:?} 2>&1 </dev/null; \
             status=$?; echo $status\n"
        );
        let input = self.bash.stdin.as_mut().unwrap();
        input.write_all(script.as_bytes()).unwrap();

        let Ok(status) = self.statuses.recv_timeout(COMMAND_TIMEOUT) else {
            panic!("the command timed out: {command}");
        };
        let printed = fs::read_to_string(output_file).unwrap();
        (status.parse().unwrap(), printed)
    }
}

impl Drop for Shell {
    fn drop(&mut self) {
        kill_process_group(Pid::from_child(&self.bash), Signal::KILL).unwrap();
        self.bash.wait().unwrap();
    }
}
