//! Quotes untrusted text for use in a command that the user will paste into a shell.

pub(crate) use nodeplug_util::text::shell_quote as quote;
