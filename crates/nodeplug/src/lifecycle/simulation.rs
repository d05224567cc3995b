//! Plays the driver, the plugins and the clock, and checks the rules that must hold at every step.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use super::{Action, Cause, Failure, Generation, Info, Lifecycle, Outcome};
use crate::State;

#[derive(Debug, Default)]
pub(super) struct Script {
    pub(super) name: &'static str,
    pub(super) dead: bool,
    pub(super) register: Option<Cause>,
    pub(super) activate: Option<Cause>,
    pub(super) deaf: bool,
}

pub(super) struct Simulation {
    pub(super) machine: Lifecycle,
    pub(super) start: Instant,
    pub(super) now: Instant,
    pub(super) plugins: BTreeMap<Generation, Script>,
    pub(super) on_disk: BTreeMap<PathBuf, Generation>,
    /// Actions that have not ended yet.
    pub(super) running: Vec<(Generation, Action)>,
    pub(super) log: Vec<(Duration, Generation, Action)>,
    pub(super) registered: BTreeSet<Generation>,
    pub(super) serving: BTreeMap<&'static str, Generation>,
    pub(super) heard: BTreeMap<Generation, Vec<bool>>,
}

fn result(cause: Option<Cause>) -> Result<(), Failure> {
    cause.map_or(Ok(()), |cause| {
        Err(Failure {
            cause,
            message: format!("{cause:?}"),
        })
    })
}

fn calls_handler(action: &Action) -> bool {
    matches!(
        action,
        Action::Register { .. } | Action::Activate | Action::Suspend | Action::Deregister(_)
    )
}

impl Simulation {
    pub(super) fn new() -> Self {
        let (machine, now) = (Lifecycle::new(fastrand::Rng::with_seed(1)), Instant::now());
        let (plugins, on_disk, running, log, registered, serving, heard) = Default::default();
        Self {
            machine,
            start: now,
            now,
            plugins,
            on_disk,
            running,
            log,
            registered,
            serving,
            heard,
        }
    }

    pub(super) fn create(&mut self, path: &str, script: Script) -> Generation {
        let id = self.plugins.len() as u64 + 1;
        self.plugins.insert(id, script);
        self.on_disk.insert(path.into(), id);
        self.machine.handle_found(
            id,
            path.into(),
            SystemTime::UNIX_EPOCH + Duration::from_secs(id),
            self.now,
        );
        self.collect();
        id
    }

    pub(super) fn remove(&mut self, path: &str) {
        self.on_disk.remove(Path::new(path));
        self.machine.handle_lost(Path::new(path));
        self.collect();
    }

    pub(super) fn script(&mut self, id: Generation) -> &mut Script {
        self.plugins.get_mut(&id).unwrap()
    }

    pub(super) fn state(&self, id: Generation) -> State {
        self.machine.view(id).unwrap().state
    }

    /// Lets time pass while every running action stays in flight.
    pub(super) fn delay(&mut self, time: Duration) {
        self.now += time;
        self.machine.handle_time(self.now);
        self.collect();
    }

    /// Lets time pass while every action ends at once.
    pub(super) fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            while (0..self.running.len()).any(|index| self.finish(index)) {}
            match self
                .machine
                .next_deadline()
                .filter(|&deadline| deadline <= end)
            {
                Some(deadline) => self.delay(deadline.saturating_duration_since(self.now)),
                None => return self.now = end,
            }
        }
    }

    /// Ends one running action, unless it watches a plugin that lives.
    pub(super) fn finish(&mut self, index: usize) -> bool {
        let (id, action) = self.running[index].clone();
        let script = &self.plugins[&id];
        let connect = script.dead.then_some(Cause::NoListener);
        let outcome = match action {
            Action::Monitor if script.activate == Some(Cause::Refused) => {
                Outcome::Revoked(result(script.activate).unwrap_err())
            }
            Action::Monitor if !script.dead => return false,
            Action::Monitor => Outcome::Disconnected,
            Action::Probe => Outcome::Probed(result(connect)),
            Action::Identify => Outcome::Identified(result(connect).map(|()| Info {
                kind: "Test".into(),
                name: script.name.into(),
                endpoint: PathBuf::new(),
                versions: Vec::new(),
            })),
            Action::Register { .. } => {
                assert!(
                    script.register.is_some() || self.registered.insert(id),
                    "{id} was registered twice"
                );
                Outcome::Registered(result(script.register))
            }
            Action::Activate => {
                self.serving
                    .extend(script.activate.is_none().then_some((script.name, id)));
                Outcome::Activated(result(script.activate))
            }
            Action::Suspend => Outcome::Suspended,
            Action::Deregister(_) => {
                assert!(self.registered.remove(&id));
                self.serving.retain(|_, serving| *serving != id);
                Outcome::Deregistered
            }
            Action::Notify(verdict) => {
                let fault = connect.or(script.deaf.then_some(Cause::Passing));
                self.heard
                    .entry(id)
                    .or_default()
                    .extend(fault.is_none().then_some(verdict.is_ok()));
                Outcome::Notified(result(fault))
            }
            Action::Cancel | Action::Forget => unreachable!(),
        };
        self.running.remove(index);
        self.machine.handle_outcome(id, outcome, self.now);
        self.collect();
        true
    }

    fn collect(&mut self) {
        while let Some((id, action)) = self.machine.poll_action() {
            let name = self.plugins[&id].name;
            if calls_handler(&action) {
                let overlaps = |(other, action): &(u64, Action)| {
                    self.plugins[other].name == name && calls_handler(action)
                };
                assert!(
                    !self.running.iter().any(overlaps),
                    "two calls at once for {name}"
                );
                let needs_instance = !matches!(action, Action::Register { .. });
                assert_eq!(
                    self.registered.contains(&id),
                    needs_instance,
                    "{action:?} for {id}"
                );
            }
            self.log.push((self.now - self.start, id, action.clone()));
            match action {
                Action::Cancel => self.running.retain(|(other, action)| {
                    *other != id
                        || !matches!(action, Action::Identify | Action::Monitor | Action::Probe)
                }),
                Action::Forget => assert!(
                    !self.registered.contains(&id),
                    "{id} was never deregistered"
                ),
                action => self.running.push((id, action)),
            }
        }
    }
}
