//! Drivers for dynamic resource allocation.

mod claim;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

pub use claim::{Claim, ClaimError, Device};
use nodeplug_wire::call::call;
use nodeplug_wire::proto::dra::{v1, v1beta1};
use nodeplug_wire::text::with_causes;
use nodeplug_wire::{names, rules};

use crate::plugin::expect_greeting;
use crate::runtime::lock;
use crate::{Handler, HandlerError, Plugin, Reason};

/// The plugin type that [`Drivers`] handles.
pub const PLUGIN_TYPE: &str = nodeplug_wire::proto::registration::DRA_PLUGIN;

const DEADLINE: Duration = Duration::from_secs(45);
const MAX_REPLY: usize = 4 << 20;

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
    service: Service,
}

#[derive(Debug, Clone, Copy)]
enum Service {
    V1,
    V1beta1,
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

/// The clients of the two services are of different types, with the same methods.
macro_rules! call_driver {
    ($instance:expr, $name:literal, $method:ident, $request:expr) => {{
        let failed = |error: &(dyn std::error::Error + 'static)| {
            Error::Call(format!(
                "{}: {}",
                $instance.plugin.name(),
                with_causes(error)
            ))
        };
        let connection = $instance
            .plugin
            .dial_endpoint()
            .await
            .map_err(|error| failed(&error))?;
        let reply = match $instance.service {
            Service::V1 => {
                let mut client = v1::dra_plugin_client::DraPluginClient::new(connection)
                    .max_decoding_message_size(MAX_REPLY);
                call($name, DEADLINE, client.$method($request)).await
            }
            Service::V1beta1 => {
                let mut client = v1beta1::dra_plugin_client::DraPluginClient::new(connection)
                    .max_decoding_message_size(MAX_REPLY);
                call($name, DEADLINE, client.$method($request)).await
            }
        };
        reply.map_err(|error| failed(&error))?.claims
    }};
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
        let request = v1::NodePrepareResourcesRequest {
            claims: claims.iter().map(Claim::to_wire).collect(),
        };
        let replies = call_driver!(
            instance,
            "NodePrepareResources",
            node_prepare_resources,
            request
        );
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
        let request = v1::NodeUnprepareResourcesRequest {
            claims: claims.iter().map(Claim::to_wire).collect(),
        };
        let replies = call_driver!(
            instance,
            "NodeUnprepareResources",
            node_unprepare_resources,
            request
        );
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
            Service::V1
        } else {
            Service::V1beta1
        };
        expect_greeting(plugin.dial_endpoint().await?, plugin.endpoint()).await?;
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
