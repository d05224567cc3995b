//! `nodeplug migration status`: shows the migration state of each plugin, and which pods are at
//! risk.

mod render;

use std::process::ExitCode;

use anyhow::ensure;
use nodeplug_ops::migration::{Report, Upgrade};
use nodeplug_ops::survey::{self, Survey};

use super::controller::ControllerArgs;
use crate::flags::cluster::{ClusterArgs, minor_version, to_inconclusive};
use crate::terminal::exit::InconclusiveError;
use crate::terminal::output::Output;
use crate::terminal::spinner;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// Also list what would break in this release, such as 1.31, and what to install first
    #[arg(long, value_name = "VERSION", value_parser = minor_version)]
    upgrade_to: Option<u32>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    access: ClusterArgs,
    #[command(flatten)]
    controller: ControllerArgs,
}

pub(crate) async fn run(args: Args) -> anyhow::Result<ExitCode> {
    let client = args.access.connect().await?;
    let survey = async {
        let progress = spinner::start_object_counter();
        let survey = Survey::collect(&client, &progress).await;
        survey.map_err(to_inconclusive)
    };
    let (controller, survey) = tokio::try_join!(args.controller.resolve(&client), survey)?;

    let mut report = Report::new(&controller, &survey);
    if let Some(target) = args.upgrade_to {
        let current = controller.release();
        ensure!(
            target >= current,
            InconclusiveError(format!(
                "the cluster is at 1.{current}, so 1.{target} is not an upgrade"
            ))
        );
        let classes = survey::list_provisioners(&client)
            .await
            .map_err(to_inconclusive)?;
        report.upgrade = Some(Upgrade::new(target, &survey, &classes));
    }
    args.output.print(&report, render::report)?;

    if report.has_risks()
        || report
            .upgrade
            .as_ref()
            .is_some_and(Upgrade::breaks_anything)
    {
        Ok(ExitCode::FAILURE)
    } else {
        Ok(ExitCode::SUCCESS)
    }
}
