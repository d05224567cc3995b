//! Explains the error messages of the kubelet, the mount programs, the container runtimes and the
//! CSI drivers. Any stage can fail with one of these errors.

use nodeplug_wire::names::check_node_name;

use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

/// An error that has a known cause.
struct KnownError {
    /// Parts of the message in lower case, of which one has to occur.
    signs: &'static [&'static str],
    /// Continues a sentence that ends in "because".
    cause: &'static str,
    advice: &'static str,
}

const DEAD_MOUNT_SIGNS: [&str; 3] = [
    "transport endpoint is not connected",
    "stale file handle",
    "stale nfs file handle",
];

/// The first match wins, so a specific error comes before a general one.
const KNOWN_ERRORS: [KnownError; 24] = [
    KnownError {
        signs: &["hostpath type check failed"],
        cause: "the hostPath does not exist on the node, or has another type",
        advice: "Create the path on the node, or correct the volume's path or type. For a directory that may be missing, use the type DirectoryOrCreate.",
    },
    KnownError {
        signs: &["nodeaffinity check failed"],
        cause: "the pod's node does not match the PersistentVolume's node affinity",
        advice: "Remove nodeName from the pod's manifest or its workload's template, and recreate the pod, so that the scheduler chooses a node that can reach the volume.",
    },
    KnownError {
        signs: &[
            "has volumemode block, but is specified in volumemounts",
            "has volumemode filesystem, but is specified in volumedevices",
        ],
        cause: "the pod does not use the volume in the way that its volumeMode requires",
        advice: "List a Block volume under the container's volumeDevices, and a Filesystem volume under volumeMounts.",
    },
    KnownError {
        signs: &[
            "helper program",
            "mount.nfs: not found",
            "unknown filesystem type",
            "didn't pass remote address",
            "iscsiadm: command not found",
            "executable file not found",
        ],
        cause: "a program or a kernel module for this type of volume is not installed",
        advice: "Install the client for the volume on every node, such as nfs-common, cifs-utils or open-iscsi.",
    },
    KnownError {
        signs: &["no volume plugin matched"],
        cause: "the kubelet has no plugin for this type of volume",
        advice: "Install the Flexvolume driver in the kubelet's volume plugin directory, or create a new PersistentVolume that uses a CSI driver.",
    },
    KnownError {
        signs: &[
            "unexpected inconsistency",
            "'fsck' found errors",
            "structure needs cleaning",
            "bad superblock",
            "can't read superblock",
        ],
        cause: "the volume's file system is damaged, or does not match its fsType or its mount options",
        advice: "Check fsType and mountOptions, and read dmesg on the node. If the file system is damaged, take a snapshot before you run fsck, because a repair can lose data.",
    },
    KnownError {
        signs: &[
            "already mounted or mount point busy",
            "apparently in use by the system",
        ],
        cause: "something else on the node holds the device, often multipathd",
        advice: "Run lsblk on the node to see what holds the device. If it is multipathd, add the device to the blacklist in /etc/multipath.conf.",
    },
    KnownError {
        signs: &DEAD_MOUNT_SIGNS,
        cause: "the volume's mount on the node is dead: its FUSE server has exited, or its NFS export has changed",
        advice: "Delete every pod on the node that uses the volume, so that the kubelet unmounts it and mounts it again.",
    },
    KnownError {
        signs: &["not a shared mount", "not a shared or slave mount"],
        cause: "the directory on the node does not allow mount propagation",
        advice: "Run mount --make-rshared / on the node, and make that persistent.",
    },
    KnownError {
        signs: &[
            "incorrect mount option",
            "unknown parameter",
            "protocol not supported",
            "transport protocol is not supported",
        ],
        cause: "the node or the server does not accept a mount option",
        advice: "Correct mountOptions in the PersistentVolume, and in the StorageClass for later volumes.",
    },
    KnownError {
        signs: &["access denied by server", "mount error(13)"],
        cause: "the file server denies access",
        advice: "Allow the node's address in the server's export, and check the export's path and the volume's credentials.",
    },
    KnownError {
        signs: &["reason given by server: no such file", "mount error(2)"],
        cause: "the path does not exist on the file server",
        advice: "Create the directory on the server, or recreate the PersistentVolume with the right path. Set its reclaim policy to Retain first, so that no data is deleted.",
    },
    KnownError {
        signs: &["failed to resolve", "could not resolve", "no such host"],
        cause: "the storage server's name cannot be resolved",
        advice: "Check the server's name. A mount on the node uses the node's DNS, which does not know the names of Services.",
    },
    KnownError {
        signs: &[
            "unauthenticated",
            "unauthorized",
            "code = permissiondenied",
            "accessdenied",
            "authorizationfailed",
            "nocredentialproviders",
            "invalid credentials",
            "failed to refresh cached credentials",
        ],
        cause: "the driver's credentials are wrong, or lack a permission on the storage system",
        advice: "Correct the credentials in the driver's Secret, or grant its cloud identity the permission that the error names.",
    },
    KnownError {
        signs: &[
            "no topology key found",
            "no available topology found",
            "not in requisite",
        ],
        cause: "the node has no topology for this driver, or is outside the class's allowedTopologies",
        advice: "Check that the driver's node plugin is registered on the node, and compare the node's labels with the StorageClass.",
    },
    KnownError {
        signs: &[
            "resourceexhausted",
            "quota",
            "limitexceeded",
            "not enough space",
            "insufficient capacity",
        ],
        cause: "the storage system has reached a limit, or has no free capacity",
        advice: "Free some capacity, raise the limit that the error names, or request less.",
    },
    KnownError {
        signs: &["no space left on device"],
        cause: "a file system is full",
        advice: "Free some space on the volume or the node, or expand the claim.",
    },
    KnownError {
        signs: &[
            "volume capabilities not supported",
            "unsupported access mode",
            "invalid accessmodes",
            "multi node access modes",
            "only support readwriteonce",
        ],
        cause: "the driver does not support the claim's access mode or volume mode",
        advice: "Create a new claim with ReadWriteOnce, or with a class for shared file storage. Deleting a bound claim deletes its data, unless its volume's reclaim policy is Retain.",
    },
    KnownError {
        signs: &[
            "volumeinuse",
            "already attached",
            "is being used by",
            "attached to another",
            "attached to a different",
        ],
        cause: "the storage system has the volume attached to another machine",
        advice: "Stop whatever uses the volume on that machine, and then detach it on the storage system. Detaching a volume that is in use can corrupt its data.",
    },
    KnownError {
        signs: &["code = notfound"],
        cause: "the driver cannot find the volume, its device or the node",
        advice: "Check on the storage system that the PersistentVolume's volumeHandle exists, in the node's zone and account.",
    },
    KnownError {
        signs: &["mountvolume.newmounter initialization failed"],
        cause: "the volume's source cannot be used on this node",
        advice: "Create or mount the path that the error names on the node.",
    },
    KnownError {
        signs: &["applyfsgroup failed"],
        cause: "the kubelet cannot give the volume's files to the pod's fsGroup",
        advice: "Allow root to change ownership on the storage system, remove fsGroup from the pod, or set fsGroupPolicy: None in the CSIDriver.",
    },
    KnownError {
        signs: &[
            "connection timed out",
            "no route to host",
            "network is unreachable",
            "i/o timeout",
            "mount.nfs: connection refused",
        ],
        cause: "the storage server cannot be reached",
        advice: "Check the server's address, and that the firewall lets the node connect to it.",
    },
    KnownError {
        signs: &[
            "deadlineexceeded",
            "context deadline exceeded",
            "code = aborted",
        ],
        cause: "the driver's call hangs, and Kubernetes keeps repeating it",
        advice: "Read the driver's log for the first attempt, and check that it can reach the storage system.",
    },
];

