use std::process::ExitCode;
use std::time::Duration;

use anyhow::anyhow;

use crate::control::{Client, Status};
use crate::root::Root;
use crate::terminal::exit::CouldNotLook;

const RECONNECT_DELAY: Duration = Duration::from_millis(20);
/// Even `--timeout 0` takes one look.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The plugin's name
    name: String,
    /// Only a plugin of this type, such as CSIPlugin
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// How long to wait, for the host to start too
    #[arg(long, value_name = "DURATION", default_value = "30s")]
    timeout: humantime::Duration,
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    let mut obstacle = anyhow!(CouldNotLook("the host gave no answer".into()));
    let registered = async {
        while let Err(error) = follow(&args, &root, &mut obstacle).await {
            obstacle = error;
            tokio::time::sleep(RECONNECT_DELAY).await;
        }
    };
    match tokio::time::timeout(SHORTEST_WAIT.max(*args.timeout), registered).await {
        Ok(()) => Ok(ExitCode::SUCCESS),
        Err(_) => Err(obstacle.context(format!(
            "{} is not registered after {}",
            args.name, args.timeout
        ))),
    }
}

async fn follow(args: &Args, root: &Root, obstacle: &mut anyhow::Error) -> anyhow::Result<()> {
    let mut watch = Client::connect(root).await?.watch().await?;
    while let Some(found) = find_obstacle(args, &watch.next().await?) {
        *obstacle = found;
    }
    Ok(())
}

fn find_obstacle(args: &Args, status: &Status) -> Option<anyhow::Error> {
    let named = status
        .plugins
        .iter()
        .filter(|plugin| plugin.name.as_ref() == Some(&args.name));
    let mut instances = named.filter(|plugin| args.kind.is_none() || plugin.kind == args.kind);
    if instances.clone().any(|plugin| plugin.state == "registered") {
        return None;
    }
    Some(match instances.next() {
        Some(plugin) => {
            anyhow!(
                "it is {}: {}",
                plugin.state,
                plugin
                    .error
                    .as_deref()
                    .unwrap_or("the handshake is running")
            )
        }
        None => anyhow!("no plugin has that name; `nodeplug status` lists what is there"),
    })
}
