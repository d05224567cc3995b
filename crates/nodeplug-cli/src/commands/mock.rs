//! `nodeplug mock`: serves one sample plugin, and logs its registration status.

use std::process::ExitCode;

use crate::mocks::Mock;
use crate::root::Root;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    mock: Mock,
    /// The socket's file name. Each instance of a plugin needs its own file name [default: derived
    /// from the plugin's name]
    #[arg(long, global = true, value_name = "NAME")]
    socket: Option<String>,
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    let shutdown = nodeplug_util::signals::termination_token()?;
    let mock = args.mock.prepare(&root, args.socket, shutdown).await?;

    if let Some(mut statuses) = mock.statuses {
        // This task ends when the stream ends or the runtime shuts down.
        tokio::spawn(async move {
            while let Some(status) = statuses.next().await {
                tracing::info!("{status}");
            }
        });
    }
    mock.server.await?;
    Ok(ExitCode::SUCCESS)
}
