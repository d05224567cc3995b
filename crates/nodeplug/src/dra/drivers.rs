//! The handler for DRA drivers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use super::claim::Claim;
use super::device::Device;
use super::driver::Driver;
use super::health::{Health, HealthMonitor};
use crate::handler::Handler;
use crate::model::{HandlerError, Reason};
use crate::plugin::{CallError, Plugin};
use crate::runtime::lock;

/// The handler for DRA drivers, and the table of drivers that can be called. Clones share the
/// table.
///
/// If a driver has several instances, the table contains the newest reachable one.
///
/// ```no_run
/// use nodeplug::{Host, dra};
///
/// # async fn example(claims: &[dra::Claim]) -> Result<(), Box<dyn std::error::Error>> {
/// let drivers = dra::Drivers::new();
/// let host = Host::builder("/var/lib/agent/plugins_registry")
///     .handler(dra::PLUGIN_TYPE, drivers.clone())
///     .build()?;
/// let registry = host.registry();
/// tokio::spawn(host.run(std::future::pending()));
///
/// registry.synced().await;
/// if let Some(driver) = drivers.get("gpu.example.com") {
///     println!("{:?}", driver.prepare(claims).await?);
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Default)]
pub struct Drivers {
    /// The active instance of each driver, keyed by driver name.
    active: Arc<Mutex<HashMap<String, ActiveInstance>>>,
    health_changes: watch::Sender<()>,
}

#[derive(Debug)]
struct ActiveInstance {
    driver: Driver,
    health: HealthMonitor,
}

/// One registered socket of a DRA driver. You need this type only to write a handler that wraps
/// [`Drivers`].
///
/// ```
/// use nodeplug::{Handler, HandlerError, Plugin, dra};
///
/// async fn register(
///     inner: &dra::Drivers,
///     plugin: &Plugin,
/// ) -> Result<dra::Instance, HandlerError> {
///     println!("{:?} is registering", plugin.name());
///     inner.register(plugin).await
/// }
/// ```
#[derive(Debug, Clone)]
pub struct Instance {
    driver: Driver,
}

impl Drivers {
    /// Creates a handler with no drivers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the driver with this name, if an instance of it is registered and reachable.
    ///
    /// Until [`Registry::synced`](crate::Registry::synced) completes, `None` means "not known yet".
    pub fn get(&self, name: &str) -> Option<Driver> {
        Some(lock(&self.active).get(name)?.driver.clone())
    }

    /// Returns a driver's current report about a device. Returns `None` if the device's health is
    /// unknown: the driver is absent or has no health service, or its last report has expired.
    ///
    /// ```no_run
    /// # async fn example(drivers: nodeplug::dra::Drivers) {
    /// let mut changes = drivers.health_changes();
    /// loop {
    ///     println!("{:?}", drivers.health("gpu.example.com", "node-1", "gpu-0"));
    ///     let _ = changes.changed().await;
    /// }
    /// # }
    /// ```
    pub fn health(&self, driver: &str, pool: &str, device: &str) -> Option<Health> {
        lock(&self.active).get(driver)?.health.get(pool, device)
    }

    /// Returns a channel that is notified whenever the [`health`](Self::health) of any device may
    /// have changed.
    pub fn health_changes(&self) -> watch::Receiver<()> {
        self.health_changes.subscribe()
    }

    /// Looks a driver up and calls [`Driver::prepare`]. Dropping the future cancels the call.
    ///
    /// # Errors
    ///
    /// Fails as [`Driver::prepare`] does. If no instance of the driver is registered and reachable,
    /// the error's kind is [`Absent`](crate::ErrorKind::Absent).
    pub async fn prepare(
        &self,
        driver: &str,
        claims: &[Claim],
    ) -> Result<Vec<Result<Vec<Device>, CallError>>, CallError> {
        let result = self.get_or_error(driver)?.prepare(claims).await;
        result.map_err(|error| error.with_dra_driver_name(driver))
    }

    /// Looks a driver up and calls [`Driver::unprepare`]. Dropping the future cancels the call.
    ///
    /// # Errors
    ///
    /// Fails as [`prepare`](Self::prepare) does.
    pub async fn unprepare(
        &self,
        driver: &str,
        claims: &[Claim],
    ) -> Result<Vec<Result<(), CallError>>, CallError> {
        let result = self.get_or_error(driver)?.unprepare(claims).await;
        result.map_err(|error| error.with_dra_driver_name(driver))
    }

    fn get_or_error(&self, name: &str) -> Result<Driver, CallError> {
        self.get(name).ok_or_else(|| CallError::no_dra_driver(name))
    }

    /// Removes an instance from the table, unless another instance has already replaced it.
    fn remove(&self, instance: &Instance) {
        let plugin = instance.driver.plugin();
        let mut active = lock(&self.active);
        if let Some(current) = active.get(plugin.name())
            && current.driver.plugin().generation() == plugin.generation()
        {
            active.remove(plugin.name());
            self.health_changes.send_replace(());
        }
    }
}

impl Handler for Drivers {
    type Instance = Instance;

    async fn register(&self, plugin: &Plugin) -> Result<Instance, HandlerError> {
        let driver = Driver::connect(plugin).await?;
        Ok(Instance { driver })
    }

    async fn activate(&self, instance: &Instance) -> Result<(), HandlerError> {
        let (driver, plugin) = (instance.driver.clone(), instance.driver.plugin());
        let health = HealthMonitor::start(plugin.clone(), self.health_changes.clone());
        lock(&self.active).insert(plugin.name().to_owned(), ActiveInstance { driver, health });
        self.health_changes.send_replace(());
        Ok(())
    }

    async fn suspend(&self, instance: &Instance) {
        self.remove(instance);
    }

    async fn deregister(&self, instance: Instance, _: Reason) {
        self.remove(&instance);
    }
}
