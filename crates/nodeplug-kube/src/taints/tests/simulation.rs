//! A cluster with copies of the plan, on a simulated clock.
//!
//! Each watch lags until it is told to deliver, and the read and the patch of a try are separate
//! steps. The patches are applied as JSON patches, and each is checked against the cluster's truth.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::watch::Event;
use crate::taints::objects::{CsiNode, Node, Trimmed};
use crate::taints::plan::{Action, Outcome, Plan};
use crate::taints::removal::Removal;
use crate::taints::rules::Rules;

pub(super) const GPU: &str = "example.com/gpu";
/// The keys that wait for the drivers `a` and `b`, for a GPU, and for nothing of ours.
pub(super) const KEYS: [&str; 4] = ["a/agent-not-ready", "b/agent-not-ready", "gpu", "foreign"];

#[derive(Debug, Clone, Copy)]
pub(super) enum Kind {
    Node,
    CsiNode,
}

pub(super) struct Simulation {
    pub(super) now: Instant,
    rules: Arc<Rules>,
    /// By [`Kind`], and then by name.
    objects: [BTreeMap<String, Value>; 2],
    pub(super) copies: Vec<Replica>,
    next_uid: u32,
    /// How every request ends, if it fails.
    pub(super) failure: Option<ApiError>,
    pub(super) requests: usize,
    pub(super) warnings: Vec<String>,
    pub(super) notices: Vec<String>,
}

pub(super) struct Replica {
    pub(super) plan: Plan,
    /// By [`Kind`].
    undelivered: [VecDeque<Event<Trimmed>>; 2],
    tries: VecDeque<Try>,
}

enum Try {
    Started(Node),
    HasRead(Node, Value),
}

fn trimmed(object: &Value) -> Trimmed {
    serde_json::from_value(object.clone()).unwrap()
}

impl Simulation {
    pub(super) fn new(copies: usize) -> Self {
        let rules = Arc::new(Rules::new([format!("gpu={GPU}").parse().unwrap()]));
        let copy = |_| Replica {
            plan: Plan::new(rules.clone()),
            undelivered: [(); 2].map(|()| [Event::ListStarted, Event::ListEnded].into()),
            tries: VecDeque::new(),
        };
        Self {
            now: Instant::now(),
            copies: (0..copies).map(copy).collect(),
            rules,
            objects: Default::default(),
            next_uid: 0,
            failure: None,
            requests: 0,
            warnings: Vec::new(),
            notices: Vec::new(),
        }
    }

    fn get(&self, kind: Kind, name: &str) -> Value {
        self.objects[kind as usize]
            .get(name)
            .cloned()
            .unwrap_or_default()
    }

    fn store(&mut self, kind: Kind, name: &str, object: Value) {
        for copy in &mut self.copies {
            copy.undelivered[kind as usize].push_back(Event::Changed(trimmed(&object)));
        }
        self.objects[kind as usize].insert(name.into(), object);
    }

    pub(super) fn delete(&mut self, kind: Kind, name: &str) {
        if let Some(object) = self.objects[kind as usize].remove(name) {
            for copy in &mut self.copies {
                copy.undelivered[kind as usize].push_back(Event::Deleted(trimmed(&object)));
            }
        }
    }

    /// Makes a Node in place of any other of this name, whose CSINode stays.
    pub(super) fn create_node(&mut self, name: &str, keys: &[&str]) {
        self.next_uid += 1;
        let taints: Vec<_> = keys.iter().map(|key| json!({"key": key})).collect();
        let node = json!({
            "metadata": {"name": name, "uid": self.next_uid.to_string()},
            "spec": {"taints": taints},
        });
        self.store(Kind::Node, name, node);
    }

    /// Adds a taint at the front, which moves the others, or removes it if it is there.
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

