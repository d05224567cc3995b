//! A group of pods, claims and volumes: a namespace, a cluster, or what belongs to one object.
//!
//! A cluster may have thousands of stuck pods. They are sorted by their symptom, and only a sample
//! of those with each symptom is examined.

use std::fmt;
use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use super::objects::{Claim, Event, OwnerKind, PersistentVolume, PodOwner, VolumeAttachment};
use super::{AttachmentFacts, ClaimFacts, ControllerFacts, NodeFacts, PodFacts, ReadResult, Stage};

#[derive(Default)]
pub(crate) struct GroupFacts {
    /// What the group is, such as `Namespace shop`.
    pub(crate) title: String,
    /// Whether the user has named one object. Its healthy members are then shown too.
    pub(crate) is_named: bool,
    pub(crate) samples: Vec<Sample>,
    pub(crate) shared_handles: Vec<SharedHandle>,
    /// Whether a running pod has a volume whose mount only the node could check.
    pub(crate) has_mounted_volumes: bool,
}

/// The objects that have the same symptom.
pub(crate) struct Sample {
    pub(crate) symptom: Symptom,
    /// When the first of the objects got the symptom.
    pub(crate) since: Option<Timestamp>,
    pub(crate) examined: Vec<(MemberName, Member)>,
    pub(crate) others: Vec<MemberName>,
}

/// What objects that probably have the same problem have in common.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Symptom {
    /// The stage that they are waiting in. `None` if they may well be healthy.
    pub(crate) stage: Option<Stage>,
    pub(crate) details: String,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct MemberName {
    pub(crate) kind: MemberKind,
    /// Empty for a kind that has no namespace.
    pub(crate) namespace: String,
    pub(crate) name: String,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum MemberKind {
    Pod,
    Claim,
    Volume,
    Attachment,
    Owner(OwnerKind),
}

pub(crate) enum Member {
    Pod(Box<PodFacts>, Arc<NodeFacts>),
    Claim(Box<ClaimFacts>),
    Volume(Box<PersistentVolumeFacts>),
    Attachment(Box<AttachmentFacts>),
    Owner(Box<OwnerFacts>),
}

pub(crate) struct PersistentVolumeFacts {
    pub(crate) volume: PersistentVolume,
    pub(crate) events: ReadResult<Vec<Event>>,
    /// The claim that `claimRef` names. It may be a later claim of the same name.
    pub(crate) claim: ReadResult<Option<Claim>>,
    /// The volume's attachments, if the volume should be deleted.
    pub(crate) attachments: Vec<VolumeAttachment>,
    /// The driver's controller, if the volume should be deleted.
    pub(crate) controller: ControllerFacts,
}

pub(crate) struct OwnerFacts {
    pub(crate) kind: OwnerKind,
    pub(crate) owner: PodOwner,
    /// Whether its controller should create a pod now, and has not done so.
    pub(crate) is_creation_due: bool,
    pub(crate) events: ReadResult<Vec<Event>>,
}

/// Several PersistentVolumes that have the same driver and handle.
pub(crate) struct SharedHandle {
    pub(crate) handle: String,
    pub(crate) volumes: Vec<String>,
}

impl PersistentVolumeFacts {
    /// Returns the volume's claim, if it still exists.
    pub(crate) fn bound_claim(&self) -> Option<&Claim> {
        let claim = self.claim.as_ref().ok()?.as_ref()?;
        (claim.spec.volume_name == self.volume.metadata.name).then_some(claim)
    }
}

impl MemberName {
    pub(crate) fn new(kind: MemberKind, namespace: &str, name: &str) -> Self {
        Self {
            kind,
            namespace: namespace.to_owned(),
            name: name.to_owned(),
        }
    }

    /// Returns the kind as kubectl takes it.
    pub(crate) fn kubectl_kind(&self) -> String {
        match self.kind {
            MemberKind::Pod => "pod".into(),
            MemberKind::Claim => "pvc".into(),
            MemberKind::Volume => "pv".into(),
            MemberKind::Attachment => "volumeattachment".into(),
            MemberKind::Owner(kind) => kind.lower_case(),
        }
    }
}

impl fmt::Display for MemberName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.namespace.as_str() {
            "" => write!(f, "{} {}", self.kubectl_kind(), self.name),
            namespace => write!(f, "{} {namespace}/{}", self.kubectl_kind(), self.name),
        }
    }
}
