//! Takes the root and sets up the host, on a thread of its own since any directory may hang.
#![expect(
    clippy::disallowed_methods,
    reason = "it runs on a thread for the disk"
)]

use std::time::Duration;

use anyhow::{Context, bail};
use nodeplug::{Host, csi, device, dra, volume};
use nodeplug_kube::Publisher;
use nodeplug_wire::disk;
use nodeplug_wire::text::printable;
use tokio::time::timeout;

use super::Settings;
use super::agent::Agent;
use super::cdi;
use crate::root::{Root, RootLock};

/// Long enough to read a large allocation file from a busy disk.
const DEADLINE: Duration = Duration::from_secs(30);

/// All that is ready to run.
pub(super) struct Started {
    pub(super) lock: RootLock,
    pub(super) host: Host,
    pub(super) agent: Agent,
    pub(super) publisher: Option<Publisher>,
}

pub(super) async fn start(
    root: &Root,
    settings: &Settings,
    publisher: Option<Publisher>,
) -> anyhow::Result<Started> {
    // These looks name the directory that hangs, and take 2 s to find it.
    for dir in [root.path(), &root.registry(), &root.device_plugins] {
        if let Err(error) = disk::metadata(dir).await
            && disk::is_hang(&error)
        {
            return Err(error).with_context(|| format!("cannot use {}", dir.display()));
        }
    }

    let (owned, settings) = (root.clone(), settings.clone());
    let setting_up = disk::spawn(move || set_up(&owned, &settings, publisher));
    let Ok(result) = timeout(DEADLINE, setting_up).await else {
        bail!(
            "a file in {} gave no answer within {DEADLINE:?}; look for a mount that hangs",
            root.path().display()
        );
    };
    result?
}

/// Gives each type of plugin its handler. The handler of a new type goes here.
fn set_up(
    root: &Root,
    settings: &Settings,
    publisher: Option<Publisher>,
) -> anyhow::Result<Started> {
    let lock = RootLock::acquire(root)?;
    let devices = device::Manager::open(root.allocations());
    let publisher = publisher.map(|publisher| publisher.devices(devices.clone()));
    let csi = match &publisher {
        Some(publisher) => publisher.csi_drivers(),
        None => csi::Drivers::new(),
    };
    let dra = dra::Drivers::new();

    let mut builder = Host::builder(root.registry())
        .device_plugin_dir(&root.device_plugins)
        .max_depth(settings.max_depth)
        .max_watches(settings.max_watches)
        .handler(device::PLUGIN_TYPE, devices.clone())
        .handler(dra::PLUGIN_TYPE, dra.clone());
    // In a cluster, a CSI driver counts as registered only once it is in the CSINode.
    builder = match &publisher {
        Some(publisher) => builder.handler(csi::PLUGIN_TYPE, publisher.csi_handler()),
        None => builder.handler(csi::PLUGIN_TYPE, csi.clone()),
    };
    if settings.legacy_plugins_dir {
        builder = builder.legacy_dir(root.plugins());
    }
    for socket in &settings.csi_endpoints {
        builder = builder.csi_endpoint(socket);
    }
    for (driver, socket) in &settings.csi_controllers {
        csi.set_controller(driver, socket);
    }

    let host = builder.build()?;
    let cdi_in = |dir| cdi::Directory::new(dir, root.path(), devices.clone());
    let agent = Agent {
        registry: host.registry(),
        volumes: volume::Manager::open(root.path(), csi.clone(), host.registry()),
        cdi: settings.cdi_dir.clone().map(cdi_in),
        csi_endpoints: settings.csi_endpoints.as_slice().into(),
        csi,
        devices,
        dra,
        cluster: publisher.as_ref().map(Publisher::health),
        root_warning: check_mode(root),
    };
    Ok(Started {
        lock,
        host,
        agent,
        publisher,
    })
}

/// The scans check the directories inside the root.
fn check_mode(root: &Root) -> Option<String> {
    let who = disk::who_else_can_write(&root.path().metadata().ok()?)?;
    let warning = printable(&format!(
        "{who} can write to {}, and so can replace all that is in it; \
         correct its owner or its mode, and restart",
        root.path().display()
    ));
    tracing::warn!("{warning}");
    Some(warning)
}
