//! Checks a CSI driver: that it is installed, is running on the node, and is registered there.
//!
//! Codes: `driver-not-installed`, `migrated-without-driver`, `missing-from-csinode`.

use nodeplug_kube::migration::InTreePlugin;
use nodeplug_wire::proto::registration::CSI_PLUGIN;

use super::driver_pod::{self, DriverPod};
use super::{Chain, Outcome, age, broken, mount, paths, placement, registration, spelling};
use crate::doctor::checks::advice::why_not_listed;
use crate::doctor::facts::remote::{Log, NodeContext, RegistrationState, Role};
use crate::doctor::report::{Finding, LinkState};

const CSINODE: &str = "CSINode";
const LIST_DRIVERS: &str = "kubectl get csidrivers";

/// Finds a driver that has neither a DaemonSet nor an entry in the node's CSINode.
pub(super) fn check_installed(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    driver: &str,
    migrated_from: Option<InTreePlugin>,
) -> Outcome {
    let has_object = context.installed.csidriver(driver).is_some();
    let may_be_there = !context.serving_csi(driver).is_empty()
        || context.node.listed_driver(driver).is_some()
        || context.node.csinode.is_err()
        || (has_object && !context.has_node());
    if may_be_there {
        return Ok(());
    }

    if let Some(plugin) = migrated_from {
        let message =
            format!("{plugin} is migrated to CSI, but its driver {driver} is not installed");
        let subject = if context.has_node() {
            &context.node.name
        } else {
            driver
        };
        let finding = Finding::error(
            "migrated-without-driver",
            subject,
            message,
            format!("Install {driver}."),
        );
        return broken("driver", finding.with_plugin(driver));
    }

    let nearest = spelling::nearest(driver, context.csi_drivers()).filter(|_| !has_object);
    let is_unsure = context.installed.daemonsets.is_err()
        || context
            .workloads
            .iter()
            .any(|workload| workload.is_unnamed_csi_driver());
    if is_unsure && nearest.is_none() {
        return Ok(());
    }
    chain.optional(&context.installed.daemonsets);

    let (message, advice) = match nearest {
        _ if has_object => (
            "the driver has a CSIDriver object, but no DaemonSet runs it",
            "Install the driver's node plugin.",
        ),
        Some(_) => (
            "no driver of this name is installed",
            "Recreate the volume with the correct driver name, or install the driver.",
        ),
        None => ("no driver of this name is installed", "Install the driver."),
    };
    let message = format!("{message}{}", spelling::suggestion(nearest));
    let finding = Finding::error(
        "driver-not-installed",
        driver,
        message,
        format!("{advice} To list the installed drivers:"),
    );
    broken(
        "driver",
        finding
            .with_command(LIST_DRIVERS.into())
            .with_plugin(driver),
    )
}

/// Checks a driver's links up to its registration on the node. Returns the driver's pod, if it is
/// known.
pub(super) fn follow<'s, 'a>(
    chain: &mut Chain<'_>,
    context: &'s NodeContext<'a>,
    driver: &'s str,
) -> Outcome<Option<DriverPod<'s, 'a>>> {
    let is_listed = context.node.listed_driver(driver).is_some();
    let workload = placement::nearest(context, context.serving_csi(driver));
    // Without permission to list pods, the CSINode can still be checked.
    let Some(workload) = workload.filter(|_| context.node.pods.is_ok()) else {
        follow_without_pod(chain, context, driver)?;
        return Ok(None);
    };

    let pod = DriverPod::follow(chain, context, workload, driver)?;
    let may_be_listed = is_listed || context.node.csinode.is_err();
    paths::check_registry(&pod, may_be_listed)?;
    paths::check_endpoint(&pod, may_be_listed)?;
    if !is_listed {
        registration::check_not_refused(&pod)?;
    }
    registration::check_reaches_driver(&pod)?;
    pod.check_not_crashing(Role::Registrar)?;
    pod.report_running(chain);
    mount::check_propagation(chain, &pod);

    chain.require(CSINODE, &context.node.csinode)?;
    if !is_listed && pod.has_just_started() {
        return chain.inconclusive(
            CSINODE,
            "the driver has just started, and is not listed yet",
        );
    }
    if !is_listed {
        return broken(CSINODE, not_listed(&pod));
    }
    chain.ok(CSINODE, format!("lists {driver}"));

    let path = workload.spec.registration_path().unwrap_or_default();
    if workload.log().and_then(Log::registration_state) == Some(RegistrationState::Waiting) {
        let reason =
            "the CSINode lists the driver, but the registrar's log shows no call from the kubelet";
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
        pod.workload.log().and_then(Log::registration_state),
        pod.context.node.object(),
    ) {
        (Some(RegistrationState::Registered), _) => {
            return registration::lost(pod, "the CSINode no longer lists the driver");
        }
        (Some(RegistrationState::Waiting), _)
            if pod.workload.log().is_some_and(Log::was_ever_called) =>
        {
            "The registrar has recreated its socket, which the kubelet normally notices within \
             seconds"
        }
        (Some(RegistrationState::Waiting), _) if pod.has_overlapped() => {
            return registration::lost(pod, "the CSINode no longer lists the driver");
        }
        (Some(RegistrationState::Waiting), _) => {
            "The kubelet has not called the registrar. Run doctor with --image to find out why"
        }
        (_, Some(node)) => why_not_listed(node),
        (_, None) => "The registrar's log does not show why",
    };
    let message = format!(
        "the driver's pod {} has been running for {}, but the CSINode does not list the driver. \
         {why}",
        pod.name(),
        age(pod.uptime())
    );
    pod.error(
        "missing-from-csinode",
        message,
        "If this persists, restart the pod so that the driver registers again:",
    )
    .with_command(pod.restart_command())
}

/// Checks a driver that runs outside Kubernetes, or whose pod we cannot read or identify.
fn follow_without_pod(chain: &mut Chain<'_>, context: &NodeContext<'_>, driver: &str) -> Outcome {
    let could_look = chain
        .require(driver_pod::LINK, &context.node.pods)
        .and_then(|_| chain.require(driver_pod::LINK, &context.installed.daemonsets));
    if could_look.is_ok() {
        chain.add(
            driver_pod::LINK,
            LinkState::Unknown,
            "no pod was found for this driver",
        );
    }

    chain.require(CSINODE, &context.node.csinode)?;
    if context.node.listed_driver(driver).is_none() {
        let message = format!(
            "the CSINode of {} does not list the driver, and the driver's pod was not found",
            context.node.name
        );
        let finding = Finding::error(
            "missing-from-csinode",
            driver,
            message,
            "Check that the driver is installed and has a pod on that node. To list the installed \
             drivers:",
        );
        return broken(
            CSINODE,
            finding
                .with_command(LIST_DRIVERS.into())
                .with_plugin(driver),
        );
    }

    chain.ok(CSINODE, format!("lists {driver}"));
    // The kubelet keeps the entry of a driver that was killed.
    let reason =
        "the CSINode lists the driver, but no pod was found to confirm that it is still running";
    chain
        .report
        .add_unconfirmed_once(CSI_PLUGIN, driver, "", reason);
    Ok(())
}
