//! The handler for CSI drivers.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use super::calls::{Client, Reach};
use super::driver::Driver;
use super::instance::Instance;
use crate::handler::Handler;
use crate::model::{HandlerError, Reason};
use crate::plugin::Plugin;
use crate::runtime::lock;

/// The handler for CSI drivers, and the table of those that are active. Clones share the table.
///
/// A driver that is unreachable stays in the table, since its volumes are still there.
///
/// ```no_run
/// use nodeplug::{Host, csi};
///
/// # async fn example() -> Result<(), nodeplug::BuildError> {
/// let drivers = csi::Drivers::new();
/// let host = Host::builder("/var/lib/agent/plugins_registry")
///     .handler(csi::PLUGIN_TYPE, drivers.clone())
///     .build()?;
/// let registry = host.registry();
/// tokio::spawn(host.run(std::future::pending()));
///
/// registry.synced().await;
/// for driver in drivers.list() {
///     println!("{} knows this node as {:?}", driver.name(), driver.node_id());
/// }
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone, Default)]
pub struct Drivers {
    reach: Reach,
    /// By the driver's name, for as long as somebody waits for that driver.
    activations: Arc<Mutex<HashMap<String, watch::Sender<()>>>>,
}

impl Drivers {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// The driver of this name.
    ///
    /// Until [`Registry::synced`](crate::Registry::synced), `None` means "not known yet".
    pub fn get(&self, name: &str) -> Option<Driver> {
        let table = lock(&self.reach.table);
        table.get(name).map(|entry| entry.driver.clone())
    }

    /// Every driver, ordered by name.
    pub fn list(&self) -> Vec<Driver> {
        let table = lock(&self.reach.table);
        table.list().map(|entry| entry.driver.clone()).collect()
    }

    /// The way to call the driver of this name, which need not be registered yet.
    pub fn client(&self, name: impl Into<String>) -> Client {
        Client::new(name.into(), self.reach.clone())
    }

    /// Sends a driver's controller calls to this socket, for a controller that is a process of its
    /// own. Without this they go to the driver's endpoint.
    pub fn set_controller(&self, name: impl Into<String>, socket: impl Into<PathBuf>) {
        lock(&self.reach.connections).set_controller(name.into(), socket.into());
    }

    /// Changes each time that the driver of this name has registered, or has come back.
    pub(crate) fn activations(&self, name: &str) -> watch::Receiver<()> {
        let mut activations = lock(&self.activations);
        activations.retain(|_, sender| !sender.is_closed());
        activations.entry(name.to_owned()).or_default().subscribe()
    }

    /// Asks a driver for its volume limit again, and returns the driver with that limit.
    ///
    /// It returns `None` if there is no such driver. Dropping the future changes nothing.
    ///
    /// # Errors
    ///
    /// Fails if `NodeGetInfo` fails or its answer is invalid, and the old limit then stays. For a
    /// failed call, [`HandlerError::get_ref`] gives a [`CallError`](crate::CallError).
    ///
    /// ```no_run
    /// use nodeplug::{CallError, csi};
    ///
    /// # async fn example(drivers: csi::Drivers) {
    /// if let Err(error) = drivers.refresh_limit("disk.example.com").await {
    ///     match error.get_ref().downcast_ref::<CallError>() {
    ///         Some(call) => println!("the call failed: {:?}", call.kind()),
    ///         None => println!("the answer is invalid: {error}"),
    ///     }
    /// }
    /// # }
    /// ```
    pub async fn refresh_limit(&self, name: &str) -> Result<Option<Driver>, HandlerError> {
        let plugin = match lock(&self.reach.table).get(name) {
            Some(entry) => entry.plugin.clone(),
            None => return Ok(None),
        };
        // No registration waits for this call, so it gets the longest deadline at once.
        let answer = Driver::query(&plugin, u32::MAX).await?;
        lock(&self.reach.table).set_max_volumes(&plugin, answer.max_volumes);
        Ok(self.get(name))
    }

    /// [`Handler::activate`] for a handler that wraps this one. The driver becomes active only if
    /// `publish` succeeds.
    ///
    /// Dropping the future leaves the table as it was.
    ///
    /// ```
    /// use nodeplug::{HandlerError, csi};
    ///
    /// async fn activate(
    ///     drivers: &csi::Drivers,
    ///     instance: &csi::Instance,
    /// ) -> Result<(), HandlerError> {
    ///     let publish = async |driver: csi::Driver| {
    ///         println!("{} is at {:?}", instance.name(), driver.topology());
    ///         Ok(())
    ///     };
    ///     drivers.activate_after(instance, publish).await
    /// }
    /// ```
    ///
    /// # Errors
    ///
    /// Passes on the error of `publish`. Unless it follows `register` at once, this calls
    /// `NodeGetInfo` again, which can fail as in [`refresh_limit`](Self::refresh_limit).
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
        lock(&self.reach.table).activate(instance.plugin(), driver);
        if let Some(sender) = lock(&self.activations).get(instance.name()) {
            sender.send_replace(());
        }
        Ok(())
    }
}

impl Handler for Drivers {
    type Instance = Instance;

    async fn register(&self, plugin: &Plugin) -> Result<Instance, HandlerError> {
        let driver = Driver::query(plugin, 0).await?;
        lock(&self.reach.table).insert(plugin, driver.clone());
        Ok(Instance::new(plugin.clone(), driver))
    }

    async fn activate(&self, instance: &Instance) -> Result<(), HandlerError> {
        self.activate_after(instance, |_| async { Ok(()) }).await
    }

    async fn deregister(&self, instance: Instance, _: Reason) {
        lock(&self.reach.table).remove(instance.plugin());
        lock(&self.reach.connections).forget(instance.name());
    }
}
