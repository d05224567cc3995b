//! The same plugins against the kubelet, and then against `nodeplug run`.
//!
//! Most of the plugins are DRA drivers, whose registration needs no write to the API server.

mod arrivals;
pub(crate) mod crowd;
mod csinode;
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
    let ours = measure(&mut nodeplug).await;
    for (upstream, ours) in upstream.iter().zip(&ours) {
        table.compare(upstream, ours);
    }

    let cpu_time = crowd::cpu_time(&mut nodeplug, 10).await;
    table.add(&Figure::time("10,000 plugins at once: CPU time", cpu_time));
    nodeplug.stop();
    table.add(&latency::floor().await);
}

/// Each step restarts the host, and the last leaves it stopped.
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
