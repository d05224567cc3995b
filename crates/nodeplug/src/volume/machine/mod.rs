//! The steps of one volume, as a state machine with no I/O and no clock.
//!
//! ```text
//!          Create          Attach           Stage           Publish (for each owner)
//!   gone ─────────▶ ready ────────▶ attached ──────▶ staged ────────▶ published
//!        ◀─────────       ◀────────          ◀──────        ◀────────
//!          Delete          Detach           Unstage         Unpublish
//! ```
//!
//! A request changes what is wanted (`requests`), and `events` change what is known. The caller then asks for the next [`Step`] to a
//! [`Goal`] (`steps`), takes it, and reports how it went (`answers`), until there is none.
//!
//! These rules make a crash or a failed call harmless:
//!
//! 1. No call is made until the saved record allows that it has happened. A mount saves all three
//!    of its calls at once, and so waits for the disk only once before them. A teardown goes on
//!    if the record cannot be saved, since it may be what frees the disk. The record then claims
//!    more than is there, which the next host finds out from the kernel.
//! 2. Every call that was sent may have had its effect, whatever its answer. It is repeated on the
//!    way up, and undone on the way down. CSI makes both safe.
//! 3. Nothing counts as done again once its reverse may have been sent.

mod answers;
mod events;
#[cfg(test)]
mod model_driver;
mod requests;
#[cfg(test)]
mod simulation;
mod state;
mod steps;
#[cfg(test)]
mod tests;

pub(super) use answers::{Failure, Reply};
pub(super) use events::RequiredSteps;
pub(super) use requests::Refusal;
pub(super) use state::{
    Attached, Expanding, Mount, MountKind, Origin, Phase, Progress, Side, Staged, Unsaved, Volume,
};
pub(super) use steps::{Call, Goal, Step};
