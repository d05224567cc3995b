//! Locks the root and sets up the host. This runs on its own thread, because any of the directories
//! may be on a hung mount.
#![expect(clippy::disallowed_methods, reason = "it runs on a blocking thread")]

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use nodeplug::HostBuilder;
use nodeplug_kube::{Node, Publisher};
use nodeplug_util::disk;
use nodeplug_util::text::printable;
use tokio::time::timeout;

use super::Settings;
use super::agent::Agent;
use super::cdi;
use super::classes::Classes;
use super::usage::UsageCache;
use crate::root::{Root, RootLock};

/// Long enough to read a large allocation file from a busy disk.
const SETUP_DEADLINE: Duration = Duration::from_secs(30);

/// The parts of a host that is set up and ready to run.
pub(super) struct HostParts {
    pub(super) lock: RootLock,
    pub(super) node: Node,
    pub(super) agent: Agent,
}

pub(super) async fn start(
    root: &Root,
    settings: &Settings,
    publisher: Option<Publisher>,
) -> anyhow::Result<HostParts> {
    // Check these directories first, so that a hung one is detected within 2 s and is named in the
    // error.
    for dir in [root.path(), &root.registry_dir(), &root.device_plugin_dir] {
        if let Err(error) = disk::metadata(dir).await
            && disk::is_hang(&error)
        {
            return Err(error).with_context(|| format!("cannot use {}", dir.display()));
        }
    }

    let (owned_root, settings) = (root.clone(), settings.clone());
    let setup = disk::spawn(move || set_up(&owned_root, &settings, publisher));
    let Ok(result) = timeout(SETUP_DEADLINE, setup).await else {
        bail!(
            "a file in {} did not respond within {SETUP_DEADLINE:?}; look for a mount that hangs",
            root.path().display()
        );
    };
    result?
}

fn set_up(
    root: &Root,
    settings: &Settings,
    publisher: Option<Publisher>,
) -> anyhow::Result<HostParts> {
    let lock = RootLock::acquire(root)?;
    let (plugins_dir, owned_settings) = (root.plugins_dir(), settings.clone());
    let mut builder = Node::builder(root.path())
        .device_plugin_dir(&root.device_plugin_dir)
        .volume_plugin_dir(&root.volume_plugin_dir)
        // `run` allocates no devices for pods, and other tools take that socket for a kubelet's.
        .serve_pod_resources(false)
        .host(move |host| configure_host(host, &owned_settings, plugins_dir));
    if let Some(publisher) = publisher {
        builder = builder.publisher(publisher);
    }
    let node = builder.build()?;

    let handle = node.handle();
    for (driver, socket) in &settings.csi_controllers {
        handle.csi().set_controller(driver, socket);
    }
    let new_cdi_directory = |dir| cdi::Directory::new(dir, root.path(), handle.devices().clone());
    let classes = Classes::new(settings.classes.clone());
    handle.volumes().set_secret_store(classes.clone());
    let agent = Agent {
        classes,
        usage: UsageCache::new(handle.volumes().clone()),
        engine_sockets: settings.serve_volumes.as_slice().into(),
        engine_mount_wait: settings.engine_mount_wait,
        cdi: settings.cdi_dir.clone().map(new_cdi_directory),
        node: handle,
        csi_endpoints: settings.csi_endpoints.as_slice().into(),
        root_warning: warn_if_root_is_writable_by_others(root),
    };
    Ok(HostParts { lock, node, agent })
}

fn configure_host(host: HostBuilder, settings: &Settings, plugins_dir: PathBuf) -> HostBuilder {
    let mut host = host
        .max_depth(settings.max_depth)
        .max_watches(settings.max_watches);
    if settings.legacy_plugins_dir {
        host = host.legacy_dir(plugins_dir);
    }
    for socket in &settings.csi_endpoints {
        host = host.csi_endpoint(socket);
    }
    host
}

/// Logs and returns a warning if another user or a group can write to the root. The `Node` itself
/// refuses a world-writable root, and its plugin scans check the directories inside the root.
fn warn_if_root_is_writable_by_others(root: &Root) -> Option<String> {
    let who = disk::who_else_can_write(&root.path().metadata().ok()?)?;
    let warning = printable(&format!(
        "{who} can write to {}, and so can replace anything in it; \
         correct its owner or its mode, and restart",
        root.path().display()
    ));
    tracing::warn!("{warning}");
    Some(warning)
}
