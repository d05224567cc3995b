//! Measures how soon CSI drivers are added to the CSINode and removed from it, and how many writes
//! that takes.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nodeplug_testkit::{FakePlugin, Script, eventually_async, lab};

use super::arrivals::{sleep_with_jitter, wait_until_all_notified};
use super::csinode_floor::MinimalHost;
use super::host::{Host, Mode};
use crate::figure::{Figure, median};

pub(super) const UNTIL_LISTED_LABEL: &str = "Socket listening to driver in the CSINode, p50";

const DRIVERS: usize = 40;
const MEAN_GAP: Duration = Duration::from_millis(200);

pub(super) async fn measure(host: &mut Host) -> Vec<Figure> {
    host.restart(Mode::InCluster).await;
    let mut figures = Vec::new();
    figures.extend(measure_one_by_one(host).await);
    figures.extend(measure_all_at_once(host).await);
    figures
}

/// Removes what a host has published, so that the next host has to do the same work.
pub(super) fn clear_published_drivers() {
    let node = lab::NODE;
    lab::kubectl(&format!("delete csinode {node} --ignore-not-found"));
    lab::kubectl(&format!(
        "annotate node {node} csi.volume.kubernetes.io/nodeid-"
    ));
}

/// Measures the floor, which is the minimum time that any host could take. `host` is stopped, and
/// only its registry directory is used.
pub(super) async fn measure_floor(host: &mut Host) -> Figure {
    host.stop();
    clear_published_drivers();
    let bare_host = MinimalHost::start();
    let watch = Watch::open().await;
    let (_, time) = start_drivers_and_measure(&watch, |script| {
        let fake = host.serve(script);
        bare_host.register(fake.path());
        fake
    })
    .await;

    clear_published_drivers();
    Figure::time("The floor: the handshake and two API writes, p50", time)
}

/// Returns the driver names. The trailing `x` ensures that no name is a substring of another.
fn driver_names() -> Vec<String> {
    (0..DRIVERS).map(|index| format!("csi{index}x")).collect()
}

/// Starts the drivers one after another with `serve`. Returns them, and the median time until a
/// driver is in the CSINode.
async fn start_drivers_and_measure(
    watch: &Watch,
    serve: impl Fn(Script) -> FakePlugin,
) -> (Vec<FakePlugin>, Duration) {
    let mut fakes = Vec::new();
    let mut arrivals = Vec::new();
    for name in &driver_names() {
        fakes.push(serve(Script::csi(name)));
        arrivals.push(Instant::now());
        sleep_with_jitter(MEAN_GAP).await;
    }
    let mut until_listed = Vec::new();
    for (name, arrival) in driver_names().iter().zip(arrivals) {
        until_listed.push(
            watch
                .wait_for_event(arrival, |json| json.contains(name))
                .await,
        );
    }
    (fakes, median(&until_listed))
}

async fn measure_one_by_one(host: &Host) -> [Figure; 2] {
    let watch = Watch::open().await;
    let (fakes, until_listed) =
        start_drivers_and_measure(&watch, |script| host.serve(script)).await;

    let mut removals = Vec::new();
    for fake in &fakes {
        fake.unlink();
        removals.push(Instant::now());
        sleep_with_jitter(MEAN_GAP).await;
    }
    let mut until_removed = Vec::new();
    for (name, removal) in driver_names().iter().zip(removals) {
        until_removed.push(
            watch
                .wait_for_event(removal, |json| !json.contains(name))
                .await,
        );
    }

    [
        Figure::time(UNTIL_LISTED_LABEL, until_listed),
        Figure::time(
            "Socket removed to driver out of the CSINode, p50",
            median(&until_removed),
        ),
    ]
}

async fn measure_all_at_once(host: &Host) -> [Figure; 2] {
    let writes_before = lab::write_count();
    let started = Instant::now();
    let drivers: Vec<_> = (0..100)
        .map(|index| host.serve(Script::csi(&format!("many{index}"))))
        .collect();

    let time = wait_until_all_notified(&drivers).await - started;
    let writes = lab::write_count() - writes_before;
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

    /// Waits for the first event after `since` whose JSON satisfies `matches`, and returns the
    /// time from `since` to that event.
    async fn wait_for_event(&self, since: Instant, matches: impl Fn(&str) -> bool) -> Duration {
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
