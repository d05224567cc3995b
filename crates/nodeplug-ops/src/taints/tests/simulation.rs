//! A simulated cluster with several replicas of the [`Plan`] state machine, on a simulated clock.
//!
//! Each watch holds its events back until the test delivers them, and the read and the patch of an
//! attempt are separate steps. The patches are applied as real JSON patches, and each removal is
//! checked against the actual state of the cluster.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use nodeplug_kube::api::{Error as ApiError, ErrorKind, Event};
use nodeplug_kube::objects;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::taints::cached::{CsiNode, Node};
use crate::taints::plan::{Action, Outcome, Plan};
use crate::taints::removal::Removal;
use crate::taints::rules::Rules;

pub(super) const GPU: &str = "example.com/gpu";
/// Four taint keys. The first three wait for the driver `a`, the driver `b` and a GPU. The last is
/// not a startup taint.
pub(super) const TAINT_KEYS: [&str; 4] =
    ["a/agent-not-ready", "b/agent-not-ready", "gpu", "foreign"];

#[derive(Debug, Clone, Copy)]
pub(super) enum Kind {
    Node,
    CsiNode,
}

pub(super) struct Simulation {
    pub(super) now: Instant,
    rules: Arc<Rules>,
    /// Indexed by [`Kind`], and then by name.
    objects: [BTreeMap<String, Value>; 2],
    pub(super) replicas: Vec<Replica>,
    next_uid: u32,
    /// If set, every request fails with this error.
    pub(super) failure: Option<ApiError>,
    pub(super) request_count: usize,
    pub(super) warnings: Vec<String>,
    pub(super) info_lines: Vec<String>,
}

pub(super) struct Replica {
    pub(super) plan: Plan,
    /// Indexed by [`Kind`].
    undelivered: [VecDeque<Event<Value>>; 2],
    attempts: VecDeque<Attempt>,
}

enum Attempt {
    Started(Node),
    HasReadCsiNode(Node, Value),
}

fn parse<T: DeserializeOwned>(object: Value) -> T {
    serde_json::from_value(object).unwrap()
}

impl Simulation {
    pub(super) fn new(replicas: usize) -> Self {
        let rules = Arc::new(Rules::new([format!("gpu={GPU}").parse().unwrap()]));
        let replica = |_| Replica {
            plan: Plan::new(rules.clone()),
            undelivered: [(); 2].map(|()| [Event::ListStarted, Event::ListEnded].into()),
            attempts: VecDeque::new(),
        };
        Self {
            now: Instant::now(),
            replicas: (0..replicas).map(replica).collect(),
            rules,
            objects: Default::default(),
            next_uid: 0,
            failure: None,
            request_count: 0,
            warnings: Vec::new(),
            info_lines: Vec::new(),
        }
    }

    fn get(&self, kind: Kind, name: &str) -> Value {
        self.objects[kind as usize]
            .get(name)
            .cloned()
            .unwrap_or_default()
    }

    fn store(&mut self, kind: Kind, name: &str, object: Value) {
        for replica in &mut self.replicas {
            replica.undelivered[kind as usize].push_back(Event::Changed(object.clone()));
        }
        self.objects[kind as usize].insert(name.into(), object);
    }

    pub(super) fn delete(&mut self, kind: Kind, name: &str) {
        if let Some(object) = self.objects[kind as usize].remove(name) {
            for replica in &mut self.replicas {
                replica.undelivered[kind as usize].push_back(Event::Deleted(object.clone()));
            }
        }
    }

    /// Creates a Node, replacing any Node with the same name. The old Node's CSINode is kept.
    pub(super) fn create_node(&mut self, name: &str, keys: &[&str]) {
        self.next_uid += 1;
        let taints: Vec<_> = keys.iter().map(|key| json!({"key": key})).collect();
        let node = json!({
            "metadata": {"name": name, "uid": self.next_uid.to_string()},
            "spec": {"taints": taints},
        });
        self.store(Kind::Node, name, node);
    }

    /// Removes the taint if the node has it. Otherwise inserts it at the front, which shifts the
    /// other taints.
    pub(super) fn toggle_taint(&mut self, name: &str, key: &str) {
        let mut node = self.get(Kind::Node, name);
        let taints = node["spec"]["taints"].as_array_mut().unwrap();
        match taints.iter().position(|taint| taint["key"] == key) {
            Some(index) => drop(taints.remove(index)),
            None => taints.insert(0, json!({"key": key})),
        }
        self.store(Kind::Node, name, node);
    }

    pub(super) fn set_gpus(&mut self, name: &str, count: u32) {
        let mut node = self.get(Kind::Node, name);
        node["status"]["allocatable"][GPU] = count.to_string().into();
        self.store(Kind::Node, name, node);
    }

