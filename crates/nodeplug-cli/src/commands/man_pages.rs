//! `nodeplug man-pages`: writes the manual pages that `scripts/package` puts in the Debian package.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Context;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// An existing directory
    dir: PathBuf,
}

/// `program` is the definition of the whole command line.
pub(crate) fn run(args: &Args, program: clap::Command) -> anyhow::Result<ExitCode> {
    clap_mangen::generate_to(program, &args.dir)
        .with_context(|| format!("cannot write to {}", args.dir.display()))?;
    Ok(ExitCode::SUCCESS)
}
