//! The plugins of `run --with-samples`.

use clap::Parser;
use nodeplug_util::text::with_causes;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use super::flex;
use super::mock::Mock;
use crate::root::Root;

/// A mock's defaults are the defaults of its flags, so a sample is built by parsing a subcommand
/// with no flags.
#[derive(Parser)]
struct Sample {
    #[command(subcommand)]
    mock: Mock,
}

/// Starts one task for each type of mock. Each task serves its mock until `shutdown`, and removes
/// the mock's files before it ends.
pub(crate) async fn start_samples(
    root: &Root,
    shutdown: &CancellationToken,
) -> anyhow::Result<JoinSet<()>> {
    let mut samples = JoinSet::new();
    for kind in ["csi", "device", "dra"] {
        let Sample { mock } = Sample::try_parse_from(["mock", kind])?;
        let socket = format!("sample-{kind}.sock");
        let server = mock
            .prepare(root, Some(socket), shutdown.clone())
            .await?
            .server;
        samples.spawn(async move {
            if let Err(error) = server.await {
                tracing::warn!("the {kind} sample has stopped: {}", with_causes(&error));
            }
        });
    }

    let dir = root.volume_plugin_dir.clone();
    samples.spawn(flex::keep_installed(dir, shutdown.clone()));
    Ok(samples)
}
