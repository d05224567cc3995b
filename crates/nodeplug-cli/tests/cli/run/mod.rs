//! `nodeplug run`, except for its behaviour in a cluster.

mod config;
mod descriptors;
mod hangs;
mod logs;
mod monitoring;
mod other_users;
mod ownership;
mod samples;
