//! Runs the same plugins against the kubelet, and then against `nodeplug run`.
//!
//! Most of the plugins are DRA drivers, whose registration needs no write to the API server.

mod arrivals;
mod csinode;
mod csinode_floor;
mod host;
mod latency;
pub(crate) mod mass_registration;
mod resources;

use crate::figure::Figure;
use crate::table::Table;
use host::Host;

pub(crate) async fn compare(table: &mut Table) {
    fastrand::seed(1);
    let mut nodeplug = Host::Nodeplug(None);
    let upstream = measure(&mut Host::Kubelet).await;
    // A floor is the minimum time that any host could take. Measure the floors right before the
    // figures that they are compared with, because the machine's speed drifts.
    let csinode_floor = csinode::measure_floor(&mut nodeplug).await;
    let notification_floor = latency::measure_floor().await;
    let ours = measure(&mut nodeplug).await;

    for (upstream, ours) in upstream.iter().zip(&ours) {
        table.add_comparison(upstream, ours);
        match ours.label.as_str() {
            latency::UNTIL_NOTIFIED_LABEL => table.add_floor(ours, &notification_floor),
            csinode::UNTIL_LISTED_LABEL => table.add_floor(ours, &csinode_floor),
            _ => {}
        }
    }

    let cpu_time = mass_registration::measure_cpu_time(&mut nodeplug, 10).await;
    table.add(&Figure::time("10,000 plugins at once: CPU time", cpu_time));
    for figure in mass_registration::measure_memory(&mut nodeplug).await {
        table.add(&figure);
    }
    for figure in resources::measure_idle_with_volumes(&mut nodeplug).await {
        table.add(&figure);
    }
}

/// Runs all measurements on one host. Each step restarts the host, and the last leaves it stopped.
async fn measure(host: &mut Host) -> Vec<Figure> {
    let mut figures = Vec::new();
    figures.extend(latency::measure_until_notified(host).await);
    figures.extend(csinode::measure(host).await);

    let cpu_time = mass_registration::measure_cpu_time(host, 1).await;
    figures.push(Figure::time("1,000 plugins at once: CPU time", cpu_time));
    csinode::clear_published_drivers();

    figures.push(latency::measure_startup(host).await);
    figures.extend(resources::measure_idle(host).await);
    figures.extend(resources::count_watches(host).await);
    figures
}