    /// Writes the CSINode as the kubelet of the present Node would.
    pub(super) fn register(&mut self, name: &str, drivers: &[&str]) {
        let uid = self.get(Kind::Node, name)["metadata"]["uid"].take();
        let owner = json!({"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid});
        let drivers: Vec<_> = drivers.iter().map(|name| json!({"name": name})).collect();
        let csinode = json!({
            "metadata": {"name": name, "ownerReferences": [owner]},
            "spec": {"drivers": drivers},
        });
        self.store(Kind::CsiNode, name, csinode);
    }

    pub(super) fn keys(&self, name: &str) -> Vec<String> {
        keys_of(&self.get(Kind::Node, name))
    }

    /// The keys of the taints that should have gone by now.
    pub(super) fn overdue(&self, name: &str) -> Vec<String> {
        let node = self.get(Kind::Node, name);
        let mut keys = keys_of(&node);
        keys.retain(|key| may_go(key, &node, &self.get(Kind::CsiNode, name)));
        keys
    }

    /// The watch loses what it has not delivered, and lists afresh.
    pub(super) fn expire(&mut self, copy: usize, kind: Kind) {
        let events = &mut self.copies[copy].undelivered[kind as usize];
        *events = [Event::ListStarted].into();
        let objects = self.objects[kind as usize].values();
        events.extend(objects.map(|object| Event::Listed(trimmed(object))));
        events.push_back(Event::ListEnded);
    }

    /// Delivers one event, and says whether there was one.
    pub(super) fn deliver(&mut self, copy: usize, kind: Kind) -> bool {
        let Replica {
            plan, undelivered, ..
        } = &mut self.copies[copy];
        let Some(event) = undelivered[kind as usize].pop_front() else {
            return false;
        };
        match kind {
            Kind::Node => plan.handle_node(event, self.now),
            Kind::CsiNode => plan.handle_csinode(event, self.now),
        }
        self.poll(copy);
        true
    }

    fn poll(&mut self, copy: usize) {
        let copy = &mut self.copies[copy];
        while let Some(action) = copy.plan.poll_action(self.now) {
            match action {
                Action::Try(node) => copy.tries.push_back(Try::Started(node)),
                Action::Warn(text) => self.warnings.push(text),
                Action::Inform(text) => self.notices.push(text),
            }
        }
    }

    /// Answers one request, and says whether there was one.
    pub(super) fn answer(&mut self, copy: usize) -> bool {
        let Some(step) = self.copies[copy].tries.pop_front() else {
            return false;
        };
        self.requests += 1;
        let (node, outcome) = match (step, self.failure.clone()) {
            (Try::Started(node) | Try::HasRead(node, _), Some(error)) => {
                (node, Outcome::Failed(error))
            }
            (Try::Started(node), None) => {
                let csinode = self.get(Kind::CsiNode, &node.name);
                self.copies[copy]
                    .tries
                    .push_back(Try::HasRead(node, csinode));
                return true;
            }
            (Try::HasRead(node, csinode), None) => {
                let outcome = self.patch(&node, &csinode);
                (node, outcome)
            }
        };
        self.copies[copy]
            .plan
            .handle_outcome(&node.name, outcome, self.now);
        self.poll(copy);
        true
    }

    fn patch(&mut self, node: &Node, csinode: &Value) -> Outcome {
        let read: Option<CsiNode> = csinode.as_object().map(|_| trimmed(csinode).into_csinode());
        let Some(removal) = Removal::of(node, read.as_ref(), &self.rules) else {
            return Outcome::Outdated;
        };
        let before = self.get(Kind::Node, &node.name);
        let mut after = before.clone();
        let patch: json_patch::Patch = serde_json::from_value(removal.patch()).unwrap();
        if let Err(error) = json_patch::patch(&mut after, &patch) {
            return Outcome::Failed(ApiError::Rejected(error.to_string()));
        }

        let kept = keys_of(&after);
        for key in keys_of(&before) {
            assert!(
                kept.contains(&key) || may_go(&key, &before, csinode),
                "{key} went from {before}"
            );
        }
        self.store(Kind::Node, &node.name, after);
        let taints = removal.taints.len();
        self.requests += taints;
        Outcome::Removed { taints }
    }

    /// Lets time pass, in which nothing is delivered or answered.
    pub(super) fn wait(&mut self, time: Duration) {
        self.now += time;
        for copy in 0..self.copies.len() {
            self.poll(copy);
        }
    }

    /// Lets time pass, in which all is delivered and answered at once.
    pub(super) fn run(&mut self, time: Duration) {
        let end = self.now + time;
        loop {
            while (0..self.copies.len()).any(|copy| self.step(copy)) {}
            if self.now == end {
                return;
            }
            let deadlines = self
                .copies
                .iter()
                .filter_map(|copy| copy.plan.next_deadline(self.now));
            self.wait(deadlines.fold(end, Instant::min) - self.now);
        }
    }

    fn step(&mut self, copy: usize) -> bool {
        self.deliver(copy, Kind::Node) || self.deliver(copy, Kind::CsiNode) || self.answer(copy)
    }
}

fn keys_of(node: &Value) -> Vec<String> {
    let taints = node["spec"]["taints"].as_array().unwrap();
    taints
        .iter()
        .map(|taint| taint["key"].as_str().unwrap().into())
        .collect()
}

/// The referee's own reading of the rules.
fn may_go(key: &str, node: &Value, csinode: &Value) -> bool {
    if key == "gpu" {
        let gpus = &node["status"]["allocatable"][GPU];
        return gpus.is_string() && gpus != "0";
    }
    let is_own = csinode["metadata"]["ownerReferences"][0]["uid"] == node["metadata"]["uid"];
    let mut drivers = csinode["spec"]["drivers"].as_array().into_iter().flatten();
    is_own
        && drivers
            .any(|driver| key == format!("{}/agent-not-ready", driver["name"].as_str().unwrap()))
}
