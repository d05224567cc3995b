//! Sample plugins, laid out on disk as real ones are.

mod csi;
mod device;
mod dra;
mod flex;

use std::fs;
use std::path::PathBuf;

use anyhow::Context;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use nodeplug_sdk::{DeviceRegistration, Registration, StatusStream};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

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

/// A mock that starts to serve when its future is polled.
pub(crate) type Prepared = (
    StatusStream,
    BoxFuture<'static, Result<(), nodeplug_sdk::Error>>,
);

impl Mock {
    pub(crate) fn prepare(
        self,
        root: &Root,
        socket: Option<String>,
        shutdown: CancellationToken,
    ) -> anyhow::Result<Prepared> {
        let make = |dir: PathBuf| {
            fs::create_dir_all(&dir)
                .with_context(|| format!("cannot make {}", dir.display()))
                .map(|()| dir)
        };
        let (Self::Csi(csi::Driver { name, .. })
        | Self::Device(device::Plugin { name, .. })
        | Self::Dra(dra::Driver { name })) = &self;
        let (name, stem) = (name.clone(), name.replace('/', "_"));
        let endpoint_name = socket.clone().unwrap_or_else(|| format!("{stem}.sock"));
        let endpoint = root.plugins().join(&endpoint_name);
        let (registration, routes) = match self {
            Self::Device(plugin) if plugin.kubelet_socket => {
                let registration =
                    DeviceRegistration::new(&name, plugin).socket_name(endpoint_name);
                return Ok((
                    registration.status(),
                    registration
                        .run(
                            make(root.device_plugins.clone())?,
                            shutdown.cancelled_owned(),
                        )
                        .boxed(),
                ));
            }
            Self::Csi(driver) => (Registration::csi(&name, &endpoint), driver.routes()),
            Self::Device(plugin) => (Registration::device(&name, &endpoint), plugin.routes()),
            Self::Dra(driver) => (Registration::dra(&name, &endpoint), driver.routes()),
        };
        let registration =
            registration.socket_name(socket.unwrap_or_else(|| format!("{stem}-reg.sock")));
        let (status, registry, _) = (
            registration.status(),
            make(root.registry())?,
            make(root.plugins())?,
        );
        let serving = async move {
            // The endpoint comes first and leaves last.
            let unregistered = CancellationToken::new();
            let registered = registration
                .run(registry, shutdown.cancelled())
                .map(|result| {
                    unregistered.cancel();
                    Ok(result)
                });
            tokio::try_join!(biased; nodeplug_sdk::serve(endpoint, routes, unregistered.cancelled()), registered)?.1
        };
        Ok((status, serving.boxed()))
    }
}

/// Serves one mock of each type, with its default settings, until `shutdown`.
pub(crate) fn start_samples(
    root: &Root,
    shutdown: &CancellationToken,
) -> anyhow::Result<JoinSet<()>> {
    #[derive(clap::Parser)]
    struct Sample {
        #[command(subcommand)]
        mock: Mock,
    }
    let mut samples = JoinSet::new();
    for kind in ["csi", "device", "dra"] {
        let sample = <Sample as clap::Parser>::try_parse_from(["mock", kind])?;
        let (_, serving) =
            sample
                .mock
                .prepare(root, Some(format!("sample-{kind}.sock")), shutdown.clone())?;
        samples.spawn(async move {
            if let Err(error) = serving.await {
                tracing::warn!(
                    "the {kind} sample has stopped: {}",
                    nodeplug_wire::text::with_causes(&error)
                );
            }
        });
    }
    samples.spawn(flex::keep_installed(
        root.volume_plugins.clone(),
        shutdown.clone(),
    ));
    Ok(samples)
}
