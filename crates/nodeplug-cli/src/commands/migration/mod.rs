mod route;
mod status;
mod translate;

use std::process::ExitCode;

use kube::Client;
use nodeplug_kube::migration::{Controller, InTreePlugin, Stage};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Show how far each plugin is migrated, and which pods are at risk
    Status(status::Args),
    /// Say whether a volume goes in-tree or through CSI on a node
    Route(route::Args),
    /// Translate manifests between in-tree and CSI
    Translate(translate::Args),
}

pub(crate) async fn run(command: Command) -> anyhow::Result<ExitCode> {
    match command {
        Command::Status(args) => status::run(args).await,
        Command::Route(args) => route::run(args).await,
        Command::Translate(args) => translate::run(&args),
    }
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Controller settings")]
struct ControllerArgs {
    /// Take the defaults of this release, such as 1.25 [default: the API server's]
    #[arg(long, value_name = "VERSION", value_parser = crate::flags::cluster::minor_release)]
    controller_version: Option<u32>,
    /// Plugins whose migration is off in the controller
    #[arg(long, value_name = "PLUGINS", value_delimiter = ',')]
    off: Vec<InTreePlugin>,
    /// Plugins for which each node decides
    #[arg(long, value_name = "PLUGINS", value_delimiter = ',')]
    on: Vec<InTreePlugin>,
    /// Plugins that go through CSI on every node
    #[arg(long, value_name = "PLUGINS", value_delimiter = ',')]
    complete: Vec<InTreePlugin>,
}

impl ControllerArgs {
    async fn resolve(&self, client: &Client) -> anyhow::Result<Controller> {
        let mut controller = Controller::of_release(match self.controller_version {
            Some(minor) => minor,
            None => crate::flags::cluster::server_release(client).await?,
        });
        let mut named = std::collections::HashMap::new();
        for (plugins, stage) in [
            (&self.off, Stage::Off),
            (&self.on, Stage::On),
            (&self.complete, Stage::Complete),
        ] {
            for &plugin in plugins {
                let conflict = named
                    .insert(plugin, stage)
                    .is_some_and(|earlier| earlier != stage);
                anyhow::ensure!(
                    !conflict,
                    crate::terminal::exit::CouldNotLook(format!(
                        "give {plugin} only one of --off, --on and --complete"
                    ))
                );
                controller = controller.with(plugin, stage);
            }
        }
        Ok(controller)
    }
}
