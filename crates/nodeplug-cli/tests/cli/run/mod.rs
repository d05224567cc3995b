//! `nodeplug run`, apart from what it does in a cluster.

mod descriptors;
mod monitoring;
mod ownership;
mod samples;
