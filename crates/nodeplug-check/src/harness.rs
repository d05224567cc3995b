//! Combines the scripted kubelet with the plugin's processes. Every case operates on a [`Harness`].

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::kubelet::{DiscoveryFailure, Identity, Kubelet, Mechanism, Plugin, Server};
use super::process::{self, Instances};
use crate::error::FailedStep;

/// How often to poll for the plugin's sockets and for its exit.
const POLL_PERIOD: Duration = Duration::from_millis(10);
/// How long to wait for a further plugin after the latest one has appeared. One command may start
/// several plugins.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
/// How long a plugin process may keep running after the command that started it has exited.
const ORPHAN_EXIT_DEADLINE: Duration = Duration::from_secs(1);

/// The deadlines of `ListAndWatch` and `NotifyRegistrationStatus` in later handshakes. The first
/// handshake has already tested these calls. Later handshakes still make them, as a kubelet would,
/// but do not wait long for the responses.
const REPEATED_STREAM_DEADLINE: Duration = Duration::from_secs(2);
const REPEATED_NOTIFY_DEADLINE: Duration = Duration::from_secs(1);

/// How long to wait for behaviour that is recommended but not required. The wait is shorter than
/// the default timeout, so that a plugin without that behaviour does not slow the check down.
pub(super) const OPTIONAL_BEHAVIOUR_WAIT: Duration = Duration::from_secs(2);

pub(super) type Plugins = BTreeMap<Identity, Plugin>;

/// A plugin process has outlived the command that started it, which means that our signals do not
/// reach the process.
#[derive(Debug, Clone, thiserror::Error)]
#[error(
    "{0} is still running after the command exited, so signals do not reach it and you have to \
     stop it manually. Run the plugin directly, or pass its image with --image"
)]
pub(super) struct SurvivingProcess(Server);

pub(super) struct Harness {
    pub(super) instances: Instances,
    pub(super) kubelet: Kubelet,
    /// How long the plugin may take for each required step.
    pub(super) timeout: Duration,
    /// How long the plugin's first start took.
    pub(super) startup_duration: Duration,
    /// The plugins that must register again after each disruption, such as a kubelet restart.
    pub(super) expected: BTreeSet<Identity>,
    /// The expected plugins that are currently registered. When a case makes the kubelet lose a
    /// registration, that case removes the plugin from this map.
    pub(super) registered: Plugins,
    /// Every plugin that has been discovered so far.
    pub(super) discovered: BTreeSet<Identity>,
    /// The processes that have served a plugin and are not yet known to have exited.
    servers: Vec<Server>,
    /// Whether the plugin has been sent secrets. Drivers often log their requests, so the plugin's
    /// output is then left out of the report.
    pub(super) may_print_secrets: bool,
    last_wait: WaitRecord,
    last_output: Vec<String>,
}

/// What happened while the harness waited for plugins. It is kept to explain why a plugin did not
/// register.
#[derive(Default)]
struct WaitRecord {
    duration: Duration,
    exit_message: Option<String>,
    failed_handshakes: BTreeMap<Identity, String>,
    failed_sockets: BTreeMap<PathBuf, DiscoveryFailure>,
}

impl Harness {
    pub(super) fn new(kubelet: Kubelet, instances: Instances, timeout: Duration) -> Self {
        Self {
            instances,
            kubelet,
            timeout,
            startup_duration: Duration::ZERO,
            expected: BTreeSet::new(),
            registered: Plugins::new(),
            discovered: BTreeSet::new(),
            servers: Vec::new(),
            may_print_secrets: false,
            last_wait: WaitRecord::default(),
            last_output: Vec::new(),
        }
    }

    /// Starts an instance of the plugin. Existing instances keep running.
    pub(super) fn start_plugin(&mut self) -> Result<(), FailedStep> {
        self.kubelet.socket_mut().discard_queued_calls();
        self.instances.start()
    }

    /// Kills the plugin with SIGKILL, which leaves its sockets behind.
    pub(super) async fn kill_plugin(&mut self) -> Result<(), SurvivingProcess> {
        self.instances.kill_all().await;
        self.registered.clear();
        self.ensure_servers_exited().await
    }

    /// Checks that no plugin process is still running. Call this after every instance has exited.
    pub(super) async fn ensure_servers_exited(&mut self) -> Result<(), SurvivingProcess> {
        wait_for_exit(&self.servers).await?;
        self.servers.clear();
        Ok(())
    }

    /// Discovers the plugins after the first start, without running their handshakes. Waits for
    /// `count` plugins, and then until no new plugin has appeared for [`QUIET_PERIOD`].
    pub(super) async fn discover_initial_plugins(&mut self, count: usize) -> Plugins {
        let started = Instant::now();
        let mut plugins = Plugins::new();
        self.last_wait = WaitRecord::new(self.timeout);

        loop {
            for plugin in self.poll_plugins().await {
                if plugins.insert(plugin.identity(), plugin).is_none() {
                    self.startup_duration = started.elapsed();
                }
            }

            let mut failed_sockets = self.last_wait.failed_sockets.values();
            let is_registering =
                failed_sockets.any(|socket| socket.mechanism == Mechanism::KubeletSocket);
            let wait_limit = if plugins.len() < count || is_registering {
                self.timeout
            } else {
                self.startup_duration + QUIET_PERIOD
            };
            if started.elapsed() >= wait_limit || self.sleep_and_check_exit().await {
                return plugins;
            }
        }
    }

