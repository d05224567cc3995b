//! Runs the same plugins against the kubelet, and then against `nodeplug run`.
//!
//! Most of the plugins are DRA drivers, whose registration needs no write to the API server.

mod arrivals;
pub(crate) mod crowd;
mod csinode;
mod csinode_floor;
mod host;
mod latency;
mod resources;

use crate::figure::Figure;
use crate::table::Table;
use host::Host;

pub(crate) async fn compare(table: &mut Table) {
    fastrand::seed(1);
    let mut nodeplug = Host::Nodeplug(None);
    let upstream = measure(&mut Host::Kubelet).await;
    // Measure the floors right before the figures that they belong to, because the machine's speed
    // drifts.
    let csinode_floor = csinode::floor(&mut nodeplug).await;
    let notice_floor = latency::floor().await;
    let ours = measure(&mut nodeplug).await;

    for (upstream, ours) in upstream.iter().zip(&ours) {
        table.compare(upstream, ours);
        match ours.label.as_str() {
            latency::UNTIL_NOTIFIED => table.add_floor(ours, &notice_floor),
            csinode::UNTIL_LISTED => table.add_floor(ours, &csinode_floor),
            _ => {}
        }
    }

    let cpu_time = crowd::cpu_time(&mut nodeplug, 10).await;
    table.add(&Figure::time("10,000 plugins at once: CPU time", cpu_time));
    for figure in crowd::memory(&mut nodeplug).await {
        table.add(&figure);
    }
    for figure in resources::when_idle_with_volumes(&mut nodeplug).await {
        table.add(&figure);
    }
}

/// Runs all measurements on one host. Each step restarts the host, and the last leaves it stopped.
async fn measure(host: &mut Host) -> Vec<Figure> {
    let mut figures = Vec::new();
    figures.extend(latency::until_notified(host).await);
    figures.extend(csinode::measure(host).await);

    let cpu_time = crowd::cpu_time(host, 1).await;
    figures.push(Figure::time("1,000 plugins at once: CPU time", cpu_time));
    csinode::clear();

    figures.push(latency::start_up(host).await);
    figures.extend(resources::when_idle(host).await);
    figures.extend(resources::watches(host).await);
    figures
}
