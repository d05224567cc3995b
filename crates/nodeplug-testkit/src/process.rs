//! A child process that never outlives its test.

use std::fs;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::NamedTempFile;

use crate::wait::eventually;

/// The number of log lines that are printed when the test fails.
const LINES_SHOWN: usize = 40;

/// A running program whose output is written to a file.
///
/// Dropping this value kills the program. If the test is failing, the end of the log is printed
/// too.
///
/// ```
/// use std::process::Command;
///
/// use nodeplug_testkit::Process;
///
/// let mut process = Process::spawn(Command::new("echo").arg("ready"));
/// process.wait_for_log("ready");
/// assert_eq!(process.wait(), Some(0));
/// ```
pub struct Process {
    child: Child,
    log: NamedTempFile,
}

impl Process {
    /// Starts the command, with nothing on its standard input.
    pub fn spawn(command: &mut Command) -> Self {
        Self::spawn_with_stdin(command, Stdio::null())
    }

    /// Starts the command with this standard input.
    pub fn spawn_with_stdin(command: &mut Command, stdin: impl Into<Stdio>) -> Self {
        // Use a file, because a pipe that nobody reads would fill up and block the program.
        let log = NamedTempFile::new().unwrap();
        command
            .stdin(stdin)
            .stdout(log.as_file().try_clone().unwrap())
            .stderr(log.as_file().try_clone().unwrap());
        match command.spawn() {
            Ok(child) => Self { child, log },
            Err(error) => panic!("cannot start {command:?}: {error}"),
        }
    }

    /// Returns the process ID.
    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Returns the standard output and standard error so far.
    pub fn log(&self) -> String {
        String::from_utf8_lossy(&fs::read(self.log.path()).unwrap()).into()
    }

    /// Waits until `text` is anywhere in the log.
    #[track_caller]
    pub fn wait_for_log(&self, text: &str) {
        eventually(&format!("the log has {text:?}"), || {
            self.log().contains(text)
        });
    }

    /// Sends a signal, and does not wait for its effect.
    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Returns whether the process is still running.
    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    /// Waits for the process to exit. Returns the exit code, or `None` if a signal killed it.
    #[track_caller]
    pub fn wait(&mut self) -> Option<i32> {
        eventually("the process ends", || !self.is_running());
        self.child.wait().unwrap().code()
    }

    /// Sends SIGTERM, and then waits as [`Self::wait`] does.
    #[track_caller]
    pub fn terminate(&mut self) -> Option<i32> {
        self.signal(Signal::TERM);
        self.wait()
    }

    /// Sends SIGKILL, and waits for the process to exit.
    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if std::thread::panicking() {
            let log = self.log();
            let lines: Vec<_> = log.lines().collect();
            let tail = &lines[lines.len().saturating_sub(LINES_SHOWN)..];
            eprintln!("--- process {}:\n{}", self.id(), tail.join("\n"));
        }
    }
}
