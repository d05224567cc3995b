//! The sample Flexvolume driver, which is the script `flex-driver` next to this file.

use std::fs;
use std::path::PathBuf;

use nodeplug::flex::{Error, Executable};
use nodeplug_util::disk;
use tokio_util::sync::CancellationToken;

const NAME: &str = "example.com/bind";
const SCRIPT: &[u8] = include_bytes!("flex-driver");

/// Keeps the sample driver installed in `dir` until `shutdown`.
///
/// If a different driver is installed under the same name, it is neither replaced nor removed.
pub(super) async fn keep_installed(dir: PathBuf, shutdown: CancellationToken) {
    // This fails only for an invalid driver name, and `NAME` is valid.
    let Ok(driver) = Executable::new(dir, NAME) else {
        return;
    };
    let for_thread = driver.clone();
    let failure = match disk::run(driver.path(), move || install(&for_thread)).await {
        Ok(Ok(())) => None,
        Ok(Err(error)) => Some(error.to_string()),
        Err(error) => Some(error.to_string()),
    };
    if let Some(reason) = failure {
        tracing::warn!("the Flexvolume sample may be missing: {reason}");
    }

    shutdown.cancelled().await;

    let for_thread = driver.clone();
    let _ = disk::run(driver.path(), move || uninstall(&for_thread)).await;
}

#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn install(driver: &Executable) -> Result<(), Error> {
    if driver.path().exists() {
        return Ok(());
    }
    driver.install(SCRIPT)
}

#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
fn uninstall(driver: &Executable) {
    let content = fs::read(driver.path()).unwrap_or_default();
    if content != SCRIPT {
        return;
    }
    // A sample that cannot be removed does no harm.
    let _ = fs::remove_file(driver.path());
    if let Some(driver_dir) = driver.path().parent() {
        let _ = fs::remove_dir(driver_dir);
    }
}
