use nodeplug::{Registry, Snapshot, device, dra};
use nodeplug_kube::Health;

/// The parts of a running host that the control API and the probes look at.
#[derive(Debug, Clone)]
pub(crate) struct Agent {
    pub(crate) registry: Registry,
    pub(crate) devices: device::Manager,
    pub(crate) dra: dra::Drivers,
    pub(crate) cluster: Option<Health>,
}

impl Agent {
    pub(crate) fn warnings(&self, snapshot: &Snapshot) -> Vec<String> {
        snapshot
            .warnings()
            .iter()
            .cloned()
            .chain(self.devices.warning())
            .chain(self.cluster.iter().flat_map(Health::warnings))
            .collect()
    }

    pub(crate) fn why_not_ready(&self) -> Option<String> {
        if let Some(cluster) = self.cluster.as_ref().filter(|cluster| !cluster.is_ready()) {
            return Some(format!(
                "the CSINode has not been written yet. {}",
                cluster.warnings().join(" ")
            ));
        }
        (!self.registry.is_synced()).then(|| "the first scan is not done".into())
    }

    pub(crate) async fn ready(&self) {
        self.registry.synced().await;
        if let Some(cluster) = &self.cluster {
            cluster.ready().await;
        }
    }
}
