//! Flexvolume against real shell scripts.
#![allow(clippy::unwrap_used, clippy::panic, reason = "tests")]

mod calls;
mod prober;

use std::path::{Path, PathBuf};
use std::process::Command;

const SUCCESS: &str = r#"echo '{"status":"Success"}'"#;

/// Another process writes the file. Written from here, it could be held open by a fork of another test.
fn write(path: &Path, mode: &str, content: &str) -> PathBuf {
    let script = r#"mkdir -p "${1%/*}" && printf %s "$3" >"$1" && chmod "$2" "$1""#;
    assert!(
        Command::new("sh")
            .args(["-c", script, "sh"])
            .arg(path)
            .args([mode, content])
            .status()
            .unwrap()
            .success()
    );
    path.to_owned()
}

fn read(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}
