//! A sign of life while a large cluster is read.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Gives a function that adds to a count of objects read, which shows on standard error if that is
/// a terminal. Dropping the function clears the count.
pub(crate) fn objects_read() -> impl Fn(usize) + Send + Sync + 'static {
    let style = ProgressStyle::with_template("{spinner} read {human_pos} objects")
        .unwrap_or_else(|_| ProgressStyle::default_spinner());
    let spinner = ProgressBar::new_spinner()
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    move |count| spinner.inc(count as u64)
}
