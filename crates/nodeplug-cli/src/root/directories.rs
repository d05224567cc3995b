//! Creates a directory without blocking the runtime.

use std::path::Path;

use anyhow::Context;
use nodeplug_util::disk;

#[expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]
pub(crate) async fn create_dir(dir: &Path) -> anyhow::Result<()> {
    let owned = dir.to_owned();
    let result = disk::run(dir, move || disk::create_dir_all(&owned)).await;
    result
        .flatten()
        .with_context(|| format!("cannot create {}", dir.display()))
}
