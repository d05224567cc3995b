//! Explains a container that cannot start, or that keeps exiting, because of a volume or a device.
//!
//! Codes: `container-mount-fails`, `container-device-fails`, and `volume-unusable` for a crash.

use crate::doctor::facts::objects::{Container, ContainerStatus, Pod, VolumeMount};
use crate::doctor::facts::{NodeContext, PodFacts, Stage};
use crate::doctor::report::{Finding, Stall};
use crate::doctor::rules::known_errors;
use crate::doctor::rules::volume::usage;

const DEVICE_SIGNS: [&str; 8] = [
    "CDI device",
    "nvidia-container",
    "device information",
    "not a device node",
    "endpoint not found in cache",
    "healthy devices",
    "PreStartContainer",
    "for resource",
];
const MOUNT_SIGNS: [&str; 8] = [
    "subPath",
    "subpath",
    "error mounting",
    "shared mount",
    "slave mount",
    "/volumes/kubernetes.io~",
    "mount source path",
    "cannot find volume",
];

/// Returns the error of the kubelet or the container runtime, if they could not start the container.
pub(super) fn start_error(status: &ContainerStatus) -> Option<String> {
    let waiting = status
        .state
        .waiting
        .as_ref()
        .filter(|it| it.reason != "CrashLoopBackOff");
    let exit = status
        .last_termination()
        .filter(|it| ["StartError", "ContainerCannotRun"].contains(&it.reason.as_str()));
    let (reason, message) = waiting
        .map(|it| (&it.reason, &it.message))
        .or(exit.map(|it| (&it.reason, &it.message)))?;
    Some(format!("{reason}: {message}"))
}

pub(super) fn check(
    context: &NodeContext<'_>,
    facts: &PodFacts,
    status: &ContainerStatus,
) -> Option<Finding> {
    let pod = &facts.pod;
    let container = pod
        .spec
        .all_containers()
        .find(|it| it.name == status.name)?;
    let Some(error) = start_error(status) else {
        return check_crash(context, facts, container);
    };

    let has_any = |signs: &[&str]| signs.iter().any(|sign| error.contains(sign));
    let finding = |code, subject: String, problem: &str, advice: &str| {
        let message = format!(
            "the container {} of the pod {} cannot start: {problem}",
            container.name,
            pod.metadata.full_name()
        );
        Finding::error(code, subject, message, advice)
    };
    if has_any(&DEVICE_SIGNS) {
        let subject = pod
            .spec
            .peak_device_counts()
            .into_keys()
            .next()
            .map_or(pod.metadata.full_name(), String::from);
        let advice = "Check the device's driver and container toolkit on the node, and restart its plugin so that it writes its CDI files again. Then delete the pod.";
        return Some(
            finding(
                "container-device-fails",
                subject,
                "its devices cannot be added to it",
                advice,
            )
            .with_evidence([&error]),
        );
    }
    if !has_any(&MOUNT_SIGNS) {
        return None;
    }

    let sub_path = container
        .volume_mounts
        .iter()
        .filter(|it| !it.sub_path.is_empty());
    let mount = sub_path.clone().find(|it| {
        error.contains(&it.name) || error.contains(it.mount_path.trim_start_matches('/'))
    });
    let mount = mount.or_else(|| {
        sub_path
            .clone()
            .next()
            .filter(|_| error.contains("volume-subpaths"))
    });
    let (problem, advice) = match mount {
        Some(mount) => (
            format!(
                "the subPath {} of the volume {:?} cannot be mounted at {}",
                mount.sub_path, mount.name, mount.mount_path
            ),
            "Check that the subPath exists in the volume, or that root on the node may create it. A subPath that is missing is created as a directory, so it cannot replace a file. If the subPath is a file, the mountPath must name a file too, and not its directory. Then recreate the pod.",
        ),
        None => (
            "one of its volumes cannot be mounted in it".to_owned(),
            "Correct the volumeMount that the error names. A directory cannot be mounted over a file, and a mount point cannot be created in a read-only volume.",
        ),
    };
    let finding = finding(
        "container-mount-fails",
        pod.metadata.full_name(),
        &problem,
        advice,
    );
    Some(known_errors::explain(
        finding,
        &error,
        &pod.metadata.namespace,
    ))
}

