//! Simulates the event loop, the plugins, the handler and the clock for the tests.
//!
//! A test decides when each action finishes. The guarantees made to a
//! [`Handler`](crate::handler::Handler) are checked at every step: calls for one name never
//! overlap, and each registered instance is deregistered exactly once.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::Lifecycle;
use super::messages::{Action, Event, Failure, ProbeOutcome};
use crate::model::{FailureKind, Generation, Info, State};

/// How one plugin behaves, and how the handler treats it. A test may change it at any time.
#[derive(Debug, Clone, Copy)]
pub(super) struct Script {
    pub(super) name: &'static str,
    /// Whether nothing is listening on the plugin's socket.
    pub(super) dead: bool,
    pub(super) register_fails: Option<FailureKind>,
    /// How `activate` fails, if it does. `Refused` also revokes an instance that is being
    /// monitored.
    pub(super) activate_fails: Option<FailureKind>,
    pub(super) notify_fails: bool,
    /// Whether the endpoint has been replaced and no probe has detected that yet.
    pub(super) has_new_endpoint: bool,
}

impl Script {
    pub(super) fn healthy(name: &'static str) -> Self {
        Self {
            name,
            dead: false,
            register_fails: None,
            activate_fails: None,
            notify_fails: false,
            has_new_endpoint: false,
        }
    }

    pub(super) fn dead(name: &'static str) -> Self {
        Self {
            dead: true,
            ..Self::healthy(name)
        }
    }

    pub(super) fn failing_register(name: &'static str, kind: FailureKind) -> Self {
        Self {
            register_fails: Some(kind),
            ..Self::healthy(name)
        }
    }

    pub(super) fn failing_activate(name: &'static str, kind: FailureKind) -> Self {
        Self {
            activate_fails: Some(kind),
            ..Self::healthy(name)
        }
    }

    fn connect(&self) -> Result<(), Failure> {
        if self.dead {
            return Err(failure(FailureKind::NoListener));
        }
        Ok(())
    }

    fn get_info(&self) -> Result<Info, Failure> {
        self.connect()?;
        Ok(Info {
            kind: "Test".into(),
            name: self.name.into(),
            endpoint: PathBuf::new(),
            versions: Vec::new(),
        })
    }

    fn notify(&self) -> Result<(), Failure> {
        self.connect()?;
        if self.notify_fails {
            return Err(failure(FailureKind::Transient));
        }
        Ok(())
    }
}

/// An action that the state machine has requested.
#[derive(Debug)]
pub(super) struct LoggedAction {
    /// The time since the simulation began.
    pub(super) at: Duration,
    pub(super) id: Generation,
    pub(super) action: Action,
}

/// A state machine and its simulated environment.
pub(super) struct Simulation {
    pub(super) machine: Lifecycle,
    start: Instant,
    now: Instant,
    /// Every plugin that was ever created.
    pub(super) scripts: BTreeMap<Generation, Script>,
    /// The socket that currently exists at each path.
    pub(super) on_disk: BTreeMap<PathBuf, Generation>,
    /// Actions that have not finished yet.
    pub(super) running: Vec<(Generation, Action)>,
    pub(super) log: Vec<LoggedAction>,
    /// The instances that the handler holds.
    pub(super) registered: BTreeSet<Generation>,
    /// The instance of each name that the handler last activated, and still holds.
    pub(super) serving: BTreeMap<&'static str, Generation>,
    /// The statuses to which each plugin has replied, with `true` for success.
    pub(super) acknowledged: BTreeMap<Generation, Vec<bool>>,
}

impl Simulation {
    pub(super) fn new() -> Self {
        let now = Instant::now();
        Self {
            machine: Lifecycle::new(fastrand::Rng::with_seed(1)),
            start: now,
            now,
            scripts: BTreeMap::new(),
            on_disk: BTreeMap::new(),
            running: Vec::new(),
            log: Vec::new(),
            registered: BTreeSet::new(),
            serving: BTreeMap::new(),
            acknowledged: BTreeMap::new(),
        }
    }

    /// Creates a socket at `path`, replacing any existing one. The new socket has a later ctime
    /// than all earlier sockets.
    pub(super) fn create(&mut self, path: &str, script: Script) -> Generation {
        let id = self.scripts.len() as Generation + 1;
        let ctime = SystemTime::UNIX_EPOCH + Duration::from_secs(id);
        self.scripts.insert(id, script);
        self.on_disk.insert(path.into(), id);
        self.machine.handle_found(id, path.into(), ctime, self.now);
        self.start_actions();
        id
    }

    pub(super) fn remove(&mut self, path: &str) {
        self.on_disk.remove(Path::new(path));
        self.machine.handle_lost(Path::new(path));
        self.start_actions();
    }

    pub(super) fn script_mut(&mut self, id: Generation) -> &mut Script {
        self.scripts.get_mut(&id).unwrap()
    }

    /// Makes every plugin healthy.
    pub(super) fn repair_all(&mut self) {
        for script in self.scripts.values_mut() {
            *script = Script::healthy(script.name);
        }
    }

