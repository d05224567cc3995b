//! What the state machine does when it finds itself in a state that should be impossible.

use crate::model::Generation;

/// Reports a bug in the state machine. The host logs it and carries on, and a test fails.
#[track_caller]
pub(super) fn broken_invariant(id: Generation, what: &str) {
    let location = std::panic::Location::caller();
    tracing::error!(generation = id, %location, "a bug in the lifecycle: {what}");
    #[cfg(test)]
    fail_the_test(id, what);
}

#[cfg(test)]
#[track_caller]
fn fail_the_test(id: Generation, what: &str) {
    panic!("generation {id}: {what}");
}
