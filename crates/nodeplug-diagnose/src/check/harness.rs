//! The scripted kubelet and the plugin's processes together, which is what a case works on.

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::path::PathBuf;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::kubelet::{Identity, Kubelet, Mechanism, Obstacle, Plugin, Server};
use super::process::{self, Instances};
use crate::error::Step;

/// How often to look for the plugin's sockets, and for its exit.
const POLL_PERIOD: Duration = Duration::from_millis(10);
/// How long after one plugin another of the same command may still come.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
/// How long a process may outlive the command that has started it.
const DEATH_DEADLINE: Duration = Duration::from_secs(1);

/// The first handshake has judged how well a plugin answers these two calls. A later handshake
/// makes them as a kubelet would, but does not wait long for the answers.
const REPEATED_STREAM_DEADLINE: Duration = Duration::from_secs(2);
const REPEATED_NOTIFY_DEADLINE: Duration = Duration::from_secs(1);

/// How long to wait for what a plugin need not do, so that one which does not is not waited for
/// through the whole timeout.
pub(super) const OPTIONAL_WAIT: Duration = Duration::from_secs(2);

pub(super) type Plugins = BTreeMap<Identity, Plugin>;

/// A process of the plugin has outlived its command, so no signal of ours reaches it.
#[derive(Debug, Clone, thiserror::Error)]
#[error(
    "{0} still runs after the command has ended, so signals do not reach it, and you have to \
     stop it. Start the plugin itself, or give its image with --image"
)]
pub(super) struct OutOfReach(Server);

pub(super) struct Harness {
    pub(super) instances: Instances,
    pub(super) kubelet: Kubelet,
    /// How long the plugin may take for anything that it must do.
    pub(super) timeout: Duration,
    /// How long its first start took.
    pub(super) start_time: Duration,
    /// The plugins that have to come back after each disturbance.
    pub(super) expected: BTreeSet<Identity>,
    /// Those of them that the kubelet has now. A case takes out what it makes the kubelet lose.
    pub(super) registered: Plugins,
    /// Every plugin that has made itself known.
    pub(super) seen: BTreeSet<Identity>,
    /// The processes that have served a plugin, and have not been seen to end.
    servers: Vec<Server>,
    /// Whether the plugin has been given secrets. Drivers often log their requests.
    pub(super) may_print_secrets: bool,
    last_wait: Wait,
    last_output: Vec<String>,
}

/// What a wait has seen in place of registrations.
#[derive(Default)]
struct Wait {
    duration: Duration,
    exit: Option<String>,
    failed_handshakes: BTreeMap<Identity, String>,
    obstacles: BTreeMap<PathBuf, Obstacle>,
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

    /// Starts an instance of the plugin, beside any that run.
    pub(super) fn start_plugin(&mut self) -> Result<(), Step> {
        self.kubelet.socket().forget_calls();
        self.instances.start()
    }

    /// Kills the plugin, and leaves its sockets.
    pub(super) async fn kill_plugin(&mut self) -> Result<(), OutOfReach> {
        self.instances.kill_all().await;
        self.registered.clear();
        self.check_all_ended().await
    }

    /// For when every instance has exited.
    pub(super) async fn check_all_ended(&mut self) -> Result<(), OutOfReach> {
        check_ended(&self.servers).await?;
        self.servers.clear();
        Ok(())
    }

    /// Gives the plugins of the first start, with no handshake. It waits for `count` of them, and
    /// then until no further one comes.
    pub(super) async fn discover_first(&mut self, count: usize) -> Plugins {
        let started = Instant::now();
        let mut plugins = Plugins::new();
        self.last_wait = Wait::of(self.timeout);

        loop {
            for plugin in self.look().await {
                if plugins.insert(plugin.identity(), plugin).is_none() {
                    self.start_time = started.elapsed();
                }
            }

            let mut obstacles = self.last_wait.obstacles.values();
            let is_calling = obstacles.any(|one| one.mechanism == Mechanism::KubeletSocket);
            let end = if plugins.len() < count || is_calling {
                self.timeout
            } else {
                self.start_time + QUIET_PERIOD
            };
            if started.elapsed() >= end || self.pause_and_see_exit().await {
                return plugins;
            }
        }
    }

