//! Reports the pods' volumes whose mounts on the node cannot be used.

use crate::doctor::facts::host::{BrokenMount, MountProblem};
use crate::doctor::facts::objects::Pod;
use crate::doctor::facts::{NodeContext, Stage};
use crate::doctor::report::{Finding, Fix, Report, Severity, Stall};
use crate::doctor::rules::kubectl;
use crate::doctor::rules::volume::usage;

/// Reports the mounts of `pod`, or else of all pods.
pub(crate) fn check(context: &NodeContext<'_>, pod: Option<&Pod>, report: &mut Report) {
    let mounts = context
        .node
        .host
        .iter()
        .flat_map(|host| &host.broken_mounts);
    for mount in mounts.filter(|mount| pod.is_none_or(|pod| pod.metadata.uid == mount.pod_uid)) {
        report.add(finding(mount).with_stall(Stall::new(Stage::Use, None, context.now)));
    }
}

fn finding(mount: &BrokenMount) -> Finding {
    let restart = |advice: &str| match &mount.pod {
        Some((namespace, name)) => Fix::with_command(
            format!(
                "{advice} That loses the data in emptyDir and ephemeral volumes, and a pod without a controller is not recreated:"
            ),
            kubectl::command_by_name("delete", "pod", namespace, name),
        ),
        None => advice.into(),
    };
    let (state, fix) = match &mount.problem {
        MountProblem::Dead(_) => (
            "is dead. A restart of a FUSE driver's pod does this, and so does a failed disk or a changed NFS export",
            restart(
                "Delete every pod on the node that uses the volume, so that the kubelet mounts it again.",
            ),
        ),
        MountProblem::Hangs => (
            "did not respond within 2 s",
            "Check the volume's server, and the node's network connection to it.".into(),
        ),
        MountProblem::RemountedReadOnly => (
            "was mounted for writing, but its file system is read-only. The kernel does that after an I/O error",
            restart(
                "Read dmesg, and fix the storage. Then delete every pod on the node that uses the volume.",
            ),
        ),
        MountProblem::Full => (
            "has no free space or no free inodes",
            "Raise the claim's requested size, or delete files from the volume.".into(),
        ),
    };
    let pod = match &mount.pod {
        Some((namespace, name)) => format!("{namespace}/{name}"),
        None => format!("with the UID {}", mount.pod_uid),
    };
    let finding = Finding::error(
        usage::CODE,
        format!("volume {}", mount.volume),
        format!("the volume's mount in the pod {pod} {state}"),
        fix,
    );
    match &mount.problem {
        MountProblem::Dead(error) => finding.with_evidence([error]),
        MountProblem::Full => finding.with_severity(Severity::Warning),
        _ => finding,
    }
}
