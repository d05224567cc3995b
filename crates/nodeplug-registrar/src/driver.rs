//! Finds the CSI driver, asks who it is, and notices when it stops.

use std::path::Path;
use std::time::Duration;

use nodeplug_sdk::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::SocketFile;
use nodeplug_wire::backoff::Backoff;
use nodeplug_wire::client::limits::CSI_DEADLINE;
use nodeplug_wire::client::{self, Client};
use nodeplug_wire::text::with_causes;
use tokio::time::{Instant, sleep};

/// The delays between tries to connect. They are short, since pods wait for the registration.
pub(crate) const CONNECT_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(5), Duration::from_millis(50));
/// The delays between tries of `NodeGetInfo`. They grow long, since it may call a cloud's API.
const NODE_INFO_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(120));

/// How often the same reason for waiting is logged.
const SAME_REASON_INTERVAL: Duration = Duration::from_secs(10);
/// How soon another reason is logged. A driver that keeps crashing changes it at every try.
const NEW_REASON_INTERVAL: Duration = Duration::from_secs(1);

/// A connection to one process of the driver.
pub(crate) struct Driver {
    pub(crate) name: String,
    client: Client,
    file: SocketFile,
}

impl Driver {
    /// Tries to [`connect`](Self::connect) until that succeeds, and logs why it has to wait.
    pub(crate) async fn wait_for(socket: &Path, first_deadline: Duration) -> Self {
        // A slow driver gets twice as long after each time-out, up to what the kubelet gives it.
        let mut deadline = first_deadline;
        let mut longer_deadlines = Backoff::new(first_deadline.saturating_mul(2), CSI_DEADLINE);

        let mut backoff = CONNECT_BACKOFF;
        let mut log = WaitLog::default();
        loop {
            let started = Instant::now();
            match Self::connect(socket, deadline).await {
                Ok(driver) => return driver,
                Err(reason) => log.report(reason),
            }
            if started.elapsed() >= deadline {
                deadline = longer_deadlines.next_delay();
            }
            sleep(backoff.next_delay()).await;
        }
    }

    /// Connects, and gives the driver `deadline` to tell its name.
    pub(crate) async fn connect(socket: &Path, deadline: Duration) -> Result<Self, String> {
        // The file comes first: if it is replaced before we connect, that is seen as a restart.
        // Its error comes second, since that of connecting says more.
        let file = SocketFile::at_async(socket).await;
        let client = Client::connect(socket).await.map_err(describe)?;
        let file = file.map_err(|error| format!("{}: {error}", socket.display()))?;

        let with_deadline = client.clone().with_deadline(deadline);
        let info = with_deadline.get_plugin_info().await.map_err(describe)?;
        Ok(Self {
            name: info.name,
            client,
            file,
        })
    }

    /// Calls `NodeGetInfo` until it is answered.
    pub(crate) async fn node_info(&self) -> NodeGetInfoResponse {
        let mut backoff = NODE_INFO_BACKOFF;
        loop {
            match self.client.node_get_info().await {
                Ok(info) => return info,
                Err(error) => tracing::debug!("{}", describe(error)),
            }
            sleep(backoff.next_delay()).await;
        }
    }

    /// Returns once this process has stopped, or its socket has been removed or replaced.
    pub(crate) async fn stopped(&self) {
        tokio::select! {
            () = self.client.closed() => {}
            () = self.file.displaced() => {}
        }
    }
}

/// Asks the driver whether it is ready, on a connection of its own.
pub(crate) async fn probe(socket: &Path, deadline: Duration) -> Result<(), String> {
    let client = Client::connect(socket).await.map_err(describe)?;
    readiness(client.with_deadline(deadline).probe().await)
}

/// What the result of `Probe` means for a health check.
pub(crate) fn readiness(answer: Result<bool, client::Error>) -> Result<(), String> {
    match answer {
        Ok(true) => Ok(()),
        Ok(false) => Err("the driver says that it is not ready".into()),
        Err(error) => Err(describe(error)),
    }
}

pub(crate) fn describe(error: client::Error) -> String {
    with_causes(&error)
}

/// Logs why the driver is waited for, far less often than it is tried.
#[derive(Default)]
pub(crate) struct WaitLog {
    last_reason: String,
    last_logged: Option<Instant>,
}

impl WaitLog {
    pub(crate) fn report(&mut self, reason: String) {
        let interval = if reason == self.last_reason {
            SAME_REASON_INTERVAL
        } else {
            NEW_REASON_INTERVAL
        };
        if let Some(last_logged) = self.last_logged
            && last_logged.elapsed() < interval
        {
            return;
        }

        tracing::warn!("waiting for the driver at -csi-address: {reason}");
        self.last_reason = reason;
        self.last_logged = Some(Instant::now());
    }
}
