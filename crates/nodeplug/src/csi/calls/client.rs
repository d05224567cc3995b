//! Finds the socket for each call, and caches the capabilities of the process that serves it.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nodeplug_wire::client::{self as wire, VolumeCall};
use nodeplug_wire::proto::csi::plugin_capability::service;
use nodeplug_wire::proto::csi::{
    ControllerGetCapabilitiesRequest, GetPluginCapabilitiesRequest, NodeGetCapabilitiesRequest,
};

use super::capabilities::{self, Capabilities, ControllerCapabilities, NodeCapabilities};
use super::error::{Error, ErrorKind};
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
/// Each call goes to the instance that is active at that moment, has a deadline of 2 minutes, and
/// is sent only once. The caller is responsible for ordering the calls, for having at most one in
/// flight for each volume, and for remembering what it has done.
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
}

/// The state that is kept between calls, keyed by driver name.
#[derive(Debug, Default)]
pub(crate) struct Connections {
    separate_controllers: HashMap<String, Arc<SharedClient>>,
    nodes: HashMap<String, Service<NodeCapabilities>>,
    controllers: HashMap<String, Service<ControllerCapabilities>>,
    /// The secrets to redact. They outlive a driver instance, because its successor takes over the
    /// mounts and may quote the same secrets in an error.
    sent_secrets: HashMap<String, SentSecrets>,
}

impl Connections {
    pub(crate) fn set_controller(&mut self, driver: String, socket: PathBuf) {
        let client = SharedClient::new(socket, None);
        self.separate_controllers.insert(driver, client);
    }

    /// Drops the connections to an instance that has been deregistered.
    pub(crate) fn forget(&mut self, driver: &str) {
        self.nodes.remove(driver);
        self.controllers.remove(driver);
    }
}

/// A connection, and the capabilities of the process that serves it. An upgrade may change the
/// capabilities, but always requires a new connection.
#[derive(Debug, Clone)]
pub(super) struct Service<C> {
    connection: wire::Client,
    pub(super) capabilities: C,
}

impl<C: Clone> Service<C> {
    fn if_same_connection(&self, connection: &wire::Client) -> Option<Self> {
        if self.connection.is_closed() || self.connection.file() != connection.file() {
            return None;
        }
        Some(self.clone())
    }
}

impl Client {
    pub(crate) fn new(name: String, shared: SharedState) -> Self {
        Self { name, shared }
    }

    /// Returns the driver's capabilities. They are queried once for each connection.
    pub async fn capabilities(&self) -> Result<Capabilities, Error> {
        Ok(Capabilities {
            node: self.node().await?.capabilities,
            controller: self.controller().await?.capabilities,
        })
    }

    /// Returns the node service's capabilities. This works even if the controller is unavailable.
    pub(crate) async fn node_capabilities(&self) -> Result<NodeCapabilities, Error> {
        Ok(self.node().await?.capabilities)
    }

    /// Returns the node information that the active instance has reported.
    pub(crate) fn driver(&self) -> Result<Driver, Error> {
        match lock(&self.shared.table).get(&self.name) {
            Some(entry) => Ok(entry.driver.clone()),
            None => Err(self.not_registered()),
        }
    }

    pub(super) async fn node(&self) -> Result<Service<NodeCapabilities>, Error> {
        self.node_on(self.connect_node(Table::get).await?).await
    }

    /// Returns the node service for an unpublish or an unstage, even if the driver is not active
    /// yet. A driver becomes active only after its registration has been written to the cluster,
    /// and an unmount must not depend on the API server.
    pub(super) async fn node_for_teardown(&self) -> Result<Service<NodeCapabilities>, Error> {
        self.node_on(self.connect_node(Table::get_or_pending).await?)
            .await
    }

    async fn node_on(&self, connection: wire::Client) -> Result<Service<NodeCapabilities>, Error> {
        if let Some(known) = lock(&self.shared.connections).nodes.get(&self.name)
            && let Some(service) = known.if_same_connection(&connection)
        {
            return Ok(service);
        }

        let reply = self
            .query_capabilities(&connection, NodeGetCapabilitiesRequest {})
            .await?;
        let capabilities = NodeCapabilities::of(&reply);
        let service = Service {
            connection,
            capabilities,
        };
        let nodes = &mut lock(&self.shared.connections).nodes;
        nodes.insert(self.name.clone(), service.clone());
        Ok(service)
    }

    pub(super) async fn controller(&self) -> Result<Service<ControllerCapabilities>, Error> {
        let connection = self.connect_controller().await?;
        if let Some(known) = lock(&self.shared.connections).controllers.get(&self.name)
            && let Some(service) = known.if_same_connection(&connection)
        {
            return Ok(service);
        }

        let plugin = self
            .query_capabilities(&connection, GetPluginCapabilitiesRequest {})
            .await?;
        let mut capabilities = ControllerCapabilities::default();
        if capabilities::has_service(&plugin, service::Type::ControllerService) {
            let request = ControllerGetCapabilitiesRequest {};
            capabilities = ControllerCapabilities::of(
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
        let plugin = entry.ok_or_else(|| self.not_registered())?;
        let connected = plugin.connect_endpoint().await;
        connected.map_err(|error| self.unreachable("the driver", &error))
    }

    async fn connect_controller(&self) -> Result<wire::Client, Error> {
        let separate = lock(&self.shared.connections)
            .separate_controllers
            .get(&self.name)
            .cloned();
        let Some(socket) = separate else {
            return self.connect_node(Table::get).await;
        };
        let connected = socket.connect().await;
        connected.map_err(|error| self.unreachable("its controller", &error))
    }

    /// Sends a capability request. A process that serves only the node service may still advertise
    /// a controller service, so UNIMPLEMENTED is treated as having no capabilities.
    async fn query_capabilities<R: VolumeCall>(
        &self,
        connection: &wire::Client,
        request: R,
    ) -> Result<R::Reply, Error> {
        match connection.call_for_volume(request).await {
            Ok(reply) => Ok(reply),
            Err(error) if error.detail() == wire::Detail::Unimplemented => Ok(R::Reply::default()),
            Err(error) => {
                let error = Error::of_call(&self.name, R::METHOD, &error, str::to_owned);
                Err(error.before_call())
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
        self.hide_from_errors(secrets);
        let result = service.connection.call_for_volume(request).await;
        let redact = |message: &str| self.redact(message, volume, secrets);
        result.map_err(|error| Error::of_call(&self.name, R::METHOD, &error, redact))
    }

    /// Redacts these secrets from all later errors of this driver.
    pub(crate) fn hide_from_errors(&self, secrets: &Secrets) {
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
    pub(super) fn path(&self, path: &Path) -> Result<String, Error> {
        match path.to_str() {
            Some(text) if path.is_absolute() => Ok(text.to_owned()),
            _ => Err(self.invalid(format!("{path:?} must be an absolute path in UTF-8"))),
        }
    }

    pub(super) fn invalid(&self, reason: impl std::fmt::Display) -> Error {
        Error::new(ErrorKind::Final, &self.name, reason)
    }

    fn not_registered(&self) -> Error {
        let reason = "no driver of this name is registered";
        Error::new(ErrorKind::Absent, &self.name, reason)
    }

    fn unreachable(&self, who: &str, error: &CallError) -> Error {
        Error::unreachable(&self.name, who, error)
    }
}
