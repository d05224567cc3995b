//! Writes Events about pods and claims, with the kubelet's reasons.
//!
//! No request for a pod waits for its Event, and an Event that cannot be written is dropped. A failure
//! that persists is reported again by the next attempt.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::pending;
use std::time::{Duration, Instant};

use http::Method;
use nodeplug_util::backoff::Backoff;
use nodeplug_util::clock;
use nodeplug_util::token_bucket::TokenBucket;
use serde::Serialize;
use serde_json::json;
use tokio::sync::{Mutex, mpsc};

use super::cluster::Cluster;
use super::error::{Error, ErrorKind};
use super::pod::Pod;
use crate::api::{self, paths};
use crate::objects::Metadata;

const QUEUE_LENGTH: usize = 2048;
const MAX_MESSAGE_BYTES: usize = 2048;
/// The longest part of an object's name that leaves room for the suffix of an Event's name.
const MAX_NAME_PREFIX_BYTES: usize = 230;
/// A repeated Event is counted, and its count is written at these intervals.
const UPDATE_BACKOFF: Backoff = Backoff::new(Duration::from_secs(2), Duration::from_secs(120));
/// Limits the Events of one object whose message keeps changing, for example with a request ID.
const NEW_EVENT_BUDGET: TokenBucket = TokenBucket::new(25, Duration::from_secs(60));
/// An Event that has not been repeated for this long is forgotten.
const MEMORY: Duration = Duration::from_secs(600);

/// The `involvedObject` of an Event.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Subject {
    api_version: &'static str,
    kind: &'static str,
    namespace: String,
    name: String,
    uid: String,
}

impl Subject {
    pub(super) fn claim(claim: &Metadata) -> Self {
        Self::new(
            "PersistentVolumeClaim",
            &claim.namespace,
            &claim.name,
            &claim.uid,
        )
    }

    fn new(kind: &'static str, namespace: &str, name: &str, uid: &str) -> Self {
        Self {
            api_version: "v1",
            kind,
            namespace: namespace.into(),
            name: name.into(),
            uid: uid.into(),
        }
    }
}

impl From<&Pod> for Subject {
    fn from(pod: &Pod) -> Self {
        Self::new("Pod", pod.namespace(), pod.name(), pod.uid())
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
struct Event {
    subject: Subject,
    /// `Normal` or `Warning`.
    kind: &'static str,
    reason: &'static str,
    message: String,
}

/// The occurrences of one Event.
struct Series {
    /// The name of the Event object, once it has been created.
    name: Option<String>,
    count: u32,
    last_seen: Instant,
    next_write: Instant,
    backoff: Backoff,
}

pub(super) struct Events {
    sender: mpsc::Sender<Event>,
    receiver: Mutex<mpsc::Receiver<Event>>,
}

impl Events {
    pub(super) fn new() -> Self {
        let (sender, receiver) = mpsc::channel(QUEUE_LENGTH);
        Self {
            sender,
            receiver: receiver.into(),
        }
    }

    pub(super) fn normal(
        &self,
        subject: impl Into<Subject>,
        reason: &'static str,
        message: String,
    ) {
        self.enqueue(subject.into(), "Normal", reason, message);
    }

    pub(super) fn warning(
        &self,
        subject: impl Into<Subject>,
        reason: &'static str,
        message: String,
    ) {
        self.enqueue(subject.into(), "Warning", reason, message);
    }

    /// Reports the error of a request for a pod, unless the request was cancelled.
    pub(super) fn failure(&self, pod: &Pod, reason: &'static str, prefix: &str, error: &Error) {
        if error.kind() != ErrorKind::Cancelled {
            self.warning(pod, reason, format!("{prefix}{error}"));
        }
    }

    fn enqueue(
        &self,
        subject: Subject,
        kind: &'static str,
        reason: &'static str,
        mut message: String,
    ) {
        message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        let _ = self.sender.try_send(Event {
            subject,
            kind,
            reason,
            message,
        });
    }

    /// Writes the queued Events, one at a time. Without a cluster, discards them.
    pub(super) async fn write(&self, cluster: Option<&Cluster>) -> Infallible {
        let mut queue = self.receiver.lock().await;
        let mut writer = cluster.map(Writer::new);
        while let Some(event) = queue.recv().await {
            if let Some(writer) = &mut writer {
                writer.record(event).await;
            }
        }
        // The queue never closes, because `self` has its sender.
        pending().await
    }
}

struct Writer<'a> {
    cluster: &'a Cluster,
    series: HashMap<Event, Series>,
    /// The budgets for new Events, by the UID of their subject.
    budgets: HashMap<String, TokenBucket>,
    next_cleanup: Instant,
    has_warned: bool,
}

impl<'a> Writer<'a> {
    fn new(cluster: &'a Cluster) -> Self {
        Self {
            cluster,
            series: HashMap::new(),
            budgets: HashMap::new(),
            next_cleanup: clock::now(),
            has_warned: false,
        }
    }

    async fn record(&mut self, event: Event) {
        let now = clock::now();
        if now >= self.next_cleanup {
            self.series
                .retain(|_, series| now < series.last_seen + MEMORY);
            self.budgets.retain(|_, budget| !budget.is_full(now));
            self.next_cleanup = now + MEMORY;
        }
        if !self.series.contains_key(&event) {
            let budget = self.budgets.entry(event.subject.uid.clone());
            if !budget.or_insert(NEW_EVENT_BUDGET).try_spend(now) {
                return;
            }
        }
        let new_series = Series {
            name: None,
            count: 0,
            last_seen: now,
            next_write: now,
            backoff: UPDATE_BACKOFF,
        };
        let series = self.series.entry(event.clone()).or_insert(new_series);
        (series.count, series.last_seen) = (series.count.saturating_add(1), now);
        if now < series.next_write {
            return;
        }

        series.next_write = now + series.backoff.next_delay();
        match send(self.cluster, &event, series).await {
            Err(error) if !error.should_retry() && !self.has_warned => {
                self.has_warned = true;
                tracing::warn!("cannot write an Event about a pod or a claim: {error}");
            }
            _ => {}
        }
    }
}

/// Updates the Event object of a series, or creates it if it does not exist or has expired.
async fn send(cluster: &Cluster, event: &Event, series: &mut Series) -> Result<(), api::Error> {
    let Subject {
        namespace, name, ..
    } = &event.subject;
    let collection = paths::in_namespace(namespace, "events");
    cluster.wait_for_background_budget().await;
    let now = cluster.now();
    if let Some(name) = &series.name {
        let patch = json!({"count": series.count, "lastTimestamp": now});
        let path = paths::object(&collection, name);
        if cluster
            .client
            .send(Method::PATCH, &path, Some(&patch))
            .await?
            .is_some()
        {
            return Ok(());
        }
    }

    let prefix =
        name[..name.floor_char_boundary(MAX_NAME_PREFIX_BYTES)].trim_end_matches(['.', '-']);
    let name = format!("{prefix}.{:016x}", fastrand::u64(..));
    let object = json!({
        "apiVersion": "v1",
        "kind": "Event",
        "metadata": {"namespace": namespace, "name": name},
        "involvedObject": event.subject,
        "type": event.kind,
        "reason": event.reason,
        "message": event.message,
        "count": series.count,
        "firstTimestamp": now,
        "lastTimestamp": now,
        "source": {"component": "nodeplug", "host": cluster.node_name},
        "reportingComponent": "nodeplug",
        "reportingInstance": cluster.node_name,
    });
    cluster
        .client
        .send(Method::POST, &collection, Some(&object))
        .await?;
    series.name = Some(name);
    Ok(())
}
