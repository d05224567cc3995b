//! CSI drivers.

mod driver;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};

pub use driver::Driver;

use crate::runtime::lock;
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
    instances: BTreeMap<u64, (Plugin, Driver)>,
    last_activated: Option<u64>,
}

impl Name {
    /// If the active instance has left and the others are unreachable, one of those stands for the name.
    fn current(&self) -> Option<&(Plugin, Driver)> {
        self.instances
            .get(&self.last_activated?)
            .or_else(|| self.instances.values().next_back())
    }
}

/// One registered socket of a CSI driver.
#[derive(Debug)]
pub struct Instance {
    plugin: Plugin,
    /// What `register` learned, until it may be out of date: a driver can restart with other settings.
    fresh: Mutex<Option<Driver>>,
    failed_queries: AtomicU32,
}

impl Drivers {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// The driver of this name. Until [`Registry::synced`](crate::Registry::synced), `None` means "not known yet".
    pub fn get(&self, name: &str) -> Option<Driver> {
        lock(&self.names)
            .get(name)?
            .current()
            .map(|(_, driver)| driver.clone())
    }

    /// Every driver, ordered by name.
    pub fn list(&self) -> Vec<Driver> {
        lock(&self.names)
            .values()
            .filter_map(Name::current)
            .map(|(_, driver)| driver.clone())
            .collect()
    }

    /// Asks a driver for its volume limit again, and returns the driver with that limit; `None` if it is not there.
    /// Dropping the future changes nothing.
    pub async fn refresh_limit(&self, name: &str) -> Result<Option<Driver>, HandlerError> {
        let Some((plugin, _)) = lock(&self.names).get(name).and_then(Name::current).cloned() else {
            return Ok(None);
        };
        // Nothing waits for this call, so it gets the longest deadline at once.
        let limit = Driver::query(&plugin, u32::MAX).await?.max_volumes;
        let mut names = lock(&self.names);
        let Some(name) = names.get_mut(name) else {
            return Ok(None);
        };
        if let Some((_, driver)) = name.instances.get_mut(&plugin.generation()) {
            driver.max_volumes = limit;
        }
        Ok(name.current().map(|(_, driver)| driver.clone()))
    }

    /// [`Handler::activate`] for a handler that wraps this one: the driver becomes active only if `publish` succeeds.
    /// Dropping the future leaves the table as it was.
    pub async fn activate_after<F>(
        &self,
        instance: &Instance,
        publish: impl FnOnce(Driver) -> F,
    ) -> Result<(), HandlerError>
    where
        F: Future<Output = Result<(), HandlerError>>,
    {
        let driver = instance.describe().await?;
        publish(driver.clone()).await?;
        self.store(&instance.plugin, driver, true);
        Ok(())
    }

    fn store(&self, plugin: &Plugin, driver: Driver, active: bool) {
        let mut names = lock(&self.names);
        let name = names.entry(plugin.name().to_owned()).or_default();
        name.instances
            .insert(plugin.generation(), (plugin.clone(), driver));
        if active {
            name.last_activated = Some(plugin.generation());
        }
    }
}

impl Instance {
    /// The driver's name.
    pub fn name(&self) -> &str {
        self.plugin.name()
    }

    async fn describe(&self) -> Result<Driver, HandlerError> {
        if let Some(driver) = lock(&self.fresh).take() {
            return Ok(driver);
        }
        let driver = Driver::query(
            &self.plugin,
            self.failed_queries.fetch_add(1, Ordering::Relaxed),
        )
        .await?;
        self.failed_queries.store(0, Ordering::Relaxed);
        Ok(driver)
    }
}

impl Handler for Drivers {
    type Instance = Instance;

    async fn register(&self, plugin: &Plugin) -> Result<Instance, HandlerError> {
        let driver = Driver::query(plugin, 0).await?;
        self.store(plugin, driver.clone(), false);
        Ok(Instance {
            plugin: plugin.clone(),
            fresh: Mutex::new(Some(driver)),
            failed_queries: AtomicU32::new(0),
        })
    }

    async fn activate(&self, instance: &Instance) -> Result<(), HandlerError> {
        self.activate_after(instance, |_| async { Ok(()) }).await
    }

    async fn deregister(&self, Instance { plugin, .. }: Instance, _: Reason) {
        let mut names = lock(&self.names);
        let Some(name) = names.get_mut(plugin.name()) else {
            return;
        };
        name.instances.remove(&plugin.generation());
        if name.instances.is_empty() {
            names.remove(plugin.name());
        }
    }
}
