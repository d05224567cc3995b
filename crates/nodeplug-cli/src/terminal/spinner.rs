//! Shows the progress of a slow command on standard error.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::output;

/// Shows the steps that a request is waiting for. A terminal gets one line with the elapsed time,
/// which is cleared when this value is dropped. Anything else gets a line for each new step.
pub(crate) struct Progress {
    spinner: ProgressBar,
    steps: Vec<String>,
}

impl Progress {
    /// Starts the clock, and shows nothing yet.
    pub(crate) fn start() -> Self {
        Self {
            spinner: new_spinner("{spinner} {elapsed} {msg}"),
            steps: Vec::new(),
        }
    }

    pub(crate) fn show(&mut self, steps: Vec<String>) {
        if self.spinner.is_hidden() {
            for step in steps.iter().filter(|step| !self.steps.contains(step)) {
                output::print_to_stderr(step);
            }
        } else {
            self.spinner.set_message(steps.join("; "));
            self.spinner.tick();
        }
        self.steps = steps;
    }
}

/// Returns a function that adds to a count of the objects read. The count is shown on standard
/// error if that is a terminal, and is cleared when the function is dropped.
pub(crate) fn start_object_counter() -> impl Fn(usize) + Send + Sync + 'static {
    let spinner = new_spinner("{spinner} read {human_pos} objects");
    move |count| spinner.inc(count as u64)
}

fn new_spinner(template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_spinner());
    ProgressBar::new_spinner()
        .with_style(style)
        .with_finish(ProgressFinish::AndClear)
}
