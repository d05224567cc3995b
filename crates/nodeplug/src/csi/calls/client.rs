//! Finds the socket for each call, and caches the capabilities of the process that serves it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use nodeplug_wire::client::{self as wire, VolumeCall};
use nodeplug_wire::proto::csi::plugin_capability::service;
use nodeplug_wire::proto::csi::{
    ControllerGetCapabilitiesRequest, GetPluginCapabilitiesRequest, NodeGetCapabilitiesRequest,
};

use super::access::Access;
use super::capabilities::{self, Capabilities, ControllerCapabilities, NodeCapabilities};
use super::error::{Error, ErrorKind};
use super::observer::{CallReport, Observers};
use super::redaction::SentSecrets;
use super::secrets::Secrets;
use super::volume::Volume;
use crate::csi::driver::Driver;
use crate::csi::table::{Entry, Table};
use crate::plugin::{CallError, SharedClient};
use crate::runtime::lock;

/// A client for the volume calls of one driver. Get it from
/// [`Drivers::client`](crate::csi::Drivers::client).
///
/// Each call goes to the driver instance that is active at that moment, has a deadline of 2
/// minutes, and is sent only once. The caller is responsible for ordering the calls, for having at
/// most one in flight for each volume, and for recording which calls it has made.
/// [`volume::Manager`](crate::volume::Manager) does all of that.
///
/// If the future of a call is dropped, the call's result is [uncertain](ErrorKind::Uncertain).
///
/// # Errors
///
/// Every call can fail with an [`Error`], whose kind says whether the call may have taken effect.
///
/// # Examples
///
/// ```no_run
/// use nodeplug::csi::{self, NewVolume, Secrets, Target};
///
/// # async fn example(drivers: csi::Drivers) -> Result<(), csi::Error> {
/// let driver = drivers.client("disk.example.com");
/// let capabilities = driver.capabilities().await?;
/// let secrets = Secrets::none();
///
/// let volume = driver.create("data", &NewVolume::new().size(1 << 30), &secrets).await?;
/// let mut target = Target::at("/mnt/data");
/// if capabilities.attaches() {
///     target = target.attached(driver.attach(&volume, &secrets).await?);
/// }
/// if capabilities.stages() {
///     target = target.staged_at("/mnt/staging");
///     driver.stage(&volume, &target, &secrets).await?;
/// }
/// driver.publish(&volume, &target, &secrets).await?;
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Client {
    pub(super) name: String,
    shared: SharedState,
}

/// The table of drivers and the connections to them. Clones share both.
#[derive(Debug, Clone, Default)]
pub(crate) struct SharedState {
    pub(in crate::csi) table: Arc<Mutex<Table>>,
    pub(crate) connections: Arc<Mutex<Connections>>,
    pub(in crate::csi) observers: Observers,
}

/// The state that is kept between calls, keyed by driver name.
#[derive(Debug, Default)]
pub(crate) struct Connections {
    separate_controllers: HashMap<String, Arc<SharedClient>>,
    nodes: HashMap<String, Service<NodeCapabilities>>,
    controllers: HashMap<String, Service<ControllerCapabilities>>,
    /// The secrets to redact. They outlive a driver instance, because the next instance takes over
    /// the mounts and may quote the same secrets in an error.
    sent_secrets: HashMap<String, SentSecrets>,
}

impl Connections {
    pub(crate) fn set_controller_socket(&mut self, driver: String, socket: PathBuf) {
        let client = SharedClient::new(socket, None);
        self.separate_controllers.insert(driver, client);
    }

    /// Drops a driver's cached connections and capabilities. This is called when any instance of
    /// the driver is deregistered.
    pub(crate) fn forget(&mut self, driver: &str) {
        self.nodes.remove(driver);
        self.controllers.remove(driver);
    }
}

/// A connection, and the capabilities of the process that serves it. The capabilities can be cached
/// with the connection, because they change only in an upgrade, which also requires a new
/// connection.
#[derive(Debug, Clone)]
pub(super) struct Service<C> {
    connection: wire::Client,
    pub(super) capabilities: C,
}

