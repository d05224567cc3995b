//! `nodeplug check`: runs it, and gives its exit status. The cases are in
//! `nodeplug_diagnose::check`.

mod flags;
mod junit;
mod render;

use std::process::ExitCode;

use anyhow::Context;
pub(crate) use flags::Args;
use nodeplug_diagnose::ErrorKind;
use nodeplug_diagnose::check::TempRoot;
use nodeplug_wire::text::with_causes;
use tokio::signal::unix::{SignalKind, signal};

use crate::flags::root::RootArgs;
use crate::root::RootLock;
use crate::terminal::exit::CouldNotLook;

pub(crate) async fn run(args: Args, mut dirs: RootArgs) -> anyhow::Result<ExitCode> {
    let interrupt = listen_for_interrupts()?;

    let temporary =
        TempRoot::new().context(CouldNotLook("cannot make a temporary directory".into()))?;
    if dirs.root_dir.is_none() {
        dirs.root_dir = Some(temporary.path().to_owned());
    }
    let root = dirs.resolve()?;
    let _lock = RootLock::acquire(&root)?;

    let check = args.check_in(&root).await?;
    // A report from an earlier run must not stand for one that ends with no verdict.
    if let Some(file) = &args.junit {
        junit::write(file, String::new()).await?;
    }
    let report = check.run(interrupt).await.map_err(with_exit_status)?;

    args.output.print(&report, render::report)?;
    if let Some(file) = &args.junit {
        junit::write(file, junit::xml_of(&report)?).await?;
    }

    if report.is_success() {
        Ok(ExitCode::SUCCESS)
    } else {
        Ok(ExitCode::FAILURE)
    }
}

/// Takes over the signals that would end this program and leave the plugin running, such as that
/// of a terminal which closes. The future completes at the first of them.
fn listen_for_interrupts() -> anyhow::Result<impl Future<Output = ()>> {
    let termination = nodeplug_wire::signals::termination()?;
    let mut hangup = signal(SignalKind::hangup())?;
    let mut quit = signal(SignalKind::quit())?;

    Ok(async move {
        tokio::select! {
            () = termination.cancelled() => {}
            _ = hangup.recv() => {}
            _ = quit.recv() => {}
        }
    })
}

fn with_exit_status(error: nodeplug_diagnose::Error) -> anyhow::Error {
    match error.kind() {
        ErrorKind::CannotStart | ErrorKind::Interrupted => CouldNotLook(with_causes(&error)).into(),
        _ => error.into(),
    }
}
