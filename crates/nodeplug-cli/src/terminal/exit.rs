//! Exit statuses: 1 for a negative answer or a failed operation, 2 when the command could not look.

use std::io::{self, Write};

use anstyle::AnsiColor;
use nodeplug_wire::text::with_causes;

/// Marks an error after which the question is still open.
#[derive(Debug)]
pub(crate) struct CouldNotLook(pub(crate) String);

impl std::fmt::Display for CouldNotLook {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for CouldNotLook {}

/// Prints the error, and returns its exit status.
pub(crate) fn report(error: &anyhow::Error) -> u8 {
    if error.is::<crate::terminal::output::ReaderLeft>() {
        return 0;
    }
    let red = AnsiColor::Red.on_default().bold();
    // With standard error closed there is nobody left to tell.
    let _: io::Result<()> = writeln!(
        anstream::stderr(),
        "{red}error:{red:#} {}",
        with_causes(error.as_ref())
    );
    if error.is::<CouldNotLook>() { 2 } else { 1 }
}
