//! Checks a CSI driver: that it is installed, is running on the node, and is registered there.
//!
//! Code: `driver-not-installed`.

use nodeplug_kube::migration::InTreePlugin;
use nodeplug_util::spelling;
use nodeplug_wire::proto::registration::CSI_PLUGIN;

use super::driver_pod::{self, DriverPod};
use super::instance::{Instance, Presence};
use super::{csinode, directories, endpoint, placement, registration};
use crate::doctor::facts::{Log, NodeContext, RegistrationState, Role};
use crate::doctor::report::{Finding, LinkState};
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link, fail_link_if_some};
use crate::doctor::rules::volume::{in_tree, mount};

const CSINODE_LINK: &str = "CSINode";

/// Fails if the driver has neither a DaemonSet nor an entry in the node's CSINode.
pub(crate) fn check_installed(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    driver: &str,
    migrated_from: Option<InTreePlugin>,
) -> ChainResult {
    let has_csidriver = context.installed.csidriver(driver).is_some();
    let may_be_installed = !context.csi_driver_workloads(driver).is_empty()
        || context.node.listed_driver(driver).is_some()
        || context.node.csinode.is_err()
        || (has_csidriver && !context.has_node());
    if may_be_installed {
        return Ok(());
    }

    if let Some(plugin) = migrated_from {
        return fail_link(
            "driver",
            in_tree::missing_driver_finding(context.node, plugin),
        );
    }

    let similar_name =
        spelling::closest_match(driver, context.csi_drivers()).filter(|_| !has_csidriver);
    let may_have_unidentified_daemonset = context.installed.daemonsets.is_err()
        || context
            .workloads
            .iter()
            .any(|workload| workload.is_unnamed_csi_driver());
    if may_have_unidentified_daemonset && similar_name.is_none() {
        return Ok(());
    }
    chain.ok_or_record_skipped(&context.installed.daemonsets);

    let (message, advice) = match similar_name {
        _ if has_csidriver => (
            "the driver has a CSIDriver object, but no DaemonSet runs it",
            "Install the driver's node plugin.",
        ),
        Some(_) => (
            "no driver of this name is installed",
            "Recreate the volume with the correct driver name, or install the driver.",
        ),
        None => ("no driver of this name is installed", "Install the driver."),
    };
    let message = format!("{message}{}", spelling::did_you_mean(similar_name));
    let finding = Finding::error(
        "driver-not-installed",
        driver,
        message,
        format!("{advice} To list the installed drivers:"),
    );
    fail_link(
        "driver",
        finding
            .with_command("kubectl get csidrivers".into())
            .with_plugin(driver),
    )
}

/// Checks a driver's links up to its registration on the node. Returns the driver's pod, if it is
/// known.
pub(crate) fn check_links_up_to_registration<'s, 'a>(
    chain: &mut Chain<'_>,
    context: &'s NodeContext<'a>,
    driver: &'s str,
) -> ChainResult<Option<DriverPod<'s, 'a>>> {
    let is_listed = context.node.listed_driver(driver).is_some();
    let workload = placement::select_workload(context, context.csi_driver_workloads(driver));
    // Without permission to list pods, the CSINode can still be checked.
    let Some(workload) = workload.filter(|_| context.node.pods.is_ok()) else {
        check_without_pod(chain, context, driver)?;
        return Ok(None);
    };

    let pod = DriverPod::check_until_running(chain, context, workload, driver)?;
    let may_be_listed = is_listed || context.node.csinode.is_err();
    directories::check_registry(&pod, may_be_listed)?;
    endpoint::check_pod(&pod, may_be_listed)?;
    if !is_listed {
        registration::check_not_refused(&pod)?;
    }
    pod.check_not_crashing(Role::Registrar)?;
    pod.report_running(chain);
    mount::check_propagation(chain, &pod);

    chain.require(CSINODE_LINK, &context.node.csinode)?;
    if !is_listed && pod.has_just_started() {
        return chain.stop_as_inconclusive(
            CSINODE_LINK,
            "the driver has just started, and is not listed yet",
        );
    }
    if !is_listed && has_lost_registration(&pod) {
        let evidence = "the CSINode no longer lists the driver";
        return fail_link(CSINODE_LINK, registration::lost_finding(&pod, evidence));
    }
    fail_link_if_some(
        CSINODE_LINK,
        csinode::check_listed(context.node, &pod.instance()),
    )?;
    chain.pass_link(CSINODE_LINK, format!("lists {driver}"));

    let path = workload.spec.registration_path().unwrap_or_default();
    if pod.registration_state() == Some(RegistrationState::Waiting) {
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

/// Whether a driver that the CSINode does not list has lost its registration. Either its log shows
/// that it was registered, or it is still waiting for the kubelet's first call and the pod that it
/// replaced may have deleted its socket.
fn has_lost_registration(pod: &DriverPod<'_, '_>) -> bool {
    match pod.registration_state() {
        Some(RegistrationState::Registered) => true,
        Some(RegistrationState::Waiting) => {
            pod.may_have_overlapped_old_pod()
                && !pod
                    .workload
                    .log()
                    .is_some_and(Log::has_any_registration_result)
        }
        _ => false,
    }
}

/// Checks a driver that runs outside Kubernetes, or whose pod we cannot read or identify.
fn check_without_pod(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    driver: &str,
) -> ChainResult {
    let pod_search = chain
        .require(driver_pod::LINK, &context.node.pods)
        .and_then(|_| chain.require(driver_pod::LINK, &context.installed.daemonsets));
    if pod_search.is_ok() {
        chain.add_link(
            driver_pod::LINK,
            LinkState::Unknown,
            "no pod was found for this driver",
        );
    }

    chain.require(CSINODE_LINK, &context.node.csinode)?;
    let node = &context.node.name;
    let plugin = Instance::new(driver, Presence::NotFound { node });
    fail_link_if_some(CSINODE_LINK, csinode::check_listed(context.node, &plugin))?;

    chain.pass_link(CSINODE_LINK, format!("lists {driver}"));
    // The CSINode entry does not prove that the driver is running. A driver that is killed leaves
    // its registration socket behind, so the kubelet keeps its entry.
    let reason =
        "the CSINode lists the driver, but no pod was found to confirm that it is still running";
    chain
        .report
        .add_unconfirmed_once(CSI_PLUGIN, driver, "", reason);
    Ok(())
}