impl<C: Clone> Service<C> {
    fn clone_if_same_connection(&self, connection: &wire::Client) -> Option<Self> {
        if self.connection.is_closed() || self.connection.file_id() != connection.file_id() {
            return None;
        }
        Some(self.clone())
    }
}

impl Client {
    pub(crate) fn new(name: String, shared: SharedState) -> Self {
        Self { name, shared }
    }

    /// Returns the capabilities of the driver's controller and node services. They are queried once
    /// for each connection. If you make only node calls, use
    /// [`node_capabilities`](Self::node_capabilities), which needs no controller.
    pub async fn capabilities(&self) -> Result<Capabilities, Error> {
        Ok(Capabilities {
            node: self.node_service().await?.capabilities,
            controller: self.controller_service().await?.capabilities,
        })
    }

    /// Returns the node service's capabilities. This works even if the controller is unavailable.
    pub async fn node_capabilities(&self) -> Result<NodeCapabilities, Error> {
        Ok(self.node_service().await?.capabilities)
    }

    /// Returns the node information that the active instance has reported.
    pub(crate) fn driver(&self) -> Result<Driver, Error> {
        match lock(&self.shared.table).get(&self.name) {
            Some(entry) => Ok(entry.driver.clone()),
            None => Err(self.not_registered_error()),
        }
    }

    pub(super) async fn node_service(&self) -> Result<Service<NodeCapabilities>, Error> {
        self.node_service_on_connection(self.connect_node(Table::get).await?)
            .await
    }

    /// Returns the node service for an unpublish or an unstage, even if the driver is not active
    /// yet. A driver becomes active only after its registration has been written to the cluster,
    /// and an unmount must not depend on the API server.
    pub(super) async fn node_service_for_teardown(
        &self,
    ) -> Result<Service<NodeCapabilities>, Error> {
        self.node_service_on_connection(self.connect_node(Table::get_or_pending).await?)
            .await
    }

    async fn node_service_on_connection(
        &self,
        connection: wire::Client,
    ) -> Result<Service<NodeCapabilities>, Error> {
        if let Some(cached) = lock(&self.shared.connections).nodes.get(&self.name)
            && let Some(service) = cached.clone_if_same_connection(&connection)
        {
            return Ok(service);
        }

        let reply = self
            .query_capabilities(&connection, NodeGetCapabilitiesRequest {})
            .await?;
        let capabilities = NodeCapabilities::from_reply(&reply);
        let service = Service {
            connection,
            capabilities,
        };
        let nodes = &mut lock(&self.shared.connections).nodes;
        nodes.insert(self.name.clone(), service.clone());
        Ok(service)
    }

    pub(super) async fn controller_service(
        &self,
    ) -> Result<Service<ControllerCapabilities>, Error> {
        let connection = self.connect_controller().await?;
        if let Some(cached) = lock(&self.shared.connections).controllers.get(&self.name)
            && let Some(service) = cached.clone_if_same_connection(&connection)
        {
            return Ok(service);
        }

        let plugin = self
            .query_capabilities(&connection, GetPluginCapabilitiesRequest {})
            .await?;
        let mut capabilities = ControllerCapabilities::default();
        if capabilities::has_service(&plugin, service::Type::ControllerService) {
            let request = ControllerGetCapabilitiesRequest {};
            capabilities = ControllerCapabilities::from_replies(
                &plugin,
                &self.query_capabilities(&connection, request).await?,
            );
        }
        let service = Service {
            connection,
            capabilities,
        };
        let controllers = &mut lock(&self.shared.connections).controllers;
        controllers.insert(self.name.clone(), service.clone());
        Ok(service)
    }

