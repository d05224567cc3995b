//! The calls on a registration socket.

use super::{Client, Error, limits};
use crate::proto::registration::registration_client::RegistrationClient;
use crate::proto::registration::{InfoRequest, PluginInfo, RegistrationStatus, probe_request};
use crate::transport::Connection;

impl Client {
    /// Calls `GetInfo` as the plugin's host.
    pub async fn get_info(&self) -> Result<PluginInfo, Error> {
        let mut service = self.registration_client();
        let reply = service.get_info(InfoRequest {});
        self.wait_for_reply("GetInfo", limits::GET_INFO_DEADLINE, reply)
            .await
    }

    /// Calls `GetInfo` for a health check or a diagnostic tool. The request is marked so that a
    /// plugin built on `nodeplug-sdk` does not mistake it for a call from its host.
    pub async fn get_info_as_probe(&self) -> Result<PluginInfo, Error> {
        let mut service = self.registration_client();
        let reply = service.get_info(probe_request());
        self.wait_for_reply("GetInfo", limits::GET_INFO_DEADLINE, reply)
            .await
    }

    /// Calls `NotifyRegistrationStatus`.
    ///
    /// The upstream node-driver-registrar exits without replying when it is notified of a failure.
    pub async fn notify_registration_status(
        &self,
        status: RegistrationStatus,
    ) -> Result<(), Error> {
        let mut service = self.registration_client();
        let reply = service.notify_registration_status(status);
        self.wait_for_reply("NotifyRegistrationStatus", limits::NOTIFY_DEADLINE, reply)
            .await?;
        Ok(())
    }

    fn registration_client(&self) -> RegistrationClient<Connection> {
        let limit = self.size_limit_or(limits::MAX_MESSAGE_BYTES);
        RegistrationClient::new(self.connection.clone()).max_decoding_message_size(limit)
    }
}
