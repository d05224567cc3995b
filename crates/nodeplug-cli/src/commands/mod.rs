//! One module for each command. Each defines its flags, calls the libraries and prints the result.

pub(crate) mod check;
pub(crate) mod completions;
pub(crate) mod device;
pub(crate) mod doctor;
pub(crate) mod dra;
pub(crate) mod flex;
mod host_client;
pub(crate) mod man_pages;
pub(crate) mod migration;
pub(crate) mod mock;
pub(crate) mod run;
pub(crate) mod snapshot;
pub(crate) mod status;
pub(crate) mod untaint;
pub(crate) mod volume;
pub(crate) mod wait;
