//! The handler for CSI drivers.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use tokio::sync::watch;

use super::calls::{CallReport, Client, SharedState};
use super::driver::Driver;
use super::instance::Instance;
use crate::handler::Handler;
use crate::model::{HandlerError, Reason};
use crate::plugin::Plugin;
use crate::runtime::lock;

/// The handler for CSI drivers, and the table of active drivers. Clones share the table.
///
/// An unreachable driver stays in the table, because its volumes still exist.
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
    shared: SharedState,
    /// One channel for each driver name, kept as long as a task waits for that driver.
    activation_senders: Arc<Mutex<HashMap<String, watch::Sender<()>>>>,
}

impl Drivers {
    /// Creates a handler with an empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the driver with this name.
    ///
    /// Before [`Registry::synced`](crate::Registry::synced) completes, `None` means "not known
    /// yet".
    pub fn get(&self, name: &str) -> Option<Driver> {
        let table = lock(&self.shared.table);
        table.get(name).map(|entry| entry.driver.clone())
    }

    /// Returns every driver, ordered by name.
    pub fn list(&self) -> Vec<Driver> {
        let table = lock(&self.shared.table);
        table.list().map(|entry| entry.driver.clone()).collect()
    }

    /// Returns a client for the driver with this name. The driver does not have to be registered
    /// yet.
    pub fn client(&self, name: impl Into<String>) -> Client {
        Client::new(name.into(), self.shared.clone())
    }

    /// Sends a driver's controller calls to this socket. Use it when the controller is a separate
    /// process. By default, controller calls go to the driver's endpoint.
    pub fn set_controller(&self, name: impl Into<String>, socket: impl Into<PathBuf>) {
        lock(&self.shared.connections).set_controller_socket(name.into(), socket.into());
    }

    /// Calls `observer` after each call that a [`Client`] has made. It must not block.
    ///
    /// ```
    /// let drivers = nodeplug::csi::Drivers::new();
    /// drivers.on_call(|call| println!("{} took {:?}", call.method(), call.duration()));
    /// ```
    pub fn on_call(&self, observer: impl Fn(&CallReport<'_>) + Send + 'static) {
        self.shared.observers.add(Box::new(observer));
    }

    /// Returns a channel that is notified each time the driver with this name registers or becomes
    /// active again.
    pub(crate) fn subscribe_to_activations(&self, name: &str) -> watch::Receiver<()> {
        let mut activations = lock(&self.activation_senders);
        activations.retain(|_, sender| !sender.is_closed());
        activations.entry(name.to_owned()).or_default().subscribe()
    }

    /// Queries a driver's volume limit again, and returns the driver with the new limit.
    ///
    /// Returns `None` if there is no such driver. Dropping the future changes nothing.
    ///
    /// # Errors
    ///
    /// Fails if `NodeGetInfo` fails or its response is invalid. The old limit is then kept. For a
    /// failed call, [`HandlerError::get_ref`] returns a [`CallError`](crate::CallError).
    ///
    /// ```no_run
    /// use nodeplug::{CallError, csi};
    ///
    /// # async fn example(drivers: csi::Drivers) {
    /// if let Err(error) = drivers.refresh_limit("disk.example.com").await {
    ///     match error.get_ref().downcast_ref::<CallError>() {
    ///         Some(call) => println!("the call failed: {:?}", call.kind()),
    ///         None => println!("the response is invalid: {error}"),
    ///     }
    /// }
    /// # }
    /// ```
    pub async fn refresh_limit(&self, name: &str) -> Result<Option<Driver>, HandlerError> {
        let plugin = match lock(&self.shared.table).get(name) {
            Some(entry) => entry.plugin.clone(),
            None => return Ok(None),
        };
        // The deadline grows with the number of failures, so `u32::MAX` selects the longest
        // deadline. A long wait is acceptable, because no registration waits for this call.
        let refreshed = Driver::query(&plugin, u32::MAX).await?;
        lock(&self.shared.table).set_max_volumes(&plugin, refreshed.max_volumes);
        Ok(self.get(name))
    }

    /// Implements [`Handler::activate`] for a handler that wraps this one. The driver becomes
    /// active only if the `publish` callback succeeds. The callback can, for example, write the
    /// driver's node information to the cluster.
    ///
    /// Dropping the future leaves the table unchanged.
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
    /// Returns the error of `publish`. Unless the activation directly follows `register`, this
    /// calls `NodeGetInfo` again, which can fail as in [`refresh_limit`](Self::refresh_limit).
    pub async fn activate_after<F>(
        &self,
        instance: &Instance,
        publish: impl FnOnce(Driver) -> F,
    ) -> Result<(), HandlerError>
    where
        F: Future<Output = Result<(), HandlerError>>,
    {
        let driver = instance.driver_to_activate().await?;
        publish(driver.clone()).await?;
        lock(&self.shared.table).activate(instance.plugin(), driver);
        if let Some(sender) = lock(&self.activation_senders).get(instance.name()) {
            sender.send_replace(());
        }
        Ok(())
    }
}

impl Handler for Drivers {
    type Instance = Instance;

    async fn register(&self, plugin: &Plugin) -> Result<Instance, HandlerError> {
        let driver = Driver::query(plugin, 0).await?;
        lock(&self.shared.table).insert(plugin, driver.clone());
        Ok(Instance::new(plugin.clone(), driver))
    }

    async fn activate(&self, instance: &Instance) -> Result<(), HandlerError> {
        self.activate_after(instance, |_| async { Ok(()) }).await
    }

    async fn deregister(&self, instance: Instance, _: Reason) {
        lock(&self.shared.table).remove(instance.plugin());
        lock(&self.shared.connections).forget(instance.name());
    }
}