    pub(super) fn state(&self, id: Generation) -> State {
        self.machine.view(id).unwrap().state
    }

    /// Advances the clock without finishing any running action.
    pub(super) fn stall_for(&mut self, time: Duration) {
        self.now += time;
        self.machine.handle_time(self.now);
        self.start_actions();
    }

    /// Advances the clock, finishing every action immediately.
    pub(super) fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        self.settle();
        while let Some(deadline) = self.machine.next_deadline()
            && deadline <= end
        {
            self.stall_for(deadline.saturating_duration_since(self.now));
            self.settle();
        }
        self.now = end;
    }

    /// Finishes actions, oldest first, until no more can finish. The clock does not advance.
    pub(super) fn settle(&mut self) {
        while let Some(index) = (0..self.running.len()).find(|&index| self.can_finish(index)) {
            self.finish(index);
        }
    }

    /// Returns whether `running[index]` can finish. `Monitor` keeps running while its instance is
    /// healthy.
    pub(super) fn can_finish(&self, index: usize) -> bool {
        let (id, action) = &self.running[index];
        let script = &self.scripts[id];
        *action != Action::Monitor
            || script.dead
            || script.has_new_endpoint
            || script.activate_fails == Some(FailureKind::Refused)
    }

    /// Finishes `running[index]` with the result that the plugin's script specifies.
    pub(super) fn finish(&mut self, index: usize) {
        let (id, action) = self.running.remove(index);
        let event = self.perform(id, action);
        self.machine.handle_event(id, event, self.now);
        self.start_actions();
    }

    fn perform(&mut self, id: Generation, action: Action) -> Event {
        let script = self.scripts[&id];
        match action {
            Action::GetInfo => Event::GotInfo(script.get_info()),
            Action::Register { .. } => {
                if let Some(kind) = script.register_fails {
                    return Event::Registered(Err(failure(kind)));
                }
                assert!(self.registered.insert(id), "{id} was registered twice");
                Event::Registered(Ok(()))
            }
            Action::Activate => {
                if let Some(kind) = script.activate_fails {
                    return Event::Activated(Err(failure(kind)));
                }
                self.serving.insert(script.name, id);
                Event::Activated(Ok(()))
            }
            Action::Suspend => Event::Suspended,
            Action::Deregister(_) => {
                assert!(self.registered.remove(&id), "{id} was not registered");
                self.serving.retain(|_, serving| *serving != id);
                Event::Deregistered
            }
            Action::Notify(status) => {
                let result = script.notify();
                let acknowledged = self.acknowledged.entry(id).or_default();
                if result.is_ok() {
                    acknowledged.push(status.is_ok());
                }
                Event::Notified(result)
            }
            Action::Monitor if script.activate_fails == Some(FailureKind::Refused) => {
                Event::Revoked(failure(FailureKind::Refused))
            }
            Action::Monitor => Event::Disconnected,
            Action::Probe if script.has_new_endpoint && !script.dead => {
                self.script_mut(id).has_new_endpoint = false;
                Event::Probed(Ok(ProbeOutcome::NewEndpoint))
            }
            Action::Probe => Event::Probed(script.connect().map(|()| ProbeOutcome::SameEndpoint)),
            Action::Cancel | Action::Forget | Action::RequestYield | Action::StandBy => {
                unreachable!("{action:?} is never left running")
            }
        }
    }

    /// Takes the state machine's new actions, as the event loop does after each input.
    fn start_actions(&mut self) {
        while let Some((id, action)) = self.machine.poll_action() {
            if is_handler_call(&action) {
                self.assert_handler_call_is_allowed(id, &action);
            }
            self.log.push(LoggedAction {
                at: self.now - self.start,
                id,
                action: action.clone(),
            });
            match action {
                Action::Cancel => self.running.retain(|(owner, running)| {
                    *owner != id || !produces_no_event_if_cancelled(running)
                }),
                Action::Forget => {
                    let is_registered = self.registered.contains(&id);
                    assert!(!is_registered, "{id} was never deregistered");
                }
                Action::RequestYield | Action::StandBy => {}
                _ => self.running.push((id, action)),
            }
        }
    }

    fn assert_handler_call_is_allowed(&self, id: Generation, call: &Action) {
        let name = self.scripts[&id].name;
        for (other, running) in &self.running {
            let overlaps = self.scripts[other].name == name && is_handler_call(running);
            assert!(!overlaps, "two concurrent calls for {name}");
        }
        let needs_instance = !matches!(call, Action::Register { .. });
        let has_instance = self.registered.contains(&id);
        assert_eq!(has_instance, needs_instance, "{call:?} for {id}");
    }
}

/// Returns a failure whose message is the name of its kind.
fn failure(kind: FailureKind) -> Failure {
    Failure {
        kind,
        message: format!("{kind:?}"),
    }
}

fn is_handler_call(action: &Action) -> bool {
    matches!(
        action,
        Action::Register { .. } | Action::Activate | Action::Suspend | Action::Deregister(_)
    )
}

fn produces_no_event_if_cancelled(action: &Action) -> bool {
    matches!(action, Action::GetInfo | Action::Monitor | Action::Probe)
}
