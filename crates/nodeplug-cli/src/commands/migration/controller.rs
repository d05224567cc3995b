//! The flags that specify the attach/detach controller's migration settings, which the API server
//! does not expose.

use std::collections::HashMap;

use anyhow::bail;
use nodeplug_kube::api::Client;
use nodeplug_kube::migration::{Controller, InTreePlugin, Stage};

use crate::flags::cluster::{minor_version, to_inconclusive};
use crate::terminal::exit::InconclusiveError;

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Controller settings")]
pub(super) struct ControllerArgs {
    /// Use the defaults of this Kubernetes release, such as 1.25 [default: the API server's
    /// version]
    #[arg(long, value_name = "VERSION", value_parser = minor_version)]
    controller_version: Option<u32>,
    /// Plugins whose migration is off in the controller
    #[arg(long, value_name = "PLUGINS", value_delimiter = ',')]
    off: Vec<InTreePlugin>,
    /// Plugins whose migration is on, so that each node's CSINode decides whether it uses CSI
    #[arg(long, value_name = "PLUGINS", value_delimiter = ',')]
    on: Vec<InTreePlugin>,
    /// Plugins whose migration is complete, so that every node uses CSI
    #[arg(long, value_name = "PLUGINS", value_delimiter = ',')]
    complete: Vec<InTreePlugin>,
}

impl ControllerArgs {
    /// Returns the defaults of the release, with the overrides from the flags applied.
    pub(super) async fn resolve(&self, client: &Client) -> anyhow::Result<Controller> {
        let minor = match self.controller_version {
            Some(minor) => minor,
            None => client
                .server_minor_version()
                .await
                .map_err(to_inconclusive)?,
        };
        let mut controller = Controller::for_release(minor);

        let flags = [
            (&self.off, Stage::Off),
            (&self.on, Stage::On),
            (&self.complete, Stage::Complete),
        ];
        let mut stage_by_plugin = HashMap::new();
        for (plugins, stage) in flags {
            for &plugin in plugins {
                let earlier = stage_by_plugin.insert(plugin, stage);
                if earlier.is_some() && earlier != Some(stage) {
                    bail!(InconclusiveError(format!(
                        "{plugin} can be in only one of --off, --on and --complete"
                    )));
                }
                controller = controller.with_stage(plugin, stage);
            }
        }
        Ok(controller)
    }
}
