//! The calls on a registration socket.

use tonic::Request;

use super::{Client, Error, Method, limits};
use crate::proto::registration::{
    InfoRequest, PluginInfo, RegistrationStatus, RegistrationStatusResponse, probe_request,
};

const GET_INFO: Method = Method::new(
    "/pluginregistration.Registration/GetInfo",
    limits::GET_INFO_DEADLINE,
);
const NOTIFY: Method = Method::new(
    "/pluginregistration.Registration/NotifyRegistrationStatus",
    limits::NOTIFY_DEADLINE,
);

impl Client {
    /// Calls `GetInfo` as the plugin's host.
    pub async fn get_info(&self) -> Result<PluginInfo, Error> {
        self.call(GET_INFO, Request::new(InfoRequest {})).await
    }

    /// Calls `GetInfo` for a health check or a diagnostic tool. The request is marked so that a
    /// plugin built on `nodeplug-sdk` does not mistake it for a call from its host.
    pub async fn get_info_as_probe(&self) -> Result<PluginInfo, Error> {
        self.call(GET_INFO, probe_request()).await
    }

    /// Calls `NotifyRegistrationStatus`.
    ///
    /// The upstream node-driver-registrar exits without replying when it is notified of a failure.
    pub async fn notify_registration_status(
        &self,
        status: RegistrationStatus,
    ) -> Result<(), Error> {
        let RegistrationStatusResponse {} = self.call(NOTIFY, Request::new(status)).await?;
        Ok(())
    }
}
