//! The metrics of livenessprobe, with upstream's names and labels, in the Prometheus text format.
//!
//! The encoding is written by hand because dashboards match on `le="1"`. The OpenMetrics encoder
//! that the `nodeplug` program uses would write `le="1.0"`.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use nodeplug_util::lock;
use nodeplug_wire::client::{self, Detail};
use nodeplug_wire::tonic::Code;

pub(super) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

const OPERATIONS: &str = "csi_sidecar_operations_seconds";
/// The upper bound of each bucket, in seconds.
const BUCKET_BOUNDS: [f64; 13] = [
    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 25.0, 50.0, 120.0, 300.0, 600.0,
];

pub(super) struct Metrics {
    /// The process's start time, since the Unix epoch.
    start_time: Duration,
    /// The histograms, keyed by their labels. The map is bounded, because there is one driver and a
    /// fixed set of methods and status codes.
    operations: Mutex<BTreeMap<String, Histogram>>,
}

#[derive(Default)]
struct Histogram {
    /// For each of [`BUCKET_BOUNDS`], the number of calls that took at most that long.
    buckets: [u64; BUCKET_BOUNDS.len()],
    /// The total duration of all calls.
    seconds: f64,
    count: u64,
}

impl Metrics {
    pub(super) fn new() -> Self {
        Self {
            start_time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            operations: Mutex::default(),
        }
    }

    /// Awaits a call to the driver's Identity service, and records its duration and status code.
    pub(super) async fn measure<T>(
        &self,
        driver_name: &str,
        method: &str,
        call: impl Future<Output = Result<T, client::Error>>,
    ) -> Result<T, client::Error> {
        let started = Instant::now();
        let result = call.await;
        let seconds = started.elapsed().as_secs_f64();

        let driver_name = escape(driver_name);
        let code = code_name(result.as_ref().err());
        let labels = format!(
            r#"driver_name="{driver_name}",grpc_status_code="{code}",method_name="/csi.v1.Identity/{method}""#
        );
        lock(&self.operations)
            .entry(labels)
            .or_default()
            .observe(seconds);
        result
    }

    pub(super) fn encode(&self) -> String {
        let mut text = format!(
            "# HELP {OPERATIONS} How long calls to the CSI driver took\n\
             # TYPE {OPERATIONS} histogram\n"
        );
        for (labels, histogram) in &*lock(&self.operations) {
            text += &histogram.encode(labels);
        }
        text + &format!(
            "# HELP process_start_time_seconds When this process started, since the epoch\n\
             # TYPE process_start_time_seconds gauge\n\
             process_start_time_seconds {}\n",
            self.start_time.as_secs_f64()
        )
    }
}

impl Histogram {
    fn observe(&mut self, seconds: f64) {
        for (bucket, bound) in self.buckets.iter_mut().zip(BUCKET_BOUNDS) {
            if seconds <= bound {
                *bucket += 1;
            }
        }
        self.seconds += seconds;
        self.count += 1;
    }

    fn encode(&self, labels: &str) -> String {
        let Self { seconds, count, .. } = self;
        let mut text = String::new();
        for (bucket, bound) in self.buckets.iter().zip(BUCKET_BOUNDS) {
            text += &format!("{OPERATIONS}_bucket{{{labels},le=\"{bound}\"}} {bucket}\n");
        }
        text += &format!("{OPERATIONS}_bucket{{{labels},le=\"+Inf\"}} {count}\n");
        text += &format!("{OPERATIONS}_sum{{{labels}}} {seconds}\n");
        text + &format!("{OPERATIONS}_count{{{labels}}} {count}\n")
    }
}

/// Returns the status code that gRPC-Go would report for the call, spelt as in Go.
fn code_name(error: Option<&client::Error>) -> String {
    let Some(error) = error else {
        return "OK".into();
    };
    let code = match (error.status(), error.detail()) {
        (Some(status), _) => status.code(),
        (None, Detail::TimedOut) => Code::DeadlineExceeded,
        (None, _) => Code::Unavailable,
    };
    match code {
        Code::Cancelled => "Canceled".into(),
        code => format!("{code:?}"),
    }
}

fn escape(label_value: &str) -> String {
    label_value
        .replace('\\', r"\\")
        .replace('"', r#"\""#)
        .replace('\n', r"\n")
}