    async fn connect_node(
        &self,
        find: for<'a> fn(&'a Table, &str) -> Option<&'a Entry>,
    ) -> Result<wire::Client, Error> {
        let entry = find(&lock(&self.shared.table), &self.name).map(|entry| entry.plugin.clone());
        let plugin = entry.ok_or_else(|| self.not_registered_error())?;
        let connected = plugin.connect_endpoint().await;
        connected.map_err(|error| self.unreachable_error("the driver", &error))
    }

    async fn connect_controller(&self) -> Result<wire::Client, Error> {
        let separate = lock(&self.shared.connections)
            .separate_controllers
            .get(&self.name)
            .cloned();
        let Some(client) = separate else {
            return self.connect_node(Table::get).await;
        };
        let connected = client.connect().await;
        connected.map_err(|error| self.unreachable_error("its controller", &error))
    }

    /// Sends a capability request. A process that serves only the node service may still advertise
    /// a controller service, so UNIMPLEMENTED is treated as having no capabilities.
    async fn query_capabilities<R: VolumeCall>(
        &self,
        connection: &wire::Client,
        request: R,
    ) -> Result<R::Reply, Error> {
        match self.call(connection, request, "").await {
            Ok(reply) => Ok(reply),
            Err(error) if error.detail() == wire::Detail::Unimplemented => Ok(R::Reply::default()),
            Err(error) => {
                let error = Error::from_client_error(&self.name, R::METHOD, &error, str::to_owned);
                Err(error.into_not_sent())
            }
        }
    }

    /// Sends a request for `volume`, and redacts `secrets` from any error.
    pub(super) async fn send<C, R: VolumeCall>(
        &self,
        service: &Service<C>,
        request: R,
        volume: &Volume,
        secrets: &Secrets,
    ) -> Result<R::Reply, Error> {
        self.remember_for_redaction(secrets);
        let result = self
            .call(&service.connection, request, &volume.handle)
            .await;
        let redact = |message: &str| self.redact(message, volume, secrets);
        result.map_err(|error| Error::from_client_error(&self.name, R::METHOD, &error, redact))
    }

    /// Makes a call, and reports it to the observers.
    async fn call<R: VolumeCall>(
        &self,
        connection: &wire::Client,
        request: R,
        volume_handle: &str,
    ) -> Result<R::Reply, wire::Error> {
        let started = Instant::now();
        let result = connection.call_csi(request).await;
        self.shared.observers.notify(&CallReport {
            driver: &self.name,
            method: R::PATH,
            volume_handle,
            error: result.as_ref().err(),
            duration: started.elapsed(),
        });
        result
    }

    /// Like [`send`](Self::send), for a request that carries no volume's settings.
    pub(super) async fn send_for_driver<C, R: VolumeCall>(
        &self,
        service: &Service<C>,
        request: R,
        secrets: &Secrets,
    ) -> Result<R::Reply, Error> {
        let no_volume = Volume::new("", Access::default());
        self.send(service, request, &no_volume, secrets).await
    }

    /// Records `secrets`, so that they are redacted from all later errors of this driver.
    pub(crate) fn remember_for_redaction(&self, secrets: &Secrets) {
        if !secrets.0.is_empty() {
            let sent = &mut lock(&self.shared.connections).sent_secrets;
            sent.entry(self.name.clone()).or_default().remember(secrets);
        }
    }

    pub(super) fn redact(&self, message: &str, volume: &Volume, secrets: &Secrets) -> String {
        let sent = &mut lock(&self.shared.connections).sent_secrets;
        let sent = sent.entry(self.name.clone()).or_default();
        sent.redact(message, volume, secrets)
    }

    /// Converts a path for a request. CSI paths are strings, and they must be absolute because the
    /// driver has a different working directory.
    pub(super) fn path_to_string(&self, path: &Path) -> Result<String, Error> {
        match path.to_str() {
            Some(text) if path.is_absolute() => Ok(text.to_owned()),
            _ => Err(self.final_error(format!("{path:?} must be an absolute path in UTF-8"))),
        }
    }

    pub(super) fn final_error(&self, reason: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Final, &self.name, reason)
    }

    fn not_registered_error(&self) -> Error {
        let reason = "no driver of this name is registered";
        Error::new(ErrorKind::Absent, &self.name, reason)
    }

    fn unreachable_error(&self, peer: &str, error: &CallError) -> Error {
        Error::unreachable(&self.name, peer, error)
    }
}
