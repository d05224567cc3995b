//! The program's output: results, errors with their exit status, and logs.

pub(crate) mod exit;
pub(crate) mod interrupts;
pub(crate) mod logging;
pub(crate) mod output;
pub(crate) mod spinner;
