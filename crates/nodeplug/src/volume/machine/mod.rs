//! The lifecycle of one volume, as a state machine with no I/O and no clock.
//!
//! ```text
//!          Create          Attach           Stage           Publish (for each owner)
//!   gone ─────────▶ ready ────────▶ attached ──────▶ staged ────────▶ published
//!        ◀─────────       ◀────────          ◀──────        ◀────────
//!          Delete          Detach           Unstage         Unpublish
//! ```
//!
//! A request changes the desired state (`requests`), and an observation changes the known state
//! (`events`). [`drive`] then asks for the next step towards a [`Goal`] (`steps`), performs it, and
//! reports the result (`results`), until no step is left. Attach and stage are the *shared steps*,
//! because all owners of a volume share them.
//!
//! `mounting` decides what a mount request has to check, undo and repeat. Like `drive`, it reaches
//! the driver, the record and the kernel only through [`Effects`], so the simulation runs the same
//! code as a real host.
//!
//! These rules make a crash or a failed call harmless:
//!
//! 1. A call is sent only after the saved record says that the call may have happened. A mount
//!    records all three of its calls in one write, so it waits for the disk only once before it
//!    sends them. A teardown continues if the record cannot be saved, because the teardown may be
//!    what frees disk space. The record then lists more than exists, and after a restart the host
//!    corrects it from the kernel's mounts.
//! 2. Every call that was sent may have taken effect, whatever it returned. It is repeated during
//!    setup and undone during teardown. CSI calls are idempotent, so both are safe.
//! 3. A step no longer counts as done once its reverse call may have been sent.

mod effects;
mod events;
mod health;
#[cfg(test)]
mod model_driver;
mod mounting;
mod requests;
mod results;
#[cfg(test)]
mod simulation;
mod state;
mod steps;
#[cfg(test)]
mod tests;

pub(super) use effects::{Effects, change_desired_state, drive, with_background_retry_hint};
pub(super) use events::RequiredSteps;
pub(super) use health::Health;
pub(super) use mounting::{DesiredMount, mount, resume, unmount};
pub(super) use requests::StateError;
pub(super) use results::{Failure, Reply};
pub(super) use state::{
    AttachmentState, ExpansionService, ExpansionState, Mount, MountKind, Origin, Phase, Progress,
    StagingState, UnsavedChanges, Volume,
};
pub(super) use steps::{Call, Goal};
