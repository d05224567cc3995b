//! Drivers that are shell scripts in a temporary directory.

use std::path::{Path, PathBuf};
use std::process::Command;

use nodeplug::flex::{Driver, Executable};
use tempfile::TempDir;

/// The shell command that answers `Success`.
pub(crate) const SUCCESS: &str = r#"echo '{"status":"Success"}'"#;

/// Writes a file from another process. If this process wrote it, a fork in another test could hold
/// the file open for writing, and the kernel would refuse to run it.
pub(crate) fn write_from_subprocess(path: &Path, mode: &str, content: &str) {
    let script = r#"mkdir -p "${1%/*}" && printf %s "$3" >"$1" && chmod "$2" "$1""#;
    let status = Command::new("sh")
        .args(["-c", script, "sh"])
        .arg(path)
        .args([mode, content])
        .status()
        .unwrap();
    assert!(status.success());
}

/// Returns a file's content, or an empty string if the file does not exist.
pub(crate) fn read_or_empty(path: impl AsRef<Path>) -> String {
    std::fs::read_to_string(path).unwrap_or_default()
}

/// One driver, in a plugin directory of its own.
pub(crate) struct TestDriver {
    dir: TempDir,
    pub(crate) executable: Executable,
}

impl TestDriver {
    /// A driver whose executable does not exist.
    pub(crate) fn missing() -> Self {
        let dir = TempDir::new().unwrap();
        let executable = Executable::new(dir.path(), "example.com/test").unwrap();
        Self { dir, executable }
    }

    pub(crate) fn with_file(mode: &str, content: &str) -> Self {
        let driver = Self::missing();
        write_from_subprocess(driver.executable.path(), mode, content);
        driver
    }

    /// A driver that runs `body` in its plugin directory, for every call but `init`.
    pub(crate) fn with_script(body: &str) -> Self {
        let driver = Self::missing();
        let dir = driver.dir.path();
        let script = format!("#!/bin/bash\ncd {dir:?}\n[ $1 != init ] || exec {SUCCESS}\n{body}");
        write_from_subprocess(driver.executable.path(), "755", &script);
        driver
    }

    pub(crate) async fn load(&self) -> Driver {
        Driver::load(self.executable.clone()).await.unwrap()
    }

    /// Returns a path in the driver's plugin directory.
    pub(crate) fn path(&self, relative: &str) -> PathBuf {
        self.dir.path().join(relative)
    }
}
