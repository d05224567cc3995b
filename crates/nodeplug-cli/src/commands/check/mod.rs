//! `nodeplug check`: runs the check, prints the report and chooses the exit status. The cases
//! themselves are in `nodeplug_check`.

mod flags;
mod junit;
mod render;

use std::process::ExitCode;
use std::time::Duration;

use anyhow::Context;
pub(crate) use flags::Args;
use nodeplug_check::{Check, ErrorKind};
use nodeplug_util::disk;
use nodeplug_util::text::with_causes;

use crate::flags::root::RootArgs;
use crate::root::{Root, RootLock};
use crate::terminal::exit::InconclusiveError;
use crate::terminal::interrupts;

/// How long to wait for the root directory's lock. Locking takes longer only if the directory is on
/// a hung mount.
const LOCK_DEADLINE: Duration = Duration::from_secs(10);

pub(crate) async fn run(args: Args, dirs: RootArgs) -> anyhow::Result<ExitCode> {
    let interrupt = interrupts::listen()?;
    // Empty the JUnit file first. Otherwise, if this run ends without a verdict, CI would read the
    // report of an earlier run.
    if let Some(file) = &args.junit {
        junit::write(file, String::new()).await?;
    }

    // A temporary root needs no lock, because no other process knows its path.
    let _lock;
    let mut check = Check::in_temporary_root(&args.command);
    if dirs.root_dir.is_some() {
        let root = dirs.resolve()?;
        _lock = lock(&root).await?;
        check = Check::new(root.path(), &args.command).device_plugin_dir(&root.device_plugin_dir);
    } else if let Some(dir) = dirs.device_plugin_dir {
        check = check.device_plugin_dir(dir);
    }

    let check = args.configure(check).await?;
    let report = check.run(interrupt).await.map_err(to_exit_error)?;

    args.output.print(&report, render::report)?;
    if let Some(file) = &args.junit {
        junit::write(file, junit::to_xml(&report)?).await?;
    }

    if report.is_success() {
        Ok(ExitCode::SUCCESS)
    } else {
        Ok(ExitCode::FAILURE)
    }
}

async fn lock(root: &Root) -> anyhow::Result<RootLock> {
    let owned_root = root.clone();
    let locking = disk::run_within(LOCK_DEADLINE, root.path(), move || {
        RootLock::acquire(&owned_root)
    });
    let error_context = || InconclusiveError(format!("cannot use {}", root.path().display()));
    locking.await.with_context(error_context)?
}

fn to_exit_error(error: nodeplug_check::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::InUse => error.into(),
        _ => InconclusiveError(with_causes(&error)).into(),
    }
}
