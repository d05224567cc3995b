//! Prints an error, and chooses the exit status for it.

use nodeplug_util::text::with_causes;

use super::output::{self, ERROR, StdoutClosedError, paint};

const SUCCESS: u8 = 0;
/// The command found a problem, or an operation failed.
const FAILURE: u8 = 1;
/// The command could not determine a result. clap uses the same status for usage errors.
const INCONCLUSIVE: u8 = 2;

/// An error that kept the command from determining a result, such as a usage error or a host that
/// is not running.
///
/// The exit status is 2 instead of 1 if a command returns this error, or attaches it as context
/// anywhere in an error's chain.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct InconclusiveError(pub(crate) String);

/// Prints the error, and returns its exit status.
pub(crate) fn report_error(error: &anyhow::Error) -> u8 {
    if error.is::<StdoutClosedError>() {
        return SUCCESS;
    }

    let label = paint(ERROR.bold(), "error:");
    output::print_to_stderr(&format!("{label} {}", with_causes(error.as_ref())));
    if error.is::<InconclusiveError>() {
        INCONCLUSIVE
    } else {
        FAILURE
    }
}
