//! The parts of `nodeplug run` around the host itself.

pub(crate) mod agent;
pub(crate) mod descriptors;
pub(crate) mod metrics;
