//! Combines the scripted kubelet with the plugin's processes. Every case operates on a [`Harness`].

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::kubelet::{DiscoveryFailure, Identity, Kubelet, Mechanism, Plugin, Server};
use super::process::{self, Instances};
use crate::error::Step;

/// How often to poll for the plugin's sockets and for its exit.
const POLL_PERIOD: Duration = Duration::from_millis(10);
/// How long to wait for another plugin of the same command after the latest one has appeared.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
/// How long a plugin process may keep running after its command has exited.
const ORPHAN_EXIT_DEADLINE: Duration = Duration::from_secs(1);

/// The deadlines of `ListAndWatch` and `NotifyRegistrationStatus` in later handshakes. The first
/// handshake has already tested these calls. Later handshakes still make them, as a kubelet would,
/// but do not wait long for the responses.
const REPEATED_STREAM_DEADLINE: Duration = Duration::from_secs(2);
const REPEATED_NOTIFY_DEADLINE: Duration = Duration::from_secs(1);

/// How long to wait for optional behaviour. It is shorter than the default timeout, so that a
/// plugin without that behaviour does not slow the check down.
pub(super) const OPTIONAL_WAIT: Duration = Duration::from_secs(2);

pub(super) type Plugins = BTreeMap<Identity, Plugin>;

/// A plugin process has outlived its command, which means that our signals do not reach it.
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
    pub(super) start_time: Duration,
    /// The plugins that must register again after each disruption.
    pub(super) expected: BTreeSet<Identity>,
    /// The expected plugins that are currently registered. When a case makes the kubelet lose a
    /// registration, that case removes the plugin from this map.
    pub(super) registered: Plugins,
    /// Every plugin that has been discovered so far.
    pub(super) seen: BTreeSet<Identity>,
    /// The processes that have served a plugin and are not yet known to have exited.
    servers: Vec<Server>,
    /// Whether the plugin has been sent secrets. Drivers often log their requests, so the plugin's
    /// output is then left out of the report.
    pub(super) may_print_secrets: bool,
    last_wait: Wait,
    last_output: Vec<String>,
}

/// What happened during a wait, kept to explain why a plugin did not register.
#[derive(Default)]
struct Wait {
    duration: Duration,
    exit: Option<String>,
    failed_handshakes: BTreeMap<Identity, String>,
    failed_sockets: BTreeMap<PathBuf, DiscoveryFailure>,
}

impl Harness {
    pub(super) fn new(kubelet: Kubelet, instances: Instances, timeout: Duration) -> Self {
        Self {
            instances,
            kubelet,
            timeout,
            start_time: Duration::ZERO,
            expected: BTreeSet::new(),
            registered: Plugins::new(),
            seen: BTreeSet::new(),
            servers: Vec::new(),
            may_print_secrets: false,
            last_wait: Wait::default(),
            last_output: Vec::new(),
        }
    }

    /// Starts an instance of the plugin. Existing instances keep running.
    pub(super) fn start_plugin(&mut self) -> Result<(), Step> {
        self.kubelet.socket().forget_calls();
        self.instances.start()
    }

    /// Kills the plugin with SIGKILL, which leaves its sockets behind.
    pub(super) async fn kill_plugin(&mut self) -> Result<(), SurvivingProcess> {
        self.instances.kill_all().await;
        self.registered.clear();
        self.check_all_ended().await
    }

    /// Checks that no plugin process is still running. Call this after every instance has exited.
    pub(super) async fn check_all_ended(&mut self) -> Result<(), SurvivingProcess> {
        wait_for_exit(&self.servers).await?;
        self.servers.clear();
        Ok(())
    }

    /// Discovers the plugins after the first start, without running their handshakes. Waits for
    /// `count` plugins, and then until no new plugin has appeared for [`QUIET_PERIOD`].
    pub(super) async fn discover_first(&mut self, count: usize) -> Plugins {
        let started = Instant::now();
        let mut plugins = Plugins::new();
        self.last_wait = Wait::of(self.timeout);

        loop {
            for plugin in self.poll_plugins().await {
                if plugins.insert(plugin.identity(), plugin).is_none() {
                    self.start_time = started.elapsed();
                }
            }

            let mut failed_sockets = self.last_wait.failed_sockets.values();
            let is_registering =
                failed_sockets.any(|socket| socket.mechanism == Mechanism::KubeletSocket);
            let end = if plugins.len() < count || is_registering {
                self.timeout
            } else {
                self.start_time + QUIET_PERIOD
            };
            if started.elapsed() >= end || self.sleep_and_check_exit().await {
                return plugins;
            }
        }
    }

    /// Registers plugins as they appear, until all expected plugins are registered or `wait` has
    /// elapsed.
    pub(super) async fn wait_for_all(&mut self, wait: Duration) {
        self.wait_until(wait, |_| true).await;
    }

    /// Like [`wait_for_all`](Self::wait_for_all), but also waits until every plugin meets
    /// `condition`.
    pub(super) async fn wait_until(&mut self, wait: Duration, condition: impl Fn(&Plugin) -> bool) {
        let deadline = Instant::now() + wait;
        self.last_wait = Wait::of(wait);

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
        match wait.exit.as_ref().or(failure).or(discovery_failure) {
            Some(reason) => reason.clone(),
            None => format!("the plugin did not register within {:?}", wait.duration),
        }
    }

    /// Takes the sockets that the last wait found but could not register.
    pub(super) fn take_failed_sockets(&mut self) -> BTreeMap<PathBuf, DiscoveryFailure> {
        mem::take(&mut self.last_wait.failed_sockets)
    }

    /// Records a plugin as registered and expected, after its handshake has completed.
    pub(super) async fn mark_registered(&mut self, mut plugin: Plugin) {
        plugin.find_servers().await;
        self.servers.extend(plugin.servers().cloned());
        self.kubelet.socket().track_stream(&plugin);
        self.expected.insert(plugin.identity());
        self.registered.insert(plugin.identity(), plugin);
    }

    async fn poll_plugins(&mut self) -> Vec<Plugin> {
        let discovery = self.kubelet.discover().await;
        self.last_wait.failed_sockets = discovery.failed_sockets;
        self.seen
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
        self.keep_last_output();
        self.last_wait.exit = Some(format!("the plugin exited ({status})"));
        true
    }

    /// Saves the newest instance's last output for the report.
    pub(super) fn keep_last_output(&mut self) {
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

impl Wait {
    fn of(duration: Duration) -> Self {
        Self {
            duration,
            ..Self::default()
        }
    }
}

/// Waits briefly for `servers` to exit after their command has exited. Returns an error if one
/// keeps running.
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
