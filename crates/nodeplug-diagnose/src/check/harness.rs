//! The scripted kubelet and the plugin's processes together, which is what a case works on.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::kubelet::{Discovery, Kubelet, Plugin, Root};
use super::process::Instances;
use crate::error::Step;

/// How often to look for the plugin's socket, and for its exit.
const POLL_PERIOD: Duration = Duration::from_millis(10);

/// The first handshake has judged how well a plugin answers these two calls. A later handshake
/// makes them as a kubelet would, but does not wait long for the answers.
const REPEATED_STREAM_DEADLINE: Duration = Duration::from_secs(2);
const REPEATED_NOTIFY_DEADLINE: Duration = Duration::from_secs(1);

/// How long to wait for what a plugin need not do, so that one which does not is not waited for
/// through the whole timeout.
pub(super) const OPTIONAL_WAIT: Duration = Duration::from_secs(2);

/// What was seen in place of a registration.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct NotRegistered(pub(super) String);

pub(super) struct Harness {
    pub(super) instances: Instances,
    pub(super) kubelet: Kubelet,
    /// How long the plugin may take for anything that it must do.
    pub(super) timeout: Duration,
    last_output: Vec<String>,
}

impl Harness {
    /// Starts the kubelet, but not yet the plugin.
    pub(super) fn new(root: Root, command: Vec<String>, timeout: Duration) -> Result<Self, Step> {
        Ok(Self {
            instances: Instances::new(command),
            kubelet: Kubelet::start(root, timeout)?,
            timeout,
            last_output: Vec::new(),
        })
    }

    /// Starts an instance of the plugin, beside any that run.
    pub(super) fn start_plugin(&mut self) -> Result<(), Step> {
        // A call from an earlier instance must not pass for one from this instance.
        self.kubelet.forget_register_calls();
        self.instances.start()
    }

    /// Kills the plugin and removes its sockets, so that the next start is as the first was.
    pub(super) async fn remove_plugin(&mut self) {
        self.instances.kill_all().await;
        self.kubelet.root().remove_stale_sockets();
    }

    /// Waits for a new registration socket, or a call to `Register`.
    pub(super) async fn discover(&mut self, wait: Duration) -> Result<Plugin, NotRegistered> {
        let deadline = Instant::now() + wait;
        let mut latest_obstacle = format!("it did not register within {wait:?}");

        while Instant::now() < deadline {
            match self.kubelet.discover().await {
                Discovery::Found(plugin) => return Ok(plugin),
                Discovery::Obstacle(obstacle) => latest_obstacle = obstacle,
                Discovery::Nothing => {}
            }

            let exit_status = self.instances.exit_status_of_newest();
            // If it has exited, this gives its last output time to come through the pipe.
            sleep(POLL_PERIOD).await;
            if let Some(status) = exit_status {
                self.keep_last_output();
                return Err(NotRegistered(format!("it exited ({status})")));
            }
        }
        Err(NotRegistered(latest_obstacle))
    }

    /// Waits for the plugin to make itself known, and goes through the kubelet's whole handshake.
    pub(super) async fn register(&mut self, wait: Duration) -> Result<Plugin, NotRegistered> {
        let mut plugin = self.discover(wait).await?;

        let always_retry = |_: &_| true;
        let answer = plugin
            .wait_for_endpoint(wait, self.timeout, always_retry)
            .await;
        if let Err(failure) = answer {
            return Err(NotRegistered(failure.message));
        }

        if plugin.is_device_plugin() {
            let _ = plugin.open_stream(REPEATED_STREAM_DEADLINE).await;
        }
        let _ = timeout(REPEATED_NOTIFY_DEADLINE, plugin.notify_registered()).await;
        Ok(plugin)
    }

    /// Keeps what the newest instance has last written, for the report.
    pub(super) fn keep_last_output(&mut self) {
        self.last_output = self.instances.output_of_newest();
    }

    pub(super) fn into_last_output(self) -> Vec<String> {
        self.last_output
    }
}
