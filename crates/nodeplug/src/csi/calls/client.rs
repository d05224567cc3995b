//! Finds the socket for each call, and what the process behind it can do.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use nodeplug_wire::client::{self as wire, VolumeCall};
use nodeplug_wire::proto::csi_volumes::plugin_capability::service;
use nodeplug_wire::proto::csi_volumes::{
    ControllerGetCapabilitiesRequest, GetPluginCapabilitiesRequest, NodeGetCapabilitiesRequest,
};
use nodeplug_wire::text::with_causes;

use super::capabilities::{self, Capabilities, ControllerCapabilities, NodeCapabilities};
use super::error::{Error, ErrorKind};
use super::redaction::SentSecrets;
use super::secrets::Secrets;
use super::volume::Volume;
use crate::csi::driver::Driver;
use crate::csi::table::{Entry, Table};
use crate::plugin::{CallError, SharedClient};
use crate::runtime::lock;

/// Makes the calls for volumes on one driver. Get it from
/// [`Drivers::client`](crate::csi::Drivers::client).
///
/// Each call goes to the instance that is active at that moment, and has 2 minutes. It is sent
/// once: the caller keeps the order of calls, has one in flight for each volume, and remembers what
/// it has done. [`volume::Manager`](crate::volume::Manager) does all of that.
///
/// Dropping the future of a call leaves its result [uncertain](ErrorKind::Uncertain).
///
/// # Errors
///
/// Every call fails with an [`Error`], whose kind says what the driver may have done.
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
    reach: Reach,
}

/// What it takes to reach any driver. Clones share it.
#[derive(Debug, Clone, Default)]
pub(crate) struct Reach {
    pub(in crate::csi) table: Arc<Mutex<Table>>,
    pub(crate) connections: Arc<Mutex<Connections>>,
}

/// What is kept between calls, by the driver's name.
#[derive(Debug, Default)]
pub(crate) struct Connections {
    separate_controllers: HashMap<String, Arc<SharedClient>>,
    nodes: HashMap<String, Service<NodeCapabilities>>,
    controllers: HashMap<String, Service<ControllerCapabilities>>,
    /// These outlive an instance, since its successor takes over its mounts.
    sent_secrets: HashMap<String, SentSecrets>,
}

impl Connections {
    pub(crate) fn set_controller(&mut self, driver: String, socket: PathBuf) {
        let client = SharedClient::new(socket, None);
        self.separate_controllers.insert(driver, client);
    }

    /// Lets go of the connections to an instance that has left.
    pub(crate) fn forget(&mut self, driver: &str) {
        self.nodes.remove(driver);
        self.controllers.remove(driver);
    }
}

/// A connection, with the capabilities of the process at its other end. An upgrade may change
/// them, and always takes a new connection.
#[derive(Debug, Clone)]
pub(super) struct Service<C> {
    connection: wire::Client,
    pub(super) can: C,
}

impl<C: Clone> Service<C> {
    fn if_still_on(&self, connection: &wire::Client) -> Option<Self> {
        if self.connection.is_closed() || self.connection.file() != connection.file() {
            return None;
        }
        Some(self.clone())
    }
}

impl Client {
    pub(crate) fn new(name: String, reach: Reach) -> Self {
        Self { name, reach }
    }

    /// The optional calls that the driver has. They are asked for once on each connection.
    pub async fn capabilities(&self) -> Result<Capabilities, Error> {
        Ok(Capabilities {
            node: self.node().await?.can,
            controller: self.controller().await?.can,
        })
    }

    /// Does not need the controller to be there.
    pub(crate) async fn node_capabilities(&self) -> Result<NodeCapabilities, Error> {
        Ok(self.node().await?.can)
    }

    /// What the active instance has said of this node.
    pub(crate) fn driver(&self) -> Result<Driver, Error> {
        match lock(&self.reach.table).get(&self.name) {
            Some(entry) => Ok(entry.driver.clone()),
            None => Err(self.not_registered()),
        }
    }

    pub(super) async fn node(&self) -> Result<Service<NodeCapabilities>, Error> {
        self.node_on(self.connect_node(Table::get).await?).await
    }

