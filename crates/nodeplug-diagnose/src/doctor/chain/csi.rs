//! The links of a CSI driver: that it is installed, runs on the node, and is registered there.
//!
//! Codes: `driver-not-installed`, `migrated-without-driver`, `missing-from-csinode`.

use nodeplug_kube::migration::InTreePlugin;
use nodeplug_wire::proto::registration::CSI_PLUGIN;

use super::driver_pod::{self, DriverPod};
use super::{Chain, Outcome, age, broken, mount, paths, placement, registration, spelling};
use crate::doctor::checks::advice::why_not_listed;
use crate::doctor::facts::remote::{Log, Role, Scene, Verdict};
use crate::doctor::report::{Finding, LinkState};

const CSINODE: &str = "CSINode";
const LIST_DRIVERS: &str = "kubectl get csidrivers";

/// Finds a driver that neither a DaemonSet nor the node has.
pub(super) fn check_installed(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    driver: &str,
    migrated_from: Option<InTreePlugin>,
) -> Outcome {
    let has_object = scene.installed.csidriver(driver).is_some();
    let may_be_there = !scene.serving_csi(driver).is_empty()
        || scene.node.listed_driver(driver).is_some()
        || scene.node.csinode.is_err()
        || (has_object && !scene.has_node());
    if may_be_there {
        return Ok(());
    }

    if let Some(plugin) = migrated_from {
        let message = format!("{plugin} is migrated, and its driver {driver} is not installed");
        let subject = if scene.has_node() {
            &scene.node.name
        } else {
            driver
        };
        let finding = Finding::error(
            "migrated-without-driver",
            subject,
            message,
            format!("Install {driver}."),
        );
        return broken("driver", finding.about(driver));
    }

    let nearest = spelling::nearest(driver, scene.csi_drivers()).filter(|_| !has_object);
    let is_unsure = scene.installed.daemonsets.is_err()
        || scene
            .workloads
            .iter()
            .any(|workload| workload.is_unnamed_csi_driver());
    if is_unsure && nearest.is_none() {
        return Ok(());
    }
    chain.want(&scene.installed.daemonsets);

    let (message, advice) = match nearest {
        _ if has_object => (
            "it has a CSIDriver, but no DaemonSet runs it",
            "Install the driver's part for nodes.",
        ),
        Some(_) => (
            "no driver of this name is installed",
            "Correct the name in the volume, which takes making that again; or install the driver.",
        ),
        None => ("no driver of this name is installed", "Install the driver."),
    };
    let message = format!("{message}{}", spelling::suggestion(nearest));
    let finding = Finding::error(
        "driver-not-installed",
        driver,
        message,
        format!("{advice} These are known:"),
    );
    broken(
        "driver",
        finding.with_command(LIST_DRIVERS.into()).about(driver),
    )
}

/// Follows a driver to its registration on the scene's node. Gives its pod, if that is known.
pub(super) fn follow<'s, 'a>(
    chain: &mut Chain<'_>,
    scene: &'s Scene<'a>,
    driver: &'s str,
) -> Outcome<Option<DriverPod<'s, 'a>>> {
    let is_listed = scene.node.listed_driver(driver).is_some();
    let workload = placement::nearest(scene, scene.serving_csi(driver));
    // With no right to list pods, the CSINode still tells something.
    let Some(workload) = workload.filter(|_| scene.node.pods.is_ok()) else {
        follow_without_pod(chain, scene, driver)?;
        return Ok(None);
    };

    let pod = DriverPod::follow(chain, scene, workload, driver)?;
    let may_be_listed = is_listed || scene.node.csinode.is_err();
    paths::check_registry(&pod, may_be_listed)?;
    paths::check_endpoint(&pod, may_be_listed)?;
    if !is_listed {
        registration::check_not_refused(&pod)?;
    }
    registration::check_reaches_driver(&pod)?;
    pod.check_stays_up(Role::Registrar)?;
    pod.runs(chain);
    mount::check_propagation(chain, &pod);

    chain.need(CSINODE, &scene.node.csinode)?;
    if !is_listed && pod.has_just_started() {
        return chain.open(
            CSINODE,
            "the driver has just started, and is not listed yet",
        );
    }
    if !is_listed {
        return broken(CSINODE, not_listed(&pod));
    }
    chain.sound(CSINODE, format!("it lists {driver}"));

    let path = workload.spec.registration_path().unwrap_or_default();
    if workload.log().and_then(Log::verdict) == Some(Verdict::Awaited) {
        let reason = "the CSINode lists it, but its registrar's log shows no call from the kubelet";
        chain
            .report
            .add_unconfirmed_once(CSI_PLUGIN, driver, path, reason);
    } else {
        chain.report.add_healthy_once(CSI_PLUGIN, driver, path);
    }
    Ok(Some(pod))
}

fn not_listed(pod: &DriverPod<'_, '_>) -> Finding {
    let why = match (
        pod.workload.log().and_then(Log::verdict),
        pod.scene.node.object(),
    ) {
        (Some(Verdict::Registered), _) => {
            return registration::lost(pod, "the CSINode does not list it");
        }
        (Some(Verdict::Awaited), _) if pod.workload.log().is_some_and(Log::was_ever_called) => {
            "Its registrar has made its socket again, which a kubelet notices within seconds"
        }
        (Some(Verdict::Awaited), _) if pod.has_overlapped() => {
            return registration::lost(pod, "the CSINode does not list it");
        }
        (Some(Verdict::Awaited), _) => {
            "The kubelet has not called its registrar, and --image finds out why"
        }
        (_, Some(node)) => why_not_listed(node),
        (_, None) => "Its log does not say why",
    };
    let message = format!(
        "its pod {} has run for {}, but the CSINode does not list it. {why}",
        pod.name(),
        age(pod.uptime())
    );
    pod.error(
        "missing-from-csinode",
        message,
        "If it stays so, have it register again:",
    )
    .with_command(pod.restart())
}

/// For a driver that runs outside Kubernetes, or whose pod we cannot see or recognise.
fn follow_without_pod(chain: &mut Chain<'_>, scene: &Scene<'_>, driver: &str) -> Outcome {
    let could_look = chain
        .need(driver_pod::LINK, &scene.node.pods)
        .and_then(|_| chain.need(driver_pod::LINK, &scene.installed.daemonsets));
    if could_look.is_ok() {
        chain.add(
            driver_pod::LINK,
            LinkState::Unknown,
            "found none that names this driver",
        );
    }

    chain.need(CSINODE, &scene.node.csinode)?;
    if scene.node.listed_driver(driver).is_none() {
        let message = format!(
            "the CSINode of {} does not list it, and its pod was not found",
            scene.node.name
        );
        let finding = Finding::error(
            "missing-from-csinode",
            driver,
            message,
            "See that the driver is installed, and has a pod on that node. These are known:",
        );
        return broken(
            CSINODE,
            finding.with_command(LIST_DRIVERS.into()).about(driver),
        );
    }

    chain.sound(CSINODE, format!("it lists {driver}"));
    // The kubelet keeps the entry of a driver that was killed.
    let reason = "the CSINode lists it, but no pod was found that would show that it still runs";
    chain
        .report
        .add_unconfirmed_once(CSI_PLUGIN, driver, "", reason);
    Ok(())
}
