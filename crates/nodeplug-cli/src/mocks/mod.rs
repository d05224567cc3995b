//! Sample plugins, laid out on disk as real ones are.

mod csi;
mod device;
mod dra;
mod flex;

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use nodeplug_sdk::{Listener, Registration, StatusStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;

use crate::root::Root;

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Mock {
    /// A CSI driver that has no volumes
    Csi(csi::Driver),
    /// A device plugin with made-up devices
    Device(device::Plugin),
    /// A DRA driver that prepares any claim
    Dra(dra::Driver),
}

pub(crate) struct Prepared {
    registration: Registration,
    registry: PathBuf,
    endpoint: PathBuf,
    routes: Routes,
}

impl Mock {
    pub(crate) fn prepare(self, root: &Root, socket: Option<String>) -> anyhow::Result<Prepared> {
        let name = match &self {
            Self::Csi(driver) => driver.name.clone(),
            Self::Device(plugin) => plugin.name.clone(),
            Self::Dra(driver) => driver.name.clone(),
        };
        let stem = name.replace('/', "_");
        let endpoint = root.plugins().join(socket.as_ref().map_or_else(|| format!("{stem}.sock"), Clone::clone));
        let (registration, routes) = match self {
            Self::Csi(driver) => (Registration::csi(&name, &endpoint), driver.routes()),
            Self::Device(plugin) => (Registration::device(&name, &endpoint), plugin.routes()),
            Self::Dra(driver) => (Registration::dra(&name, &endpoint), driver.routes()),
        };
        for dir in [root.registry(), root.plugins()] {
            fs::create_dir_all(&dir).with_context(|| format!("cannot make {}", dir.display()))?;
        }
        let registration = registration.socket_name(socket.unwrap_or_else(|| format!("{stem}-reg.sock")));
        Ok(Prepared { registration, registry: root.registry(), endpoint, routes })
    }
}

impl Prepared {
    pub(crate) fn status(&self) -> StatusStream {
        self.registration.status()
    }

    pub(crate) async fn serve(self, shutdown: CancellationToken) -> anyhow::Result<()> {
        let listener = Listener::bind(&self.endpoint)?;
        let endpoint = listener.file();
        let result = tokio::select! {
            never = listener.serve(self.routes) => match never {},
            result = self.registration.run(&self.registry, shutdown.cancelled()) => result,
        };
        endpoint.remove().context("cannot remove the endpoint")?;
        Ok(result?)
    }
}

/// Serves one mock of each type, with its default settings, until `shutdown`.
pub(crate) fn start_samples(root: &Root, shutdown: &CancellationToken) -> anyhow::Result<JoinSet<()>> {
    #[derive(clap::Parser)]
    struct Sample {
        #[command(subcommand)]
        mock: Mock,
    }
    let mut samples = JoinSet::new();
    for kind in ["csi", "device", "dra"] {
        let sample = <Sample as clap::Parser>::try_parse_from(["mock", kind])?;
        let serving = sample.mock.prepare(root, Some(format!("sample-{kind}.sock")))?.serve(shutdown.clone());
        samples.spawn(async move {
            if let Err(error) = serving.await {
                tracing::warn!("the {kind} sample has stopped: {error:#}");
            }
        });
    }
    samples.spawn(flex::keep_installed(root.volume_plugins.clone(), shutdown.clone()));
    Ok(samples)
}