    /// For a call that undoes a mount. A driver becomes active only once the cluster knows of it,
    /// and an unmount must not depend on the API server.
    pub(super) async fn node_for_undoing(&self) -> Result<Service<NodeCapabilities>, Error> {
        self.node_on(self.connect_node(Table::get_or_pending).await?)
            .await
    }

    async fn node_on(&self, connection: wire::Client) -> Result<Service<NodeCapabilities>, Error> {
        if let Some(known) = lock(&self.reach.connections).nodes.get(&self.name)
            && let Some(service) = known.if_still_on(&connection)
        {
            return Ok(service);
        }

        let reply = self.ask(&connection, NodeGetCapabilitiesRequest {}).await?;
        let can = NodeCapabilities::of(&reply);
        let service = Service { connection, can };
        let nodes = &mut lock(&self.reach.connections).nodes;
        nodes.insert(self.name.clone(), service.clone());
        Ok(service)
    }

    pub(super) async fn controller(&self) -> Result<Service<ControllerCapabilities>, Error> {
        let connection = self.connect_controller().await?;
        if let Some(known) = lock(&self.reach.connections).controllers.get(&self.name)
            && let Some(service) = known.if_still_on(&connection)
        {
            return Ok(service);
        }

        let plugin = self
            .ask(&connection, GetPluginCapabilitiesRequest {})
            .await?;
        let mut can = ControllerCapabilities::default();
        if capabilities::has_service(&plugin, service::Type::ControllerService) {
            let request = ControllerGetCapabilitiesRequest {};
            can = ControllerCapabilities::of(&plugin, &self.ask(&connection, request).await?);
        }
        let service = Service { connection, can };
        let controllers = &mut lock(&self.reach.connections).controllers;
        controllers.insert(self.name.clone(), service.clone());
        Ok(service)
    }

    async fn connect_node(
        &self,
        find: for<'a> fn(&'a Table, &str) -> Option<&'a Entry>,
    ) -> Result<wire::Client, Error> {
        let entry = find(&lock(&self.reach.table), &self.name).map(|entry| entry.plugin.clone());
        let plugin = entry.ok_or_else(|| self.not_registered())?;
        let connected = plugin.connect_endpoint().await;
        connected.map_err(|error| self.unreachable("the driver", &error))
    }

    async fn connect_controller(&self) -> Result<wire::Client, Error> {
        let separate = lock(&self.reach.connections)
            .separate_controllers
            .get(&self.name)
            .cloned();
        let Some(socket) = separate else {
            return self.connect_node(Table::get).await;
        };
        let connected = socket.connect().await;
        connected.map_err(|error| self.unreachable("its controller", &error))
    }

    /// Asks for capabilities. A process that serves only the node may name a controller all the
    /// same, so a call that is missing means that there are none.
    async fn ask<R: VolumeCall>(
        &self,
        connection: &wire::Client,
        request: R,
    ) -> Result<R::Reply, Error> {
        match connection.call_for_volume(request).await {
            Ok(reply) => Ok(reply),
            Err(error) if error.kind() == wire::ErrorKind::Unimplemented => Ok(R::Reply::default()),
            Err(error) => {
                let error = Error::of_call(&self.name, R::METHOD, &error, str::to_owned);
                Err(error.before_call())
            }
        }
    }

    /// Sends a request about `volume` that carries `secrets`.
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

    /// Keeps these secrets out of all later errors of the driver.
    pub(crate) fn hide_from_errors(&self, secrets: &Secrets) {
        if !secrets.0.is_empty() {
            let sent = &mut lock(&self.reach.connections).sent_secrets;
            sent.entry(self.name.clone()).or_default().remember(secrets);
        }
    }

    pub(super) fn redact(&self, message: &str, volume: &Volume, secrets: &Secrets) -> String {
        let sent = &mut lock(&self.reach.connections).sent_secrets;
        let sent = sent.entry(self.name.clone()).or_default();
        sent.redact(message, volume, secrets)
    }

    /// CSI has paths as text, and a driver has another working directory.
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
        let reason = format!("{who} is not there: {}", with_causes(error));
        Error::new(ErrorKind::Absent, &self.name, reason)
    }
}
