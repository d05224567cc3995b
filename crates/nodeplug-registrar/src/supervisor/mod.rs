//! Keeps one driver registered through its restarts.

use std::time::Duration;

use nodeplug_sdk::proto::csi::NodeGetInfoResponse;
use nodeplug_sdk::{Registration, Status, StatusStream};
use nodeplug_wire::text::{printable, with_causes};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use crate::driver::Driver;
use crate::options::Options;

const REFUSAL_LIMIT: Duration = Duration::from_secs(120);
const SILENCE_LIMIT: Duration = Duration::from_secs(10);
/// Keeps a driver that hangs up after every call from being called in a tight loop.
const RECONNECT_DELAY: Duration = Duration::from_millis(20);

/// The driver's name and its standing, once there is a socket for it.
pub(crate) type Standing = Option<(String, Status)>;

/// An error ends the program with status 1.
pub(crate) async fn run(
    options: &Options,
    standing: &watch::Sender<Standing>,
    shutdown: &CancellationToken,
) -> Result<(), String> {
    let mut next = shutdown
        .run_until_cancelled(Driver::wait_for(&options.driver_socket, options.timeout))
        .await;
    while let Some(driver) = next.take() {
        let name = driver.name.clone();
        if name.is_empty() {
            return Err("the driver's GetPluginInfo gave an empty name".into());
        }
        info!(
            "registering {} in {}",
            printable(&name),
            options.registry.display()
        );
        let registration = Registration::csi(&name, &options.endpoint);
        let (statuses, called) = (registration.status(), registration.called());
        let mut refusal = None;
        let refused = async {
            let reason = lasting_refusal(statuses, |status| {
                drop(standing.send_replace(Some((name.clone(), status))))
            })
            .await;
            // A driver that is away is waited for without end.
            if Driver::connect(&options.driver_socket, options.timeout)
                .await
                .is_err()
            {
                std::future::pending::<()>().await;
            }
            reason
        };
        let until = async {
            tokio::select! {
                () = shutdown.cancelled() => {}
                changed = next_change(driver, options, standing) => next = Some(changed),
                reason = refused => refusal = Some(reason),
                () = warn_of_silence(called, options, standing) => {}
            }
        };
        registration
            .run(&options.registry, until)
            .await
            .map_err(|error| match error {
                nodeplug_sdk::Error::SocketName(_) => {
                    format!("the driver's name will not do: {}", with_causes(&error))
                }
                _ => format!("{}; check -plugin-registration-path", with_causes(&error)),
            })?;
        if let Some(reason) = refusal {
            return Err(format!(
                "the kubelet has refused {} for 2 minutes: {reason}",
                printable(&name)
            ));
        }
    }
    Ok(())
}

async fn lasting_refusal(mut statuses: StatusStream, report: impl Fn(Status)) -> String {
    let mut refusal: Option<(Instant, String)> = None;
    loop {
        let status = match &refusal {
            Some((since, reason)) => {
                match timeout_at(*since + REFUSAL_LIMIT, statuses.next()).await {
                    Ok(status) => status,
                    Err(_) => return reason.clone(),
                }
            }
            None => statuses.next().await,
        };
        let Some(status) = status else {
            return std::future::pending().await;
        };
        refusal = if let Status::Refused(reason) = &status {
            warn!("{status}; trying again");
            Some((
                refusal.map_or_else(Instant::now, |(since, _)| since),
                reason.clone(),
            ))
        } else {
            info!("{status}");
            None
        };
        report(status);
    }
}

/// Never returns.
async fn warn_of_silence(
    called: impl Future<Output = ()>,
    options: &Options,
    standing: &watch::Sender<Standing>,
) {
    if tokio::time::timeout(SILENCE_LIMIT, called).await.is_err()
        && matches!(*standing.borrow(), Some((_, Status::Waiting)))
    {
        warn!(
            "no kubelet has called in 10 s, so {} is probably not the kubelet's plugins_registry. Mount the one under \
             the kubelet's --root-dir; `nodeplug doctor` on the node finds it",
            options.registry.display()
        );
    }
    std::future::pending().await
}

/// Returns the driver once it has come back so changed that it has to be registered afresh.
async fn next_change(
    mut driver: Driver,
    options: &Options,
    standing: &watch::Sender<Standing>,
) -> Driver {
    let (name, mut registered) = (driver.name.clone(), None);
    loop {
        let info = tokio::select! {
            info = driver.node_info() => Some(info),
            () = driver.stopped() => None,
        };
        if let Some(info) = info {
            match compare(registered.get_or_insert_with(|| info.clone()), &info) {
                Difference::None => {}
                Difference::TopologyValue(change) => warn!(
                    "the driver's topology has changed: {change}. The kubelet would refuse that, so the old registration \
                     stays. Correct the Node's label, then restart this pod"
                ),
                // The instance that has the socket sees to it.
                Difference::Other
                    if matches!(*standing.borrow(), Some((_, Status::StandingBy))) =>
                {
                    registered = Some(info)
                }
                Difference::Other => {
                    info!("the driver's node ID, topology keys or volume limit have changed");
                    return driver;
                }
            }
            driver.stopped().await;
        }
        sleep(RECONNECT_DELAY).await;
        driver = Driver::wait_for(&options.driver_socket, options.timeout).await;
        // A refusal may have been for the driver's absence, so its back-off and its time limit start anew.
        if driver.name != name || matches!(*standing.borrow(), Some((_, Status::Refused(_)))) {
            return driver;
        }
    }
}

enum Difference {
    None,
    TopologyValue(String),
    Other,
}

fn compare(old: &NodeGetInfoResponse, new: &NodeGetInfoResponse) -> Difference {
    let [before, after] = [old, new].map(|info| {
        info.accessible_topology
            .clone()
            .unwrap_or_default()
            .segments
    });
    let changed = before
        .iter()
        .find_map(|(key, was)| Some((key, was, after.get(key).filter(|now| *now != was)?)));
    match changed {
        Some((key, was, now)) => {
            Difference::TopologyValue(printable(&format!("{key} was {was} and is {now}")))
        }
        None if (&old.node_id, old.max_volumes_per_node, &before)
            == (&new.node_id, new.max_volumes_per_node, &after) =>
        {
            Difference::None
        }
        None => Difference::Other,
    }
}
