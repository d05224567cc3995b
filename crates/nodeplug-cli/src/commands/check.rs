use std::process::ExitCode;

use anyhow::Context;
use nodeplug_diagnose::check::{self, Outcome, Report};
use tokio::signal::unix::{SignalKind, signal};

use crate::flags::root::RootArgs;
use crate::root::{Root, RootLock};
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
    let interrupted = nodeplug_wire::signals::termination()?;
    // Closing the terminal must not leave the plugin behind either.
    for kind in [SignalKind::hangup(), SignalKind::quit()] {
        let (mut signal, interrupted) = (signal(kind)?, interrupted.clone());
        tokio::spawn(async move { signal.recv().await.map(|()| interrupted.cancel()) });
    }
    let temporary = tempfile::TempDir::with_prefix("check")
        .context(CouldNotLook("cannot make a temporary directory".into()))?;
    dirs.root_dir
        .get_or_insert_with(|| temporary.path().to_owned());
    let root: Root = dirs.resolve()?;
    let _lock = RootLock::acquire(&root)?;
    let command = args
        .command
        .iter()
        .map(|arg| arg.replace("{root}", &root.path().to_string_lossy()))
        .collect();
    let root = check::Root {
        dir: root.path().into(),
        device_plugins: root.device_plugins,
    };
    let report = interrupted
        .run_until_cancelled(check::run(&root, command, *args.timeout))
        .await;
    check::end_strays().await;
    let report = report
        .context(CouldNotLook("interrupted".into()))?
        .map_err(keep_status)?;
    args.output.print(&report, render)?;
    Ok(ExitCode::from(u8::from(
        report.cases.iter().any(|case| case.result == Outcome::Fail),
    )))
}

pub(super) fn keep_status(error: anyhow::Error) -> anyhow::Error {
    if error.is::<nodeplug_diagnose::CouldNotLook>() || error.is::<nodeplug_kube::cluster::Error>()
    {
        return CouldNotLook(nodeplug_wire::text::with_causes(error.as_ref())).into();
    }
    error
}

fn render(report: &Report) -> String {
    let mut text = report
        .kind
        .as_ref()
        .zip(report.name.as_ref())
        .map(|(kind, name)| format!("{kind} {name}\n\n"))
        .unwrap_or_default();
    for case in &report.cases {
        let (style, word) = match case.result {
            Outcome::Pass => (GOOD, "pass"),
            Outcome::Warn => (WARN, "warn"),
            Outcome::Fail => (BAD, "FAIL"),
        };
        text += &paragraph(
            &format!("{} {:<16}", paint(style, word), case.name),
            &case.seen,
        );
        if case.result != Outcome::Pass {
            text += &paragraph(&paint(QUIET, &format!("{:>21}", "why: ")), case.why);
        }
    }
    if !report.output.is_empty() {
        text += &format!(
            "\nIts last output:\n{}",
            String::from_iter(report.output.iter().map(|line| format!("  {line}\n")))
        );
    }
    let [passed, warned, failed] = [Outcome::Pass, Outcome::Warn, Outcome::Fail].map(|result| {
        report
            .cases
            .iter()
            .filter(|case| case.result == result)
            .count()
    });
    format!("{text}\n{passed} passed, {warned} warned, {failed} failed.\n")
}
