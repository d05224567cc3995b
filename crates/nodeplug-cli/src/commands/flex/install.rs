//! `nodeplug flex install`: installs a driver in the plugin directory, and prints its path.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;
use nodeplug_util::disk;
use nodeplug_util::text::printable;

use super::driver::DriverName;
use crate::input;
use crate::root::Root;
use crate::terminal::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    driver: DriverName,
    /// The executable, or - for standard input
    file: PathBuf,
}

#[expect(
    clippy::disallowed_methods,
    reason = "the command has no other work, and a signal still ends it"
)]
pub(super) fn run(args: &Args, root: &Root) -> anyhow::Result<ExitCode> {
    let driver = args.driver.locate(root)?;
    let content = input::open(&args.file).with_context(|| input::display_name(&args.file))?;
    driver
        .install(content)
        .with_context(|| format!("{} was not installed", args.file.display()))?;
    // Check the same paths that the host checks before each call: the executable and the two
    // directories above it.
    let mut paths = driver.path().ancestors().take(3);
    if let Err(error) = paths.try_for_each(disk::check_not_world_writable) {
        output::warn(&printable(&format!(
            "the host will not run this driver, because {error}"
        )));
    }

    output::print(&format!("{}\n", driver.path().display()))?;
    Ok(ExitCode::SUCCESS)
}
