//! CSI drivers.

mod driver;
mod version;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

pub use driver::Driver;

use crate::sync::lock;
use crate::{Handler, HandlerError, Plugin, Reason};

/// The plugin type that [`Drivers`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::CSI_PLUGIN;

/// The handler for CSI drivers, and the table of those that are active. Clones share the table.
///
/// A driver that is unreachable stays in the table: its volumes are still there.
#[derive(Debug, Clone, Default)]
pub struct Drivers {
    names: Arc<Mutex<BTreeMap<String, Name>>>,
}

#[derive(Debug, Default)]
struct Name {
    instances: usize,
    active: Option<Driver>,
}

/// One registered socket of a CSI driver.
#[derive(Debug)]
pub struct Instance {
    plugin: Plugin,
    driver: Driver,
    /// Set once `driver` may be out of date: the driver can have restarted with other settings since.
    stale: AtomicBool,
}

impl Drivers {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// The driver of this name. Until [`Registry::synced`](crate::Registry::synced), `None` means "not known yet".
    pub fn get(&self, name: &str) -> Option<Driver> {
        lock(&self.names).get(name)?.active.clone()
    }

    /// Every driver, ordered by name.
    pub fn list(&self) -> Vec<Driver> {
        lock(&self.names).values().filter_map(|name| name.active.clone()).collect()
    }
}

impl Handler for Drivers {
    type Instance = Instance;

    async fn register(&self, plugin: &Plugin) -> Result<Instance, HandlerError> {
        let driver = Driver::query(plugin).await?;
        lock(&self.names).entry(plugin.name().to_owned()).or_default().instances += 1;
        Ok(Instance { plugin: plugin.clone(), driver, stale: AtomicBool::new(false) })
    }

    async fn activate(&self, instance: &Instance) -> Result<(), HandlerError> {
        let stale = instance.stale.swap(true, Ordering::Relaxed);
        let driver = if stale { Driver::query(&instance.plugin).await? } else { instance.driver.clone() };
        lock(&self.names).entry(instance.plugin.name().to_owned()).or_default().active = Some(driver);
        Ok(())
    }

    async fn deregister(&self, instance: Instance, _: Reason) {
        let mut names = lock(&self.names);
        let Some(name) = names.get_mut(instance.plugin.name()) else { return };
        name.instances -= 1;
        if name.instances == 0 {
            names.remove(instance.plugin.name());
        }
    }
}
