//! The sample Flexvolume driver, which is the script `flex-driver` beside this file.

use std::fs;
use std::path::PathBuf;

use nodeplug::flex::Executable;
use tokio_util::sync::CancellationToken;

const NAME: &str = "example.com/bind";
const SCRIPT: &[u8] = include_bytes!("flex-driver");

/// Keeps the sample driver installed in `dir` until `shutdown`.
///
/// A driver of the same name that somebody else wrote is neither replaced nor removed.
pub(super) async fn keep_installed(dir: PathBuf, shutdown: CancellationToken) {
    // Only a name that is not valid fails here.
    let Ok(driver) = Executable::new(dir, NAME) else {
        return;
    };
    if !driver.path().exists()
        && let Err(error) = driver.install(SCRIPT)
    {
        tracing::warn!("the Flexvolume sample is not there: {error}");
        return;
    }

    shutdown.cancelled().await;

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