    /// Writes the CSINode as the kubelet of the current Node would.
    pub(super) fn register_drivers(&mut self, name: &str, drivers: &[&str]) {
        let uid = self.get(Kind::Node, name)["metadata"]["uid"].take();
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid});
        let drivers: Vec<_> = drivers.iter().map(|name| json!({"name": name})).collect();
        let csinode = json!({
            "metadata": {"name": name, "ownerReferences": [owner]},
            "spec": {"drivers": drivers},
        });
        self.store(Kind::CsiNode, name, csinode);
    }

    pub(super) fn taint_keys(&self, name: &str) -> Vec<String> {
        taint_keys_in(&self.get(Kind::Node, name))
    }

    /// Returns the keys of the taints that should have been removed by now.
    pub(super) fn overdue_taints(&self, name: &str) -> Vec<String> {
        let node = self.get(Kind::Node, name);
        let mut keys = taint_keys_in(&node);
        keys.retain(|key| is_removable(key, &node, &self.get(Kind::CsiNode, name)));
        keys
    }

    /// Expires a watch. The watch drops its undelivered events, and lists the objects again.
    pub(super) fn expire_watch(&mut self, replica: usize, kind: Kind) {
        let events = &mut self.replicas[replica].undelivered[kind as usize];
        *events = [Event::ListStarted].into();
        let objects = self.objects[kind as usize].values();
        events.extend(objects.map(|object| Event::Listed(object.clone())));
        events.push_back(Event::ListEnded);
    }

    /// Delivers one watch event, and returns whether there was one.
    pub(super) fn deliver_event(&mut self, replica: usize, kind: Kind) -> bool {
        let Replica {
            plan, undelivered, ..
        } = &mut self.replicas[replica];
        let Some(event) = undelivered[kind as usize].pop_front() else {
            return false;
        };
        match kind {
            Kind::Node => plan.handle_node(event.map(parse), self.now),
            Kind::CsiNode => plan.handle_csinode(event.map(parse), self.now),
        }
        self.poll(replica);
        true
    }

    fn poll(&mut self, replica: usize) {
        let replica = &mut self.replicas[replica];
        while let Some(action) = replica.plan.poll_action(self.now) {
            match action {
                Action::Attempt(node) => replica.attempts.push_back(Attempt::Started(node)),
                Action::Warn(text) => self.warnings.push(text),
                Action::Info(text) => self.info_lines.push(text),
            }
        }
    }

    /// Responds to one request, and returns whether there was one.
    pub(super) fn respond(&mut self, replica: usize) -> bool {
        let Some(step) = self.replicas[replica].attempts.pop_front() else {
            return false;
        };
        self.request_count += 1;
        let (node, outcome) = match (step, self.failure.clone()) {
            (Attempt::Started(node) | Attempt::HasReadCsiNode(node, _), Some(error)) => {
                (node, Outcome::Failed(error))
            }
            (Attempt::Started(node), None) => {
                let csinode = self.get(Kind::CsiNode, &node.name);
                self.replicas[replica]
                    .attempts
                    .push_back(Attempt::HasReadCsiNode(node, csinode));
                return true;
            }
            (Attempt::HasReadCsiNode(node, csinode), None) => {
                let outcome = self.apply_patch(&node, &csinode);
                (node, outcome)
            }
        };
        self.replicas[replica]
            .plan
            .handle_outcome(&node.name, outcome, self.now);
        self.poll(replica);
        true
    }

    fn apply_patch(&mut self, node: &Node, csinode: &Value) -> Outcome {
        let parsed_csinode: Option<CsiNode> = csinode
            .as_object()
            .map(|_| CsiNode::from(&parse::<objects::CsiNode>(csinode.clone())));
        let Some(removal) = Removal::new(node, parsed_csinode.as_ref(), &self.rules) else {
            return Outcome::Outdated;
        };
        let before = self.get(Kind::Node, &node.name);
        let mut after = before.clone();
        let patch: json_patch::Patch = serde_json::from_value(removal.patch()).unwrap();
        if let Err(error) = json_patch::patch(&mut after, &patch) {
            return Outcome::Failed(ApiError::new(ErrorKind::Rejected, error));
        }

        let kept = taint_keys_in(&after);
        for key in taint_keys_in(&before) {
            assert!(
                kept.contains(&key) || is_removable(&key, &before, csinode),
                "{key} was wrongly removed from {before}"
            );
        }
        self.store(Kind::Node, &node.name, after);
        let taints = removal.taints.len();
        self.request_count += taints;
        Outcome::Removed { taints }
    }

    /// Advances the clock without delivering events or responding to requests.
    pub(super) fn advance_clock(&mut self, time: Duration) {
        self.now += time;
        for replica in 0..self.replicas.len() {
            self.poll(replica);
        }
    }

    /// Advances the clock, delivering every event and responding to every request immediately.
    pub(super) fn run_for(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            while (0..self.replicas.len()).any(|replica| self.step(replica)) {}
            if self.now == end {
                return;
            }
            let deadlines = self
                .replicas
                .iter()
                .filter_map(|replica| replica.plan.next_deadline(self.now));
            self.advance_clock(deadlines.fold(end, Instant::min) - self.now);
        }
    }

    fn step(&mut self, replica: usize) -> bool {
        self.deliver_event(replica, Kind::Node)
            || self.deliver_event(replica, Kind::CsiNode)
            || self.respond(replica)
    }
}

fn taint_keys_in(node: &Value) -> Vec<String> {
    let taints = node["spec"]["taints"].as_array().unwrap();
    taints
        .iter()
        .map(|taint| taint["key"].as_str().unwrap().into())
        .collect()
}

/// An independent implementation of the rules, against which the plan's removals are checked.
fn is_removable(key: &str, node: &Value, csinode: &Value) -> bool {
    if key == "gpu" {
        let gpus = &node["status"]["allocatable"][GPU];
        return gpus.is_string() && gpus != "0";
    }
    let is_owned_by_node =
        csinode["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"];
    let mut drivers = csinode["spec"]["drivers"].as_array().into_iter().flatten();
    is_owned_by_node
        && drivers
            .any(|driver| key == format!("{}/agent-not-ready", driver["name"].as_str().unwrap()))
}
