//! The process's limit on open files.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Enough for two connections to each of 10,000 plugins, plus the process's other open files.
const DESIRED_LIMIT: u64 = 24_000;

/// Raises the soft limit to [`DESIRED_LIMIT`], or to the hard limit if that is lower.
pub(crate) fn raise_limit() {
    // In both fields, `None` means that there is no limit.
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = DESIRED_LIMIT.min(maximum.unwrap_or(u64::MAX));
    if current.unwrap_or(u64::MAX) >= wanted {
        return;
    }

    let raised = Rlimit {
        current: Some(wanted),
        maximum,
    };
    if let Err(error) = setrlimit(Resource::Nofile, raised) {
        tracing::warn!(
            "cannot raise the limit on open files to {wanted}, \
             so some plugins may have to wait: {error}"
        );
    }
}
