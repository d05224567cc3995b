//! Sample plugins, for `nodeplug mock` and `nodeplug run --with-samples`.

mod csi;
mod device;
mod dra;
mod flex;
mod mock;
mod samples;

pub(crate) use mock::Mock;
pub(crate) use samples::start_samples;