    /// Registers the plugins that come, until all that are expected are there.
    pub(super) async fn wait_for_all(&mut self, wait: Duration) {
        self.wait_until(wait, |_| true).await;
    }

    /// Like [`wait_for_all`](Self::wait_for_all), until each also meets a condition.
    pub(super) async fn wait_until(&mut self, wait: Duration, is_right: impl Fn(&Plugin) -> bool) {
        let deadline = Instant::now() + wait;
        self.last_wait = Wait::of(wait);

        loop {
            for plugin in self.look().await {
                if self.expected.contains(&plugin.identity()) {
                    self.shake_hands(plugin, wait).await;
                }
            }
            let is_done = self.has_all() && self.registered.values().all(&is_right);
            if is_done || Instant::now() >= deadline || self.pause_and_see_exit().await {
                return;
            }
        }
    }

    pub(super) fn has_all(&self) -> bool {
        self.registered.len() == self.expected.len()
    }

    /// Why the last wait has not brought a plugin, or with `None`, why it has not brought another.
    pub(super) fn why_not(&self, identity: Option<&Identity>) -> String {
        let wait = &self.last_wait;
        let failure = identity.and_then(|identity| wait.failed_handshakes.get(identity));
        let obstacle = wait.obstacles.values().next().map(|one| &one.reason);
        match wait.exit.as_ref().or(failure).or(obstacle) {
            Some(reason) => reason.clone(),
            None => format!("it did not register within {:?}", wait.duration),
        }
    }

    /// The sockets that the last wait has found, and that gave no plugin.
    pub(super) fn take_obstacles(&mut self) -> BTreeMap<PathBuf, Obstacle> {
        mem::take(&mut self.last_wait.obstacles)
    }

    /// Takes in a plugin whose handshake has been made.
    pub(super) async fn admit(&mut self, mut plugin: Plugin) {
        plugin.find_servers().await;
        self.servers.extend(plugin.servers().cloned());
        self.kubelet.socket().note_stream(&plugin);
        self.expected.insert(plugin.identity());
        self.registered.insert(plugin.identity(), plugin);
    }

    async fn look(&mut self) -> Vec<Plugin> {
        let discovery = self.kubelet.discover().await;
        self.last_wait.obstacles = discovery.obstacles;
        self.seen
            .extend(discovery.plugins.iter().map(Plugin::identity));
        discovery.plugins
    }

    async fn shake_hands(&mut self, mut plugin: Plugin, wait: Duration) {
        let always_retry = |_: &_| true;
        let answer = plugin.wait_for_endpoint(wait, self.timeout, always_retry);
        if let Err(failure) = answer.await {
            let failures = &mut self.last_wait.failed_handshakes;
            failures.insert(plugin.identity(), failure.message);
            return;
        }

        if plugin.is_device_plugin() {
            let _ = plugin.open_stream(REPEATED_STREAM_DEADLINE).await;
        }
        let _ = timeout(REPEATED_NOTIFY_DEADLINE, plugin.notify_registered()).await;
        self.admit(plugin).await;
    }

    /// Waits a moment, and says whether the newest instance has exited.
    async fn pause_and_see_exit(&mut self) -> bool {
        let exit_status = self.instances.exit_status_of_newest();
        // If it has exited, this gives its last output time to come through the pipe.
        sleep(POLL_PERIOD).await;

        let Some(status) = exit_status else {
            return false;
        };
        self.keep_last_output();
        self.last_wait.exit = Some(format!("it exited ({status})"));
        true
    }

    /// Keeps what the newest instance has last written, for the report.
    pub(super) fn keep_last_output(&mut self) {
        self.last_output = if self.may_print_secrets {
            vec!["(not shown, since the driver has been given secrets)".into()]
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

/// Sees that processes have ended whose command has.
pub(super) async fn check_ended(servers: &[Server]) -> Result<(), OutOfReach> {
    let deadline = Instant::now() + DEATH_DEADLINE;
    for server in servers {
        // One that we cannot see is never taken for dead.
        while server.pid.is_none_or(process::is_running) {
            if Instant::now() >= deadline {
                return Err(OutOfReach(server.clone()));
            }
            sleep(POLL_PERIOD).await;
        }
    }
    Ok(())
}
