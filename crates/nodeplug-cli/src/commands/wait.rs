//! `nodeplug wait`: waits until a plugin is registered with the running host.

use std::process::ExitCode;
use std::time::Duration;

use anyhow::{anyhow, bail};
use tokio::time::{sleep, timeout};

use crate::control::status::{PluginRow, Status};
use crate::control::{CONNECT_RETRY_PERIOD, Client};
use crate::root::Root;
use crate::terminal::exit::InconclusiveError;

/// The minimum timeout, so that even `--timeout 0` has time to check the status once.
const MIN_TIMEOUT: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The plugin's name
    name: String,
    /// Match only a plugin of this type, such as CSIPlugin
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// How long to wait, including for the host to start
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    timeout: humantime::Duration,
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    let mut waiter = Waiter {
        args: &args,
        root: &root,
        failure: anyhow!(InconclusiveError("the host did not respond".into())),
    };

    let deadline = MIN_TIMEOUT.max(*args.timeout);
    if timeout(deadline, waiter.wait_until_registered())
        .await
        .is_err()
    {
        let summary = format!("{} is not registered after {}", args.name, args.timeout);
        return Err(waiter.failure.context(summary));
    }
    Ok(ExitCode::SUCCESS)
}

struct Waiter<'a> {
    args: &'a Args,
    root: &'a Root,
    /// The latest reason why the plugin is not registered yet. At the deadline it becomes the
    /// command's error, and so determines the exit status.
    failure: anyhow::Error,
}

impl Waiter<'_> {
    /// Waits until the plugin is registered, and reconnects if the host has not started yet or
    /// restarts.
    async fn wait_until_registered(&mut self) {
        while let Err(error) = self.watch_host().await {
            self.failure = error;
            sleep(CONNECT_RETRY_PERIOD).await;
        }
    }

    /// Returns once the plugin is registered, and fails if the host is absent or stops.
    async fn watch_host(&mut self) -> anyhow::Result<()> {
        let client = Client::connect(self.root).await?;
        let mut statuses = client.watch_status().await?;
        let mut last_error = None;
        loop {
            let status = statuses.next().await?;
            match check_registered(self.args, &status, &mut last_error) {
                Ok(()) => return Ok(()),
                Err(failure) => self.failure = failure,
            }
        }
    }
}

/// Succeeds if any instance of the plugin is registered, and otherwise returns the reason.
///
/// The status shows no error while one of the host's retries is in progress, and omits the plugin
/// while the plugin recreates its socket. `last_error` therefore remembers the error of the last
/// registration attempt.
fn check_registered(
    args: &Args,
    status: &Status,
    last_error: &mut Option<String>,
) -> anyhow::Result<()> {
    let instances: Vec<_> = status
        .plugins
        .iter()
        .filter(|plugin| matches_name_and_type(args, plugin))
        .collect();
    if instances.iter().any(|plugin| plugin.state == "registered") {
        return Ok(());
    }

    let Some(plugin) = instances.first() else {
        match last_error {
            Some(error) => bail!("its socket was removed, and its last attempt failed: {error}"),
            None => bail!("no plugin has that name; `nodeplug status` lists the plugins"),
        }
    };
    if plugin.error.is_some() {
        last_error.clone_from(&plugin.error);
    }
    let reason = last_error
        .as_deref()
        .unwrap_or("the handshake is in progress");
    bail!("it is {}: {reason}", plugin.state)
}

fn matches_name_and_type(args: &Args, plugin: &PluginRow) -> bool {
    let type_matches = args.kind.is_none() || plugin.kind == args.kind;
    type_matches && plugin.name.as_ref() == Some(&args.name)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn status_with_plugins(plugins: Value) -> Status {
        serde_json::from_value(json!({"plugins": plugins, "warnings": [], "synced": true})).unwrap()
    }

    #[test]
    fn the_error_of_a_refused_plugin_is_reported_after_its_socket_is_removed() {
        let args = Args {
            name: "a_b".into(),
            kind: None,
            timeout: Duration::ZERO.into(),
        };
        let refused_status = status_with_plugins(json!([{
            "name": "a_b", "path": "a_b.sock", "versions": [], "since": "",
            "state": "failed", "active": false, "error": "a bad name",
        }]));
        let mut last_error = None;
        check_registered(&args, &refused_status, &mut last_error).unwrap_err();

        let failure =
            check_registered(&args, &status_with_plugins(json!([])), &mut last_error).unwrap_err();

        assert_eq!(
            failure.to_string(),
            "its socket was removed, and its last attempt failed: a bad name"
        );
    }
}
