//! `nodeplug check`: its flags, its text and its exit status. The cases are in
//! `nodeplug_diagnose::check`.

use std::process::ExitCode;

use anyhow::Context;
use nodeplug_diagnose::ErrorKind;
use nodeplug_diagnose::check::{Case, Check, Report, Verdict};
use nodeplug_wire::text::with_causes;
use tempfile::TempDir;
use tokio::signal::unix::{SignalKind, signal};

use crate::flags::root::RootArgs;
use crate::root::RootLock;
use crate::terminal::exit::CouldNotLook;
use crate::terminal::output::{BAD, GOOD, Output, QUIET, WARN, paint, paragraph};

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The root is a temporary directory unless --root-dir is given.\n\nExample: nodeplug check -- my-plugin --plugin-directory {root}/device-plugins"
)]
pub(crate) struct Args {
    /// How long the plugin may take to start, and to do what it must
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    timeout: humantime::Duration,
    #[command(flatten)]
    output: Output,
    /// The plugin's command line, in which {root} stands for the kubelet's root
    #[arg(last = true, required = true, value_name = "COMMAND")]
    command: Vec<String>,
}

pub(crate) async fn run(args: Args, mut dirs: RootArgs) -> anyhow::Result<ExitCode> {
    let interrupt = listen_for_interrupts()?;

    let temporary = TempDir::with_prefix("check")
        .context(CouldNotLook("cannot make a temporary directory".into()))?;
    if dirs.root_dir.is_none() {
        dirs.root_dir = Some(temporary.path().to_owned());
    }
    let root = dirs.resolve()?;
    let _lock = RootLock::acquire(&root)?;

    let root_text = root.path().to_string_lossy();
    let command = args
        .command
        .iter()
        .map(|arg| arg.replace("{root}", &root_text));
    let check = Check::new(root.path(), command)
        .device_plugin_dir(&root.device_plugins)
        .timeout(*args.timeout);

    let report = check.run(interrupt).await.map_err(with_exit_status)?;
    args.output.print(&report, render)?;

    if report.has_failure() {
        Ok(ExitCode::FAILURE)
    } else {
        Ok(ExitCode::SUCCESS)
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

fn render(report: &Report) -> String {
    let mut text = String::new();
    if let (Some(plugin_type), Some(name)) = (report.plugin_type(), report.plugin_name()) {
        text += &format!("{plugin_type} {name}\n\n");
    }
    for case in report.cases() {
        text += &render_case(case);
    }

    if !report.output().is_empty() {
        text += "\nIts last output:\n";
        for line in report.output() {
            text += &format!("  {line}\n");
        }
    }

    let passed = count(report, Verdict::Pass);
    let warned = count(report, Verdict::Warn);
    let failed = count(report, Verdict::Fail);
    text += &format!("\n{passed} passed, {warned} warned, {failed} failed.\n");
    text
}

fn render_case(case: &Case) -> String {
    let verdict = match case.verdict() {
        Verdict::Pass => paint(GOOD, "pass"),
        Verdict::Warn => paint(WARN, "warn"),
        _ => paint(BAD, "FAIL"),
    };
    let mut text = paragraph(&format!("{verdict} {:<16}", case.name()), case.seen());

    if case.verdict() != Verdict::Pass {
        // This is as wide as the verdict and the name together, so that the two texts line up.
        let label = format!("{:>21}", "why: ");
        text += &paragraph(&paint(QUIET, &label), case.why());
    }
    text
}

fn count(report: &Report, verdict: Verdict) -> usize {
    let cases = report.cases().iter();
    cases.filter(|case| case.verdict() == verdict).count()
}
