//! `nodeplug flex`: installs or calls a Flexvolume driver directly, without a running host.

mod call;
mod driver;
mod install;
mod signature;
mod volume;

use std::process::ExitCode;

use crate::root::Root;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Install or upgrade a driver atomically
    Install(install::Args),
    /// Make one call to a driver, without a running host
    Call(Box<call::Args>),
}

pub(crate) async fn run(command: Command, root: Root) -> anyhow::Result<ExitCode> {
    match command {
        Command::Install(args) => install::run(&args, &root),
        Command::Call(args) => call::run(&args, &root).await,
    }
}
