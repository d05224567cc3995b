use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Two connections for each of 10,000 plugins, and room for the rest.
const DESCRIPTORS: u64 = 24_000;

pub(crate) fn raise_limit() {
    let limit = getrlimit(Resource::Nofile);
    let wanted = limit
        .maximum
        .map_or(DESCRIPTORS, |maximum| maximum.min(DESCRIPTORS));
    if limit.current.is_some_and(|current| current < wanted)
        && let Err(error) = setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(wanted),
                ..limit
            },
        )
    {
        tracing::warn!(
            "cannot raise the limit on open files to {wanted}, so some plugins may have to wait: {error}"
        );
    }
}
