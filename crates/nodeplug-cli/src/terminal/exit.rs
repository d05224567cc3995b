//! Prints an error, and chooses the exit status for it.

use nodeplug_util::text::with_causes;

use super::output::{self, BAD, StdoutClosed, paint};

const SUCCESS: u8 = 0;
/// The answer is negative, or an operation failed.
const FAILURE: u8 = 1;
/// The command could not determine an answer. clap uses the same status for usage errors.
const INCONCLUSIVE: u8 = 2;

/// An error that kept the command from determining an answer, such as a usage error or a host that
/// is not running.
///
/// If this is the error, or a context anywhere in its chain, the exit status is 2 instead of 1.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Inconclusive(pub(crate) String);

/// Prints the error, and returns its exit status.
pub(crate) fn report(error: &anyhow::Error) -> u8 {
    if error.is::<StdoutClosed>() {
        return SUCCESS;
    }

    let label = paint(BAD.bold(), "error:");
    output::note(&format!("{label} {}", with_causes(error.as_ref())));
    if error.is::<Inconclusive>() {
        INCONCLUSIVE
    } else {
        FAILURE
    }
}