/// Completes a finding with the message `error`. If the cause of that error is known, adds the cause
/// to the finding's message and replaces its fix. `namespace` is that of the pod or the claim.
pub(crate) fn explain(mut finding: Finding, error: &str, namespace: &str) -> Finding {
    let lower_case = with_go_status_code(error).to_lowercase();
    let key = if let Some(object) = MissingObject::parse(error, namespace) {
        finding = object.explain(finding);
        String::new()
    } else if let Some(known) = KNOWN_ERRORS
        .iter()
        .find(|known| known.signs.iter().any(|sign| lower_case.contains(sign)))
    {
        finding = finding.with_cause_text(known.cause);
        finding.fix = known.advice.into();
        known.cause.to_owned()
    } else {
        without_names(error)
    };
    finding.with_evidence([error]).with_group_key(&key)
}

/// Like [`explain`], for an error that is not about a volume. It adds no evidence.
pub(crate) fn explain_missing_object(finding: Finding, error: &str, namespace: &str) -> Finding {
    match MissingObject::parse(error, namespace) {
        Some(object) => object
            .explain(finding)
            .with_group_key(&format!("{}/{}", object.namespace, object.name)),
        None => finding,
    }
}

/// Whether this error shows that a mount has lost its server.
pub(crate) fn is_dead_mount(error: &str) -> bool {
    let lower_case = error.to_lowercase();
    DEAD_MOUNT_SIGNS
        .iter()
        .any(|sign| lower_case.contains(sign))
}

/// Whether a step that fails with this error commonly succeeds a few seconds later.
pub(crate) fn is_transient(error: &str) -> bool {
    const SIGNS: [&str; 6] = [
        "failed to sync",
        "not registered",
        "DeadlineExceeded",
        "code = Aborted",
        "is not Ready",
        "failed to fetch token",
    ];
    let error = with_go_status_code(error);
    SIGNS.iter().any(|sign| error.contains(sign))
}

