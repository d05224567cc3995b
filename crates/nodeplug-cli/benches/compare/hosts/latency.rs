//! Measures how soon a plugin is notified of its registration.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use nodeplug_testkit::{FakePlugin, Script};
use nodeplug_wire::client::Client;
use nodeplug_wire::proto::registration::RegistrationStatus;
use tokio::sync::mpsc;

use super::arrivals::{sleep_with_jitter, wait_until_all_notified, wait_until_notified};
use super::host::{Host, Mode};
use crate::figure::{Figure, median, percentile};

pub(super) const UNTIL_NOTIFIED_LABEL: &str = "Socket listening to plugin notified, p50";

const ARRIVALS: usize = 200;
const MEAN_GAP: Duration = Duration::from_millis(25);
const STARTS: usize = 5;

/// Measures from the moment that a plugin starts to listen, with the host already running.
pub(super) async fn measure_until_notified(host: &mut Host) -> [Figure; 2] {
    host.restart(Mode::Standalone).await;
    let times = measure_latencies(|index| host.serve(Script::dra(&format!("d{index}")))).await;
    [
        Figure::time(UNTIL_NOTIFIED_LABEL, median(&times)),
        Figure::time(
            "Socket listening to plugin notified, p99",
            percentile(&times, 99),
        ),
    ]
}

/// Measures from the start of the host, with the plugins already listening.
pub(super) async fn measure_startup(host: &mut Host) -> Figure {
    let mut times = Vec::new();
    for _ in 0..STARTS {
        host.stop();
        let fakes = host.serve_many(10);
        let started = Instant::now();
        host.start(Mode::Standalone);
        times.push(wait_until_all_notified(&fakes).await - started);
    }
    Figure::time("Host start to 10 sockets registered", median(&times))
}

/// Measures the floor, which is the minimum time that any host could take. In place of a host, a
/// client runs on its own thread and is given each socket's path.
pub(super) async fn measure_floor() -> Figure {
    let (sender, sockets) = mpsc::unbounded_channel();
    std::thread::spawn(|| register_each(sockets));

    let times = measure_latencies(|index| {
        let fake = Script::dra("floor").serve(format!("/var/lib/floor-{index}"));
        sender.send(fake.path()).unwrap();
        fake
    })
    .await;
    Figure::time("The floor: a connect and two calls, p50", median(&times))
}

#[tokio::main(flavor = "current_thread")]
async fn register_each(mut sockets: mpsc::UnboundedReceiver<PathBuf>) {
    while let Some(socket) = sockets.recv().await {
        let client = Client::connect(&socket).await.unwrap();
        client.get_info().await.unwrap();
        let registered = RegistrationStatus {
            plugin_registered: true,
            error: String::new(),
        };
        client.notify_registration_status(registered).await.unwrap();
    }
}

/// Starts plugins one after another with `serve`, and returns how long each waited for its
/// notification.
async fn measure_latencies(serve: impl Fn(usize) -> FakePlugin) -> Vec<Duration> {
    let mut fakes = Vec::new();
    let mut listening_since = Vec::new();
    for index in 0..ARRIVALS {
        fakes.push(serve(index));
        listening_since.push(Instant::now());
        sleep_with_jitter(MEAN_GAP).await;
    }

    // Each plugin records the time of its own notification, so reading it later adds no error.
    let mut times = Vec::new();
    for (fake, since) in fakes.iter().zip(listening_since) {
        times.push(wait_until_notified(fake).await - since);
    }
    times
}
