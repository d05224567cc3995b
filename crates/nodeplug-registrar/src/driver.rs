//! Connects to the CSI driver, asks for its name, and detects when it stops.

use std::path::Path;
use std::time::Duration;

use nodeplug_sdk::proto::csi::NodeGetInfoResponse;
use nodeplug_util::backoff::Backoff;
use nodeplug_util::text::with_causes;
use nodeplug_wire::SocketFile;
use nodeplug_wire::client::limits::CSI_DEADLINE;
use nodeplug_wire::client::{self, Client};
use tokio::time::{Instant, sleep};

/// The back-off between connection attempts. The delays are short, because pods are waiting for the
/// registration.
pub(crate) const CONNECT_BACKOFF: Backoff =
    Backoff::new(Duration::from_millis(5), Duration::from_millis(50));
/// The back-off between `NodeGetInfo` attempts. The delays grow long, because the driver may call a
/// cloud API on each attempt.
const NODE_INFO_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(120));

/// How often an unchanged reason for waiting is logged again.
const SAME_REASON_INTERVAL: Duration = Duration::from_secs(10);
/// The minimum interval before a different reason is logged. With a crash-looping driver, the
/// reason changes on every attempt.
const NEW_REASON_INTERVAL: Duration = Duration::from_secs(1);

/// A connection to one process of the driver.
pub(crate) struct Driver {
    pub(crate) name: String,
    client: Client,
    socket_file: SocketFile,
}

impl Driver {
    /// Retries [`connect`](Self::connect) until it succeeds, and logs the reason for waiting.
    pub(crate) async fn connect_with_retry(socket: &Path, first_deadline: Duration) -> Self {
        // Double the deadline after each timeout, up to the deadline that the kubelet uses.
        let mut deadline = first_deadline;
        let mut longer_deadlines = Backoff::new(first_deadline.saturating_mul(2), CSI_DEADLINE);

        let mut backoff = CONNECT_BACKOFF;
        let mut logger = WaitReasonLogger::default();
        loop {
            let started = Instant::now();
            match Self::connect(socket, deadline).await {
                Ok(driver) => return driver,
                Err(reason) => logger.log_if_due(reason),
            }
            if started.elapsed() >= deadline {
                deadline = longer_deadlines.next_delay();
            }
            sleep(backoff.next_delay()).await;
        }
    }

    /// Connects to the driver, and calls `GetPluginInfo` with `deadline`.
    pub(crate) async fn connect(socket: &Path, deadline: Duration) -> Result<Self, String> {
        // Identify the socket file before connecting. If the file is replaced between the two
        // steps, `stopped` later detects the replacement, and treats it as a driver restart. If
        // both steps fail, report the connection error, because it is more informative.
        let file = SocketFile::at(socket).await;
        let client = Client::connect(socket).await.map_err(describe_error)?;
        let file = file.map_err(|error| format!("{}: {error}", socket.display()))?;

        let client_with_deadline = client.clone().with_deadline(deadline);
        let info = client_with_deadline
            .get_plugin_info()
            .await
            .map_err(describe_error)?;
        Ok(Self {
            name: info.name,
            client,
            socket_file: file,
        })
    }

    /// Retries `NodeGetInfo` until it succeeds.
    pub(crate) async fn node_info_with_retry(&self) -> NodeGetInfoResponse {
        let mut backoff = NODE_INFO_BACKOFF;
        loop {
            match self.client.node_get_info().await {
                Ok(info) => return info,
                Err(error) => tracing::debug!("{}", describe_error(error)),
            }
            sleep(backoff.next_delay()).await;
        }
    }

    /// Returns once the driver's process has stopped, or its socket has been removed or replaced.
    pub(crate) async fn stopped(&self) {
        tokio::select! {
            () = self.client.closed() => {}
            () = self.socket_file.displaced() => {}
        }
    }
}

/// Calls the driver's `Probe` on a new connection.
pub(crate) async fn probe(socket: &Path, deadline: Duration) -> Result<(), String> {
    let client = Client::connect(socket).await.map_err(describe_error)?;
    probe_to_health(client.with_deadline(deadline).probe().await)
}

/// Converts the result of `Probe` to the result of a health check.
pub(crate) fn probe_to_health(response: Result<bool, client::Error>) -> Result<(), String> {
    match response {
        Ok(true) => Ok(()),
        Ok(false) => Err("the driver reports that it is not ready".into()),
        Err(error) => Err(describe_error(error)),
    }
}

pub(crate) fn describe_error(error: client::Error) -> String {
    with_causes(&error)
}

/// Logs the reason for waiting for the driver, at a much lower rate than the connection attempts.
#[derive(Default)]
pub(crate) struct WaitReasonLogger {
    last_reason: String,
    last_logged: Option<Instant>,
}

impl WaitReasonLogger {
    pub(crate) fn log_if_due(&mut self, reason: String) {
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