/// Whether a driver has returned this error.
pub(crate) fn is_from_driver(error: &str) -> bool {
    with_go_status_code(error).contains("rpc error")
}

/// Rewrites a failed call in an Event from nodeplug as the kubelet words it, which is what the signs
/// of the known errors match.
fn with_go_status_code(error: &str) -> String {
    error
        .replace("Volume failed: ", "Volume failed: rpc error: code = ")
        .replace(
            "Volume timed out",
            "Volume failed: rpc error: code = DeadlineExceeded",
        )
}

/// Returns a message without its quoted names and its numbers, so that two objects with the same
/// problem have the same text.
pub(crate) fn without_names(message: &str) -> String {
    let unquoted = Vec::from_iter(message.split('"').step_by(2)).join(" ");
    let words = unquoted.split_whitespace();
    Vec::from_iter(words.filter(|word| !word.contains(|c: char| c.is_ascii_digit()))).join(" ")
}

/// A Secret or a ConfigMap that does not exist.
struct MissingObject<'a> {
    kind: &'static str,
    namespace: &'a str,
    name: &'a str,
}

impl<'a> MissingObject<'a> {
    fn parse(error: &'a str, default_namespace: &'a str) -> Option<Self> {
        Self::parse_from_nodeplug(error)
            .or_else(|| Self::parse_from_go(error, default_namespace))
            .filter(|it| check_node_name(it.name).is_ok() && check_node_name(it.namespace).is_ok())
    }

    fn parse_from_nodeplug(error: &'a str) -> Option<Self> {
        let (full_name, _) = error
            .split_once("the Secret ")?
            .1
            .split_once(" does not exist")?;
        let (namespace, name) = full_name.split_once('/')?;
        Some(Self {
            kind: "Secret",
            namespace,
            name,
        })
    }

    fn parse_from_go(error: &'a str, default_namespace: &'a str) -> Option<Self> {
        let (before, _) = error.rsplit_once("\" not found")?;
        let (before, name) = before.rsplit_once(" \"")?;
        let kind = match before.rsplit([' ', '[']).next()? {
            "secret" | "secrets" => "Secret",
            "configmap" | "configmaps" => "ConfigMap",
            _ => return None,
        };
        // Each component says in its own way where it has looked.
        let in_path = before
            .split_once(&format!("/{name}\""))
            .and_then(|(it, _)| it.rsplit('"').next());
        let after_word = before
            .split_once(" namespace ")
            .and_then(|(_, it)| it.split([' ', ':']).next());
        let namespace = in_path.or(after_word).unwrap_or(default_namespace);
        Some(Self {
            kind,
            namespace,
            name,
        })
    }

    fn explain(&self, finding: Finding) -> Finding {
        let Self {
            kind,
            namespace,
            name,
        } = self;
        let object = format!("{kind} {namespace}/{name}");
        let mut finding = finding.with_cause_text(&format!("the {object} does not exist"));
        finding.fix =
            format!("Create {object}, or correct the reference to it. To list the existing ones:")
                .into();
        finding.subject = object;
        finding.with_command(format!(
            "kubectl get {}s -n {}",
            kind.to_lowercase(),
            quote(namespace)
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn explained(error: &str) -> Finding {
        explain(
            Finding::error("code", "driver", "it fails", "Fix it."),
            error,
            "shop",
        )
    }

    #[test]
    fn a_missing_secret_is_the_subject_in_the_words_of_each_component() {
        for (error, subject) in [
            (
                r#"failed for volume "v" : secret "login" not found"#,
                "Secret shop/login",
            ),
            (
                r#"failed to find the secret login in the namespace csi with error: secrets "login" not found"#,
                "Secret csi/login",
            ),
            (
                r#"error getting secret login in namespace csi: secrets "login" not found"#,
                "Secret csi/login",
            ),
            (
                r#"failed to load secret "csi/login": secrets "login" not found"#,
                "Secret csi/login",
            ),
            (
                r#"failed for volume "v" : configmap "app" not found"#,
                "ConfigMap shop/app",
            ),
            (r#"volumesnapshots "monday" not found"#, "driver"),
        ] {
            assert_eq!(explained(error).subject, subject, "{error}");
        }
    }

    #[test]
    fn an_unknown_error_keeps_the_fix_and_is_grouped_without_its_names() {
        let first = explained(r#"volume "a": error 17"#);
        let second = explained(r#"volume "b": error 18"#);

        assert_eq!(first.fix.advice, "Fix it.");
        assert_eq!(first.full_group_key(), second.full_group_key());
        assert_ne!(
            first.full_group_key(),
            explained("another error").full_group_key()
        );
    }
}
