//! `nodeplug completions`: prints a shell completion script.

use std::process::ExitCode;

use crate::terminal::output;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    shell: clap_complete::Shell,
}

/// `program` is the definition of the whole command line.
pub(crate) fn run(args: &Args, mut program: clap::Command) -> anyhow::Result<ExitCode> {
    // clap_complete panics if a write fails, so write to a buffer instead of standard output.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut program, "nodeplug", &mut script);
    output::print(&String::from_utf8_lossy(&script))?;
    Ok(ExitCode::SUCCESS)
}
