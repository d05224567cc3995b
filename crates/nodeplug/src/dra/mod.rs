//! Drivers for dynamic resource allocation.

mod claim;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

pub use claim::{Claim, ClaimError, Device};
use nodeplug_wire::client::{Client, DraService};
use nodeplug_wire::proto::dra::v1;
use nodeplug_wire::text::with_causes;
use nodeplug_wire::{names, rules};

use crate::runtime::lock;
use crate::{Handler, HandlerError, Plugin, Reason};

/// The plugin type that [`Drivers`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::DRA_PLUGIN;

/// The handler for DRA drivers, and the way to call them. Clones share the table of drivers.
///
/// A driver may have several instances. Calls go to the newest that is reachable.
#[derive(Debug, Clone, Default)]
pub struct Drivers {
    active: Arc<Mutex<HashMap<String, Instance>>>,
}

/// One registered socket of a DRA driver.
#[derive(Debug, Clone)]
pub struct Instance {
    plugin: Plugin,
    service: DraService,
}

/// Why a call failed for all of its claims.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// No instance of this driver is registered and reachable. Until the registry is synced, it may yet come.
    #[error("no DRA driver {0:?} is registered and reachable; check the name, and that it runs")]
    NoDriver(String),
    /// The call failed or hung, for this reason.
    #[error("{0}")]
    Call(String),
}

impl Instance {
    async fn connect(&self) -> Result<Client, Error> {
        self.plugin
            .connect_endpoint()
            .await
            .map_err(|error| self.call_failed(&error))
    }

    fn call_failed(&self, error: &(dyn std::error::Error + 'static)) -> Error {
        Error::Call(format!("{}: {}", self.plugin.name(), with_causes(error)))
    }
}

impl Drivers {
    /// An empty table.
    pub fn new() -> Self {
        Self::default()
    }

    /// Has a driver prepare claims, and gives a result for each, in order.
    ///
    /// Dropping the future cancels the call. Drivers must let it be repeated.
    pub async fn prepare(
        &self,
        driver: &str,
        claims: &[Claim],
    ) -> Result<Vec<Result<Vec<Device>, ClaimError>>, Error> {
        let instance = self.instance(driver)?;
        let request = claims.iter().map(Claim::to_wire).collect();
        let client = instance.connect().await?;
        let reply = client
            .node_prepare_resources(instance.service, request)
            .await;
        let replies = reply.map_err(|error| instance.call_failed(&error))?.claims;
        let devices = |reply: &v1::NodePrepareResourceResponse| {
            reply.devices.iter().map(Device::from_wire).collect()
        };
        Ok(claims
            .iter()
            .map(|claim| claim.pick(&replies, |reply| &reply.error).map(devices))
            .collect())
    }

    /// Has a driver undo [`prepare`](Self::prepare), and gives a result for each claim, in order.
    ///
    /// Dropping the future cancels the call. Drivers must let it be repeated.
    pub async fn unprepare(
        &self,
        driver: &str,
        claims: &[Claim],
    ) -> Result<Vec<Result<(), ClaimError>>, Error> {
        let instance = self.instance(driver)?;
        let request = claims.iter().map(Claim::to_wire).collect();
        let client = instance.connect().await?;
        let reply = client
            .node_unprepare_resources(instance.service, request)
            .await;
        let replies = reply.map_err(|error| instance.call_failed(&error))?.claims;
        Ok(claims
            .iter()
            .map(|claim| claim.pick(&replies, |reply| &reply.error).map(drop))
            .collect())
    }

    fn instance(&self, driver: &str) -> Result<Instance, Error> {
        lock(&self.active)
            .get(driver)
            .cloned()
            .ok_or_else(|| Error::NoDriver(driver.into()))
    }
}

impl Handler for Drivers {
    type Instance = Instance;

    async fn register(&self, plugin: &Plugin) -> Result<Instance, HandlerError> {
        names::check_driver_name(plugin.name()).map_err(HandlerError::refused)?;
        let version = rules::dra_version(plugin.versions()).map_err(HandlerError::refused)?;
        let service = if version == v1::VERSION {
            DraService::V1
        } else {
            DraService::V1beta1
        };
        let client = plugin
            .connect_endpoint()
            .await
            .map_err(HandlerError::call)?;
        client.expect_grpc().await.map_err(HandlerError::client)?;
        Ok(Instance {
            plugin: plugin.clone(),
            service,
        })
    }

    async fn activate(&self, instance: &Instance) -> Result<(), HandlerError> {
        lock(&self.active).insert(instance.plugin.name().into(), instance.clone());
        Ok(())
    }

    async fn suspend(&self, Instance { plugin, .. }: &Instance) {
        let mut active = lock(&self.active);
        if active
            .get(plugin.name())
            .is_some_and(|active| active.plugin.generation() == plugin.generation())
        {
            active.remove(plugin.name());
        }
    }

    async fn deregister(&self, instance: Instance, _: Reason) {
        self.suspend(&instance).await;
    }
}
