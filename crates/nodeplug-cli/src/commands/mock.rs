use std::process::ExitCode;

use crate::mocks::Mock;
use crate::root::Root;

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    mock: Mock,
    /// The socket's file name. Give a second instance of one name another [default: from its name]
    #[arg(long, global = true, value_name = "NAME")]
    socket: Option<String>,
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    let mock = args.mock.prepare(&root, args.socket)?;
    let mut statuses = mock.status();
    tokio::spawn(async move {
        while let Some(status) = statuses.next().await {
            tracing::info!("{status}");
        }
    });
    mock.serve(crate::signals::termination()?).await?;
    Ok(ExitCode::SUCCESS)
}
