//! The manager's [`Handler`] implementation, which runs as device plugins register and deregister.

use nodeplug_wire::rules;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::endpoint::Endpoint;
use super::manager::Manager;
use super::stream;
use crate::handler::Handler;
use crate::model::{HandlerError, Reason};
use crate::plugin::Plugin;

/// One registered socket of a device plugin. Dropping it cancels the `ListAndWatch` stream.
///
/// You need this type only to write a handler that wraps [`Manager`].
///
/// ```
/// use nodeplug::{Handler, HandlerError, Plugin, device};
///
/// async fn register(
///     inner: &device::Manager,
///     plugin: &Plugin,
/// ) -> Result<device::Instance, HandlerError> {
///     if !plugin.name().starts_with("example.com/") {
///         return Err(HandlerError::refused("this node accepts only our own devices"));
///     }
///     inner.register(plugin).await
/// }
/// ```
#[derive(Debug)]
pub struct Instance {
    endpoint: Endpoint,
    _stream_task: AbortOnDropHandle<()>,
}

impl Handler for Manager {
    type Instance = Instance;

    async fn register(&self, plugin: &Plugin) -> Result<Instance, HandlerError> {
        self.monitor.start();
        rules::check_device_plugin(plugin.name(), plugin.versions())
            .map_err(HandlerError::refused)?;
        let endpoint = Endpoint::connect(plugin)
            .await
            .map_err(HandlerError::from_call_error)?;
        let stream = stream::start(self.store.inventory.clone(), endpoint.clone()).await?;
        Ok(Instance {
            endpoint,
            _stream_task: stream,
        })
    }

    async fn activate(&self, instance: &Instance) -> Result<(), HandlerError> {
        let endpoint = &instance.endpoint;
        self.store
            .inventory
            .edit(|inventory| inventory.activate(endpoint, Instant::now()));

        // Persist the name of a new resource, so that after a restart the host expects its plugin
        // to register again. Registration does not wait for the write, and the store logs any
        // failure.
        let store = self.store.clone();
        tokio::spawn(async move { store.sync().await });
        Ok(())
    }

    async fn suspend(&self, instance: &Instance) {
        self.store
            .inventory
            .edit(|inventory| inventory.deactivate(&instance.endpoint, Instant::now()));
    }

    async fn deregister(&self, instance: Instance, _: Reason) {
        self.suspend(&instance).await;
    }
}
