//! A progress spinner for reading a large cluster.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// Returns a function that adds to a count of the objects read. The count is shown on standard
/// error if that is a terminal, and is cleared when the function is dropped.
pub(crate) fn start_object_counter() -> impl Fn(usize) + Send + Sync + 'static {
    let style = ProgressStyle::with_template("{spinner} read {human_pos} objects")
        .unwrap_or_else(|_| ProgressStyle::default_spinner());
    let spinner = ProgressBar::new_spinner()
        .with_style(style)
        .with_finish(ProgressFinish::AndClear);
    move |count| spinner.inc(count as u64)
}
