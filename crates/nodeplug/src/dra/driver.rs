//! Makes the gRPC calls to one instance of a DRA driver.

use nodeplug_wire::client::DraService;
use nodeplug_wire::proto::dra::v1;
use nodeplug_wire::{names, rules};

use super::claim::Claim;
use super::device::Device;
use crate::model::HandlerError;
use crate::plugin::{CallError, Plugin};

/// A handle for calling a DRA driver, from [`Drivers::get`](super::Drivers::get).
///
/// The handle is bound to the sockets of the instance that was active when it was looked up. Look
/// the driver up again for each operation, so that calls reach the new instance after an upgrade.
///
/// ```no_run
/// use nodeplug::ErrorKind;
/// use nodeplug::dra::{Claim, Driver};
///
/// # async fn example(driver: Driver) {
/// let claim = Claim::new("default", "training", "0b6c1f0e-52f1-4c1d-9f3a-7d1e6a2c8b44");
/// let results = match driver.prepare(&[claim]).await {
///     Ok(results) => results,
///     Err(error) if error.kind() == ErrorKind::TimedOut => {
///         println!("the outcome is unknown, so call prepare again");
///         return;
///     }
///     Err(error) => {
///         println!("{error}");
///         return;
///     }
/// };
/// match &results[0] {
///     Ok(devices) => {
///         for device in devices {
///             println!("give the container {:?}", device.cdi_device_ids());
///         }
///     }
///     Err(error) => println!("the driver could not prepare the claim: {error}"),
/// }
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Driver {
    plugin: Plugin,
    service: DraService,
}

impl Driver {
    /// Validates the plugin's name and versions, and checks that its endpoint responds.
    pub(super) async fn connect(plugin: &Plugin) -> Result<Self, HandlerError> {
        names::check_driver_name(plugin.name()).map_err(HandlerError::refused)?;
        let version =
            rules::choose_dra_version(plugin.versions()).map_err(HandlerError::refused)?;
        let service = match version {
            v1::VERSION => DraService::V1,
            _ => DraService::V1beta1,
        };

        let client = plugin
            .connect_endpoint()
            .await
            .map_err(HandlerError::from_call_error)?;
        // The DRA service has no read-only call, so the HTTP/2 handshake serves as the check.
        client
            .check_speaks_grpc()
            .await
            .map_err(HandlerError::from_client_error)?;
        Ok(Self {
            plugin: plugin.clone(),
            service,
        })
    }

    pub(super) fn plugin(&self) -> &Plugin {
        &self.plugin
    }

    /// Calls `NodePrepareResources`, and returns a result for each claim, in order.
    ///
    /// Dropping the future cancels the call. Drivers must implement the call idempotently.
    ///
    /// # Errors
    ///
    /// Fails for all claims if the instance is gone, returns an error, closes the connection, or
    /// takes more than 45 s. [`CallError::kind`] distinguishes these cases. A single claim fails if
    /// the driver reports an error for it, or omits it from the reply.
    pub async fn prepare(
        &self,
        claims: &[Claim],
    ) -> Result<Vec<Result<Vec<Device>, CallError>>, CallError> {
        let request = claims.iter().map(Claim::to_wire).collect();
        let client = self.plugin.connect_endpoint().await?;
        let reply = client
            .node_prepare_resources(self.service, request)
            .await
            .map_err(CallError::from_client_error)?;

        let mut results = Vec::new();
        for claim in claims {
            results.push(match reply.claims.get(claim.uid()) {
                Some(entry) if entry.error.is_empty() => {
                    Ok(entry.devices.iter().map(Device::from_wire).collect())
                }
                Some(entry) => Err(CallError::claim_refused(&entry.error)),
                None => Err(CallError::claim_omitted()),
            });
        }
        Ok(results)
    }

    /// Calls `NodeUnprepareResources`, which undoes [`prepare`](Self::prepare), and returns a
    /// result for each claim, in order.
    ///
    /// Dropping the future cancels the call. Drivers must implement the call idempotently.
    ///
    /// # Errors
    ///
    /// Fails as [`prepare`](Self::prepare) does.
    pub async fn unprepare(
        &self,
        claims: &[Claim],
    ) -> Result<Vec<Result<(), CallError>>, CallError> {
        let request = claims.iter().map(Claim::to_wire).collect();
        let client = self.plugin.connect_endpoint().await?;
        let reply = client
            .node_unprepare_resources(self.service, request)
            .await
            .map_err(CallError::from_client_error)?;

        let mut results = Vec::new();
        for claim in claims {
            results.push(match reply.claims.get(claim.uid()) {
                Some(entry) if entry.error.is_empty() => Ok(()),
                Some(entry) => Err(CallError::claim_refused(&entry.error)),
                None => Err(CallError::claim_omitted()),
            });
        }
        Ok(results)
    }
}
