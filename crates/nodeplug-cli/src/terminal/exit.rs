//! How an error is printed, and which exit status it gives.

use nodeplug_wire::text::with_causes;

use super::output::{self, BAD, StdoutClosed, paint};

const SUCCESS: u8 = 0;
/// The answer is negative, or an operation failed.
const FAILURE: u8 = 1;
/// The question is still open. clap gives the same status for wrong usage.
const COULD_NOT_LOOK: u8 = 2;

/// An error after which the question is still open, such as wrong usage or an absent host.
///
/// As an error, or as a context anywhere in one, it gives the exit status 2 in place of 1.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct CouldNotLook(pub(crate) String);

/// Prints the error, and returns its exit status.
pub(crate) fn report(error: &anyhow::Error) -> u8 {
    if error.is::<StdoutClosed>() {
        return SUCCESS;
    }

    let label = paint(BAD.bold(), "error:");
    output::note(&format!("{label} {}", with_causes(error.as_ref())));
    if error.is::<CouldNotLook>() {
        COULD_NOT_LOOK
    } else {
        FAILURE
    }
}
