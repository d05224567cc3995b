//! Measures how soon CSI drivers are added to the CSINode and removed from it, and how many writes
//! that takes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nodeplug_testkit::{Fake, Script, eventually_async, lab};

use super::arrivals::{last_notified, pause};
use super::csinode_floor::BareHost;
use super::host::{Host, Mode};
use crate::figure::{Figure, median};

pub(super) const UNTIL_LISTED: &str = "Socket listening to driver in the CSINode, p50";

const DRIVERS: usize = 40;
const MEAN_GAP: Duration = Duration::from_millis(200);

pub(super) async fn measure(host: &mut Host) -> Vec<Figure> {
    host.restart(Mode::InCluster).await;
    let mut figures = Vec::new();
    figures.extend(one_by_one(host).await);
    figures.extend(all_at_once(host).await);
    figures
}

/// Removes what a host has published, so that the next host has to do the same work.
pub(super) fn clear() {
    let node = lab::NODE;
    lab::kubectl(&format!("delete csinode {node} --ignore-not-found"));
    lab::kubectl(&format!(
        "annotate node {node} csi.volume.kubernetes.io/nodeid-"
    ));
}

/// Measures the minimum time that any host could take. The `stopped` host only provides its
/// registry directory.
pub(super) async fn floor(stopped: &mut Host) -> Figure {
    stopped.stop();
    clear();
    let bare_host = BareHost::start();
    let watch = Watch::open().await;
    let (_, time) = arrive(&watch, |script| {
        let fake = stopped.serve(script);
        bare_host.register(fake.path());
        fake
    })
    .await;

    clear();
    Figure::time("The floor: the handshake and two API writes, p50", time)
}

/// Returns the driver names. The trailing `x` ensures that no name is a substring of another.
fn names() -> Vec<String> {
    (0..DRIVERS).map(|index| format!("csi{index}x")).collect()
}

/// Starts the drivers one after another with `serve`. Returns them, and the median time until a
/// driver is in the CSINode.
async fn arrive(watch: &Watch, serve: impl Fn(Script) -> Fake) -> (Vec<Fake>, Duration) {
    let mut fakes = Vec::new();
    let mut arrivals = Vec::new();
    for name in &names() {
        fakes.push(serve(Script::csi(name)));
        arrivals.push(Instant::now());
        pause(MEAN_GAP).await;
    }
    let mut until_listed = Vec::new();
    for (name, arrival) in names().iter().zip(arrivals) {
        until_listed.push(watch.delay(arrival, |json| json.contains(name)).await);
    }
    (fakes, median(&until_listed))
}

async fn one_by_one(host: &Host) -> [Figure; 2] {
    let watch = Watch::open().await;
    let (fakes, until_listed) = arrive(&watch, |script| host.serve(script)).await;

    let mut removals = Vec::new();
    for fake in &fakes {
        fake.unlink();
        removals.push(Instant::now());
        pause(MEAN_GAP).await;
    }
    let mut until_gone = Vec::new();
    for (name, removal) in names().iter().zip(removals) {
        until_gone.push(watch.delay(removal, |json| !json.contains(name)).await);
    }

    [
        Figure::time(UNTIL_LISTED, until_listed),
        Figure::time(
            "Socket removed to driver out of the CSINode, p50",
            median(&until_gone),
        ),
    ]
}

async fn all_at_once(host: &Host) -> [Figure; 2] {
    let writes_before = lab::writes();
    let started = Instant::now();
    let drivers: Vec<_> = (0..100)
        .map(|index| host.serve(Script::csi(&format!("many{index}"))))
        .collect();

    let time = last_notified(&drivers).await - started;
    let writes = lab::writes() - writes_before;
    [
        Figure::time("100 CSI drivers at once", time),
        Figure::count("100 CSI drivers at once: API writes", writes),
    ]
}

/// A watch on the API server, which records when it reported each version of the CSINode.
struct Watch {
    kubectl: Child,
    events: Arc<Mutex<Vec<Event>>>,
}

struct Event {
    at: Instant,
    json: String,
}

impl Watch {
    async fn open() -> Self {
        let path = "/apis/storage.k8s.io/v1/csinodes?watch=1&resourceVersion=0";
        let mut kubectl = Command::new("kubectl")
            .args(["get", "--raw", path])
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        let output = BufReader::new(kubectl.stdout.take().unwrap());

        let events = Arc::new(Mutex::new(Vec::new()));
        let recorded = events.clone();
        std::thread::spawn(move || {
            for json in output.lines().map_while(Result::ok) {
                let at = Instant::now();
                recorded.lock().unwrap().push(Event { at, json });
            }
        });

        // A watch from version 0 starts with an event for the current object.
        eventually_async("the watch is open", || !events.lock().unwrap().is_empty()).await;
        Self { kubectl, events }
    }

    /// Waits for the first event after `since` whose JSON satisfies `matches`, and returns its
    /// delay.
    async fn delay(&self, since: Instant, matches: impl Fn(&str) -> bool) -> Duration {
        let first_match = || {
            let events = self.events.lock().unwrap();
            let event = events
                .iter()
                .find(|event| event.at > since && matches(&event.json))?;
            Some(event.at)
        };
        eventually_async("the CSINode is updated", || first_match().is_some()).await;
        first_match().unwrap() - since
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.kubectl.kill().unwrap();
        self.kubectl.wait().unwrap();
    }
}
