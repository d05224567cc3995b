//! Quotes untrusted text for use in a command that the user will paste into a shell.

pub(crate) use nodeplug_wire::text::shell_quote as quote;
