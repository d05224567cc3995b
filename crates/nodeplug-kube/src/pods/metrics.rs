//! The kubelet's metrics of volumes, under the kubelet's names and labels.

use std::collections::BTreeMap;
use std::time::Duration;

use nodeplug::csi::{CallReport, Stats, Usage};
use prometheus_client::encoding::text::encode_registry;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::Histogram;
use prometheus_client::registry::Registry;

const BUCKET_SECONDS: [f64; 13] = [
    0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 15.0, 25.0, 50.0, 120.0, 300.0, 600.0,
];

type Histograms = Family<[(&'static str, String); 4], Histogram>;
/// A gauge's name, its help text, and the function that returns its value for a volume.
type VolumeGauge = (&'static str, &'static str, fn(&Measurement) -> Option<u64>);

const VOLUME_GAUGES: [VolumeGauge; 7] = [
    ("capacity_bytes", "The size of the volume", |it| {
        it.usage(Stats::bytes, Usage::total)
    }),
    (
        "available_bytes",
        "The space that is left in the volume",
        |it| it.usage(Stats::bytes, Usage::available),
    ),
    (
        "used_bytes",
        "The space that is in use in the volume",
        |it| it.usage(Stats::bytes, Usage::used),
    ),
    ("inodes", "The number of inodes that the volume has", |it| {
        it.usage(Stats::inodes, Usage::total)
    }),
    (
        "inodes_free",
        "The inodes that are left in the volume",
        |it| it.usage(Stats::inodes, Usage::available),
    ),
    (
        "inodes_used",
        "The inodes that are in use in the volume",
        |it| it.usage(Stats::inodes, Usage::used),
    ),
    (
        "health_status_abnormal",
        "Whether the volume's condition is abnormal",
        |it| Some(it.is_abnormal.into()),
    ),
];

/// The result of the last check of a volume.
#[derive(Debug, Clone)]
pub(super) struct Measurement {
    pub(super) stats: Option<Stats>,
    /// Whether the driver has reported a problem, or the node has found one with a mount.
    pub(super) is_abnormal: bool,
}

impl Measurement {
    /// As with the kubelet, a unit that the driver leaves out reads as 0, unless it reports neither.
    fn usage(&self, unit: fn(&Stats) -> Option<Usage>, amount: fn(&Usage) -> u64) -> Option<u64> {
        let stats = self.stats.as_ref()?;
        stats.bytes().or(stats.inodes())?;
        Some(unit(stats).as_ref().map_or(0, amount))
    }
}

/// Clones share the histograms.
#[derive(Clone)]
pub(super) struct Metrics {
    calls: Histograms,
    operations: Histograms,
}

impl Metrics {
    pub(super) fn new() -> Self {
        let histograms = || Histograms::new_with_constructor(|| Histogram::new(BUCKET_SECONDS));
        Self {
            calls: histograms(),
            operations: histograms(),
        }
    }

    pub(super) fn record_call(&self, call: &CallReport<'_>, is_migrated: bool) {
        let labels = [
            ("driver_name", call.driver().to_owned()),
            ("grpc_status_code", call.status_code()),
            ("method_name", call.method().to_owned()),
            ("migrated", is_migrated.to_string()),
        ];
        self.calls
            .get_or_create(&labels)
            .observe(call.duration().as_secs_f64());
    }

    /// `operation` is the kubelet's name for it, such as `volume_mount`.
    pub(super) fn record_operation(
        &self,
        operation: &str,
        driver: &str,
        is_migrated: bool,
        has_succeeded: bool,
        duration: Duration,
    ) {
        let status = if has_succeeded {
            "success"
        } else {
            "fail-unknown"
        };
        let labels = [
            ("migrated", is_migrated.to_string()),
            ("operation_name", operation.to_owned()),
            ("status", status.to_owned()),
            ("volume_plugin", format!("kubernetes.io/csi:{driver}")),
        ];
        self.operations
            .get_or_create(&labels)
            .observe(duration.as_secs_f64());
    }

    /// `claims` has the measurement of each claim, by its namespace and name.
    pub(super) fn to_text(&self, claims: &BTreeMap<(String, String), Measurement>) -> String {
        let mut registry = Registry::default();
        registry.register(
            "csi_operations_seconds",
            "The duration of calls to CSI drivers",
            self.calls.clone(),
        );
        registry.register(
            "storage_operation_duration_seconds",
            "The duration of operations on pods' volumes",
            self.operations.clone(),
        );
        for (name, help, value_of) in VOLUME_GAUGES {
            let gauges = Family::<[(&str, String); 2], Gauge>::default();
            for ((namespace, claim), measurement) in claims {
                if let Some(value) = value_of(measurement) {
                    let labels = [
                        ("namespace", namespace.clone()),
                        ("persistentvolumeclaim", claim.clone()),
                    ];
                    gauges
                        .get_or_create(&labels)
                        .set(value.try_into().unwrap_or(i64::MAX));
                }
            }
            registry.register(format!("kubelet_volume_stats_{name}"), help, gauges);
        }

        let mut text = String::new();
        // Writing to a string cannot fail.
        let _ = encode_registry(&mut text, &registry);
        text
    }
}