    /// Registers plugins as they appear, until all expected plugins are registered or `wait` has
    /// elapsed.
    pub(super) async fn register_all(&mut self, wait: Duration) {
        self.register_all_until(wait, |_| true).await;
    }

    /// Like [`register_all`](Self::register_all), but also waits until every plugin meets
    /// `condition`.
    pub(super) async fn register_all_until(
        &mut self,
        wait: Duration,
        condition: impl Fn(&Plugin) -> bool,
    ) {
        let deadline = Instant::now() + wait;
        self.last_wait = WaitRecord::new(wait);

        loop {
            for plugin in self.poll_plugins().await {
                if self.expected.contains(&plugin.identity()) {
                    self.handshake(plugin, wait).await;
                }
            }
            let is_done = self.all_registered() && self.registered.values().all(&condition);
            if is_done || Instant::now() >= deadline || self.sleep_and_check_exit().await {
                return;
            }
        }
    }

    pub(super) fn all_registered(&self) -> bool {
        self.registered.len() == self.expected.len()
    }

    /// Explains why the given plugin did not register during the last wait. With `None`, explains
    /// why no further plugin registered.
    pub(super) fn why_not_registered(&self, identity: Option<&Identity>) -> String {
        let wait = &self.last_wait;
        let failure = identity.and_then(|identity| wait.failed_handshakes.get(identity));
        let discovery_failure = wait
            .failed_sockets
            .values()
            .next()
            .map(|socket| &socket.reason);
        match wait.exit_message.as_ref().or(failure).or(discovery_failure) {
            Some(reason) => reason.clone(),
            None => format!("the plugin did not register within {:?}", wait.duration),
        }
    }

    /// Takes the sockets that were found during the last wait but could not be registered.
    pub(super) fn take_failed_sockets(&mut self) -> BTreeMap<PathBuf, DiscoveryFailure> {
        mem::take(&mut self.last_wait.failed_sockets)
    }

    /// Records a plugin as registered and expected, after its handshake has completed.
    pub(super) async fn mark_registered(&mut self, mut plugin: Plugin) {
        plugin.record_servers().await;
        self.servers.extend(plugin.servers().cloned());
        self.kubelet.socket_mut().track_stream(&plugin);
        self.expected.insert(plugin.identity());
        self.registered.insert(plugin.identity(), plugin);
    }

    async fn poll_plugins(&mut self) -> Vec<Plugin> {
        let discovery = self.kubelet.discover().await;
        self.last_wait.failed_sockets = discovery.failed_sockets;
        self.discovered
            .extend(discovery.plugins.iter().map(Plugin::identity));
        discovery.plugins
    }

    async fn handshake(&mut self, mut plugin: Plugin, wait: Duration) {
        let always_retry = |_: &_| true;
        let response = plugin.wait_for_endpoint(wait, self.timeout, always_retry);
        if let Err(failure) = response.await {
            let failures = &mut self.last_wait.failed_handshakes;
            failures.insert(plugin.identity(), failure.message);
            return;
        }

        if plugin.is_device_plugin() {
            let _ = plugin.open_stream(REPEATED_STREAM_DEADLINE).await;
        }
        let _ = timeout(REPEATED_NOTIFY_DEADLINE, plugin.notify_registered()).await;
        self.mark_registered(plugin).await;
    }

    /// Sleeps for one poll period, and returns whether the newest instance has exited.
    async fn sleep_and_check_exit(&mut self) -> bool {
        let exit_status = self.instances.exit_status_of_newest();
        // Sleep after reading the status, so that an exited plugin's last output has time to arrive
        // through the pipe.
        sleep(POLL_PERIOD).await;

        let Some(status) = exit_status else {
            return false;
        };
        self.save_last_output();
        self.last_wait.exit_message = Some(format!("the plugin exited ({status})"));
        true
    }

    /// Saves the newest instance's last output for the report.
    pub(super) fn save_last_output(&mut self) {
        self.last_output = if self.may_print_secrets {
            vec!["(not shown, because the driver was sent secrets)".into()]
        } else {
            self.instances.output_of_newest()
        };
    }

    pub(super) fn take_last_output(&mut self) -> Vec<String> {
        mem::take(&mut self.last_output)
    }
}

impl WaitRecord {
    fn new(duration: Duration) -> Self {
        Self {
            duration,
            ..Self::default()
        }
    }
}

/// Waits briefly for `servers` to exit, after the command that started them has exited. Returns an
/// error if a server keeps running.
pub(super) async fn wait_for_exit(servers: &[Server]) -> Result<(), SurvivingProcess> {
    let deadline = Instant::now() + ORPHAN_EXIT_DEADLINE;
    for server in servers {
        // A process whose PID we cannot see is assumed to be running.
        while server.pid.is_none_or(process::is_running) {
            if Instant::now() >= deadline {
                return Err(SurvivingProcess(server.clone()));
            }
            sleep(POLL_PERIOD).await;
        }
    }
    Ok(())
}
