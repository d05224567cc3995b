//! The calls on a registration socket.

use super::{Client, Error, limits};
use crate::proto::registration::registration_client::RegistrationClient;
use crate::proto::registration::{InfoRequest, PluginInfo, RegistrationStatus, probe_request};
use crate::transport::Connection;

impl Client {
    /// `GetInfo`, as the plugin's host.
    pub async fn get_info(&self) -> Result<PluginInfo, Error> {
        let mut service = self.registration();
        let reply = service.get_info(InfoRequest {});
        self.call("GetInfo", limits::GET_INFO_DEADLINE, reply).await
    }

    /// `GetInfo` from a health check or a diagnosis. Our SDK does not take it for its host's call.
    pub async fn get_info_as_probe(&self) -> Result<PluginInfo, Error> {
        let mut service = self.registration();
        let reply = service.get_info(probe_request());
        self.call("GetInfo", limits::GET_INFO_DEADLINE, reply).await
    }

    /// `NotifyRegistrationStatus`.
    ///
    /// Upstream's registrar exits when it hears of a failure, and sends no reply.
    pub async fn notify_registration_status(
        &self,
        status: RegistrationStatus,
    ) -> Result<(), Error> {
        let mut service = self.registration();
        let reply = service.notify_registration_status(status);
        self.call("NotifyRegistrationStatus", limits::NOTIFY_DEADLINE, reply)
            .await?;
        Ok(())
    }

    fn registration(&self) -> RegistrationClient<Connection> {
        let limit = self.size_limit_or(limits::MAX_MESSAGE);
        RegistrationClient::new(self.connection.clone()).max_decoding_message_size(limit)
    }
}
