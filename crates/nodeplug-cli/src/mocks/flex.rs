use std::fs;
use std::path::PathBuf;

use nodeplug::flex::Executable;
use tokio_util::sync::CancellationToken;

const NAME: &str = "example.com/bind";
const SCRIPT: &[u8] = include_bytes!("flex-driver");

/// Keeps the sample driver installed until `shutdown`. A driver of the same name that somebody else wrote stays.
pub(super) async fn keep_installed(dir: PathBuf, shutdown: CancellationToken) {
    let Ok(driver) = Executable::new(dir, NAME) else {
        return;
    };
    if !driver.path().exists()
        && let Err(error) = driver.install(SCRIPT)
    {
        return tracing::warn!("the Flexvolume sample is not there: {error}");
    }
    shutdown.cancelled().await;
    if fs::read(driver.path()).is_ok_and(|content| content == SCRIPT) {
        // What cannot be removed is only a sample.
        let _ = (
            fs::remove_file(driver.path()),
            driver.path().parent().map(fs::remove_dir),
        );
    }
}