/// Returns a finding if the container's log has an error of a file system that points to a volume.
fn check_crash(
    context: &NodeContext<'_>,
    facts: &PodFacts,
    container: &Container,
) -> Option<Finding> {
    let line = facts.logs.get(&container.name)?.volume_error_line()?;
    let lower_case = line.to_lowercase();
    let has_any = |signs: &[&str]| signs.iter().any(|sign| lower_case.contains(sign));
    let is_about_permissions = has_any(&[
        "permission denied",
        "not permitted",
        "not writable",
        "accessdenied",
    ]);

    let mounts = || {
        container
            .volume_mounts
            .iter()
            .filter(|it| !it.name.starts_with("kube-api-access"))
    };
    let named = mounts()
        .filter(|it| line.contains(it.mount_path.trim_end_matches('/')))
        .max_by_key(|it| it.mount_path.len());
    // Many errors of these two kinds are about the image's own files, so they must name the mount.
    let needs_name =
        (is_about_permissions && line.contains('/')) || has_any(&["read-only file system"]);
    let persistent = || mounts().find(|mount| facts.volumes.iter().any(|it| it.name == mount.name));
    if has_any(&["is a directory"]) {
        let finding = directory_finding(&facts.pod, container, named)?.with_evidence([line]);
        return Some(finding.with_stall(Stall::new(Stage::Use, None, context.now)));
    }
    let mount = named.or_else(|| persistent().filter(|_| !needs_name))?;

    let (state, advice) = if is_about_permissions {
        (
            "does not let the container's user write",
            permission_advice(&facts.pod),
        )
    } else if has_any(&["lost+found"]) {
        (
            "is not empty, because its file system has a lost+found directory",
            "Mount a subPath of the volume, or point the program at a subdirectory.",
        )
    } else if has_any(&["no space left", "quota exceeded"]) {
        (
            "is full",
            "Raise the claim's requested size, or free space on the volume.",
        )
    } else if has_any(&["read-only file system"]) {
        (
            "is read-only",
            "Remove readOnly from the volume and its mount. A Secret or a ConfigMap is always read-only. If neither applies, the kernel has remounted the volume after an I/O error, so read dmesg on the node.",
        )
    } else {
        (
            "has lost its storage",
            "Check the storage system. Then delete every pod on the node that uses the volume, so that the kubelet mounts it again.",
        )
    };
    let volume = facts.volumes.iter().find(|it| it.name == mount.name);
    let subject = match volume.and_then(|it| it.claim.as_ref()) {
        Some(claim) => claim.full_name(),
        None => facts.pod.metadata.full_name(),
    };
    let message = format!(
        "the container {} keeps exiting, and its log suggests that the volume {:?} at {} {state}",
        container.name, mount.name, mount.mount_path
    );
    let finding = Finding::error(usage::CODE, subject, message, advice).with_evidence([line]);
    Some(finding.with_stall(Stall::new(Stage::Use, None, context.now)))
}

/// Explains a program that has found a directory in place of a file. `named` is the mount that its
/// error names. Without one, any subPath of a ConfigMap or a Secret may be the cause, or none.
fn directory_finding(
    pod: &Pod,
    container: &Container,
    named: Option<&VolumeMount>,
) -> Option<Finding> {
    let has_keys = |mount: &VolumeMount| {
        let kinds = ["configMap", "secret", "projected"];
        pod.spec.volumes.iter().any(|volume| {
            volume.name == mount.name && kinds.iter().any(|kind| volume.source.contains_key(*kind))
        })
    };
    if named.is_some_and(|it| it.sub_path.is_empty()) {
        return None;
    }
    let candidates: Vec<String> = container
        .volume_mounts
        .iter()
        .filter(|it| match named {
            Some(named) => named.mount_path == it.mount_path,
            None => !it.sub_path.is_empty() && has_keys(it),
        })
        .map(|it| {
            format!(
                "{:?} of the volume {:?} at {}",
                it.sub_path, it.name, it.mount_path
            )
        })
        .collect();
    if candidates.is_empty() {
        return None;
    }
    let (code, verdict) = match named {
        Some(_) => (usage::CODE, "its log suggests that this subPath is missing"),
        None => (
            super::stuck::CODE,
            "its log names none of its subPaths. One possible cause is a missing subPath",
        ),
    };
    let message = format!(
        "the container {} keeps exiting, and {verdict}: {}",
        container.name,
        candidates.join(", or ")
    );
    let advice = "Check that each subPath exists. For a ConfigMap or a Secret, it must be one of the keys, or the kubelet mounts an empty directory in place of a file. If they all exist, read the container's log.";
    Some(Finding::error(code, pod.metadata.full_name(), &message, advice).with_group_key(&message))
}

fn permission_advice(pod: &Pod) -> &'static str {
    match pod.spec.security_context.fs_group {
        None => {
            "Set fsGroup in the pod's securityContext to the container's group. For an NFS or hostPath volume, change the directory's owner on the server or the node instead."
        }
        Some(_) => {
            "fsGroup has no effect on NFS and hostPath volumes, nor on a CSI volume without an fsType unless its CSIDriver has fsGroupPolicy: File. Change the directory's owner on the storage, or in an init container."
        }
    }
}
