//! Reports a state that the state machine should never reach.

use crate::model::Generation;

/// Reports a bug in the state machine. In production this logs an error and continues. In a test it
/// panics.
#[track_caller]
pub(super) fn report_broken_invariant(id: Generation, what: &str) {
    let location = std::panic::Location::caller();
    tracing::error!(generation = id, %location, "internal error in the lifecycle: {what}");
    #[cfg(test)]
    fail_the_test(id, what);
}

#[cfg(test)]
#[track_caller]
fn fail_the_test(id: Generation, what: &str) {
    panic!("generation {id}: {what}");
}
