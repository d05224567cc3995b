//! The processes that `doctor` inspects, as read from `/proc`.

pub(crate) use nodeplug_util::procfs::{Listener, Process};
