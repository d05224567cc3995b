//! Calls to the CSI driver.

use std::path::Path;
use std::time::Duration;

use nodeplug_sdk::proto::csi::identity_client::IdentityClient;
use nodeplug_sdk::proto::csi::node_client::NodeClient;
use nodeplug_sdk::proto::csi::{
    GetPluginInfoRequest, NodeGetInfoRequest, NodeGetInfoResponse, ProbeRequest,
};
use nodeplug_sdk::tonic::{Response, Status};
use nodeplug_wire::call::MAX_REPLY;
use nodeplug_wire::text::with_causes;
use nodeplug_wire::{Connection, SocketFile};
use tokio::time::{Instant, sleep};

const FIRST_POLL: Duration = Duration::from_millis(5);
const LONGEST_POLL: Duration = Duration::from_millis(50);
const REMINDER: Duration = Duration::from_secs(10);
/// The kubelet's own deadline for `NodeGetInfo`.
const LONGEST_DEADLINE: Duration = Duration::from_secs(120);

/// One life of the driver's process.
pub(crate) struct Driver {
    pub(crate) name: String,
    connection: Connection,
    file: SocketFile,
}

pub(crate) async fn call<T>(
    method: &'static str,
    deadline: Duration,
    reply: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, String> {
    nodeplug_wire::call::call(method, deadline, reply)
        .await
        .map_err(|error| error.to_string())
}

pub(crate) async fn dial(socket: &Path) -> Result<Connection, String> {
    Connection::dial(socket)
        .await
        .map_err(|error| with_causes(&error))
}

impl Driver {
    /// Waits without end, and says why whenever the reason changes, and every 10 s.
    pub(crate) async fn wait_for(socket: &Path, mut deadline: Duration) -> Self {
        let (mut poll, mut told) = (FIRST_POLL, None::<(String, Instant)>);
        loop {
            let started = Instant::now();
            let reason = match Self::connect(socket, deadline).await {
                Ok(driver) => return driver,
                Err(reason) => reason,
            };
            if started.elapsed() >= deadline {
                deadline = LONGEST_DEADLINE.min(deadline * 2);
            }
            if told.as_ref().is_none_or(|(last, at)| {
                at.elapsed()
                    >= if *last == reason {
                        REMINDER
                    } else {
                        REMINDER / 10
                    }
            }) {
                tracing::warn!("waiting for the driver at -csi-address: {reason}");
                told = Some((reason, Instant::now()));
            }
            sleep(poll).await;
            poll = LONGEST_POLL.min(poll * 2);
        }
    }

    pub(crate) async fn connect(socket: &Path, deadline: Duration) -> Result<Self, String> {
        // The file comes first: if it is replaced in between, that is then seen as a restart.
        let (file, connection) = (SocketFile::at(socket), dial(socket).await?);
        let file = file.map_err(|error| format!("{}: {error}", socket.display()))?;
        let mut client =
            IdentityClient::new(connection.clone()).max_decoding_message_size(MAX_REPLY);
        let name = call(
            "GetPluginInfo",
            deadline,
            client.get_plugin_info(GetPluginInfoRequest {}),
        )
        .await?
        .name;
        Ok(Self {
            name,
            connection,
            file,
        })
    }

    /// Asks until it is answered.
    pub(crate) async fn node_info(&self) -> NodeGetInfoResponse {
        let mut client =
            NodeClient::new(self.connection.clone()).max_decoding_message_size(MAX_REPLY);
        let mut pause = Duration::from_secs(1);
        loop {
            match call(
                "NodeGetInfo",
                LONGEST_DEADLINE,
                client.node_get_info(NodeGetInfoRequest {}),
            )
            .await
            {
                Ok(info) => return info,
                Err(reason) => tracing::debug!("{reason}"),
            }
            sleep(pause).await;
            pause = LONGEST_DEADLINE.min(pause * 2);
        }
    }

    pub(crate) async fn stopped(&self) {
        tokio::select! {
            () = self.connection.closed() => {}
            () = self.file.displaced() => {}
        }
    }
}

pub(crate) async fn probe(socket: &Path, deadline: Duration) -> Result<(), String> {
    let mut client = IdentityClient::new(dial(socket).await?).max_decoding_message_size(MAX_REPLY);
    let is_ready = call("Probe", deadline, client.probe(ProbeRequest {}))
        .await?
        .ready
        .is_none_or(|ready| ready.value);
    if is_ready {
        Ok(())
    } else {
        Err("the driver says that it is not ready".into())
    }
}
