//! Lists the pods, claims and volumes of a namespace or a cluster, and keeps only what may be stuck.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use futures_util::future::join_all;
use nodeplug_kube::api::paths;

use super::reader::Reader;
use super::suspects::{Suspects, name_of, warned_object};
use super::{group, lists};
use crate::doctor::error::FailedStep;
use crate::doctor::facts::group::{GroupFacts, MemberKind, MemberName, SharedHandle};
use crate::doctor::facts::objects::{Claim, Event, OwnerKind, PersistentVolume, Pod, PodOwner};
use crate::doctor::facts::{
    ClaimUser, InstalledPlugins, PodFacts, ReadFailure, ReadResult, UnreadFact,
};

/// The maximum number of objects that are examined one by one.
const MAX_EXAMINED: usize = 100;
const OWNER_KINDS: [OwnerKind; 4] = [
    OwnerKind::Job,
    OwnerKind::Deployment,
    OwnerKind::StatefulSet,
    OwnerKind::DaemonSet,
];

/// The result of the list requests.
pub(super) struct Scan {
    suspects: Suspects,
    facts: GroupFacts,
    pub(super) pod_count: usize,
    pub(super) claim_count: usize,
    pub(super) unread: Vec<UnreadFact>,
    /// The failure to list the PersistentVolumes, which is also in `unread`.
    pub(super) volumes_failure: Option<ReadFailure>,
}

/// `include_pod` sees every pod, and returns whether the pod belongs to the group. `visit_volume`
/// sees every PersistentVolume.
pub(super) async fn scan(
    reader: &Reader<'_>,
    namespace: Option<&str>,
    include_pod: impl FnMut(&Pod) -> bool,
    mut visit_volume: impl FnMut(&PersistentVolume),
) -> Result<Scan, FailedStep> {
    let mut volume_names = HashSet::new();
    let visit_volume = |volume: &PersistentVolume| {
        volume_names.insert(volume.metadata.name.clone());
        visit_volume(volume);
    };
    let (pods, claims, volumes, attachments, events, owners) = tokio::join!(
        scan_pods(reader, namespace, include_pod),
        scan_claims(reader, namespace),
        scan_volumes(reader, namespace, visit_volume),
        scan_attachments(reader, namespace),
        scan_events(reader, namespace),
        join_all(OWNER_KINDS.map(|kind| scan_owners(reader, namespace, kind))),
    );
    let (mut suspects, pod_count, has_mounted_volumes) = pods.map_err(FailedStep::ReadObject)?;
    let mut claims = claims.map_err(FailedStep::ReadObject)?;
    // A claim's phase stays Bound until kube-controller-manager notices that its volume is gone.
    for (claim, volume) in claims.bound {
        if volumes.is_ok() && !volume_names.contains(&volume) {
            claims.suspects.add_claim_without_volume(claim);
        }
    }
    suspects.merge(claims.suspects);

    let mut facts = GroupFacts {
        has_mounted_volumes,
        ..GroupFacts::default()
    };
    let volumes_failure = volumes.as_ref().err().cloned();
    let volumes = volumes.map(|(suspects, shared_handles)| {
        facts.shared_handles = shared_handles;
        suspects
    });
    let mut unread = Vec::new();
    for optional in [volumes, attachments, events].into_iter().chain(owners) {
        match optional {
            Ok(more) => suspects.merge(more),
            Err(failure) => unread.push(UnreadFact::optional(failure.what, failure.reason)),
        }
    }
    Ok(Scan {
        suspects,
        facts,
        pod_count,
        claim_count: claims.count,
        unread,
        volumes_failure,
    })
}

impl Scan {
    /// Reads the facts of the objects that may be stuck.
    pub(super) async fn examine(
        self,
        reader: &Reader<'_>,
        installed: &InstalledPlugins,
        title: &str,
    ) -> (GroupFacts, Vec<UnreadFact>) {
        let mut unread = self.unread;
        let samples = group::examine(
            reader,
            installed,
            self.suspects.select(MAX_EXAMINED),
            &mut unread,
        )
        .await;
        let title = format!(
            "{title}, with {} and {}",
            count(self.pod_count, "pod"),
            count(self.claim_count, "claim")
        );
        (
            GroupFacts {
                title,
                samples,
                ..self.facts
            },
            unread,
        )
    }
}

pub(super) fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

fn collection(namespace: Option<&str>, resource: &str) -> String {
    namespace.map_or(format!("/api/v1/{resource}"), |name| {
        paths::in_namespace(name, resource)
    })
}

/// Also returns the number of pods, and whether any running pod has a plugin's volume.
async fn scan_pods(
    reader: &Reader<'_>,
    namespace: Option<&str>,
    mut include: impl FnMut(&Pod) -> bool,
) -> ReadResult<(Suspects, usize, bool)> {
    let (mut suspects, mut count, mut has_mounts) = (Suspects::default(), 0, false);
    let mut users = HashMap::<String, Vec<ClaimUser>>::new();
    let visit = |pod: Pod| {
        count += 1;
        if include(&pod) {
            suspects.add_pod(&pod, reader.now());
        }
        has_mounts = has_mounts || PodFacts::has_mounted_volumes(&pod);
        if let Some(user) = ClaimUser::from_pod(&pod, reader.now()) {
            users.entry(pod.metadata.namespace).or_default().push(user);
        }
    };
    reader
        .for_each("the pods", &collection(namespace, "pods"), visit)
        .await?;
    for (namespace, users) in users {
        let users: lists::Shared<ClaimUser> = Ok(Arc::new(users));
        reader.remember(&lists::claim_users_key(&namespace), users);
    }
    Ok((suspects, count, has_mounts))
}

#[derive(Default)]
struct Claims {
    suspects: Suspects,
    count: usize,
    /// Each bound claim, and the name of its PersistentVolume.
    bound: Vec<(MemberName, String)>,
}

async fn scan_claims(reader: &Reader<'_>, namespace: Option<&str>) -> ReadResult<Claims> {
    let classes = lists::storage_classes(reader).await.unwrap_or_default();
    let mut claims = Claims::default();
    let visit = |claim: Claim| {
        claims.count += 1;
        claims.suspects.add_claim(&claim, &classes, reader.now());
        if claim.status.is_bound() {
            claims.bound.push((
                name_of(MemberKind::Claim, &claim.metadata),
                claim.spec.volume_name,
            ));
        }
    };
    reader
        .for_each(
            "the claims",
            &collection(namespace, "persistentvolumeclaims"),
            visit,
        )
        .await?;
    Ok(claims)
}

async fn scan_volumes(
    reader: &Reader<'_>,
    namespace: Option<&str>,
    mut visit_volume: impl FnMut(&PersistentVolume),
) -> ReadResult<(Suspects, Vec<SharedHandle>)> {
    let (mut suspects, mut unbound) = (Suspects::default(), Vec::new());
    // Each volume's driver and handle, its name, and whether it belongs to the namespace.
    let mut handles = Vec::new();
    let visit = |volume: PersistentVolume| {
        visit_volume(&volume);
        let claim_namespace = volume
            .spec
            .claim_ref
            .as_ref()
            .map(|it| it.namespace.as_str());
        let is_included = namespace.is_none() || namespace == claim_namespace;
        if is_included {
            suspects.add_volume(&volume, reader.now());
        }
        if let Some(csi) = &volume.spec.csi {
            handles.push((
                format!("{} of {}", csi.volume_handle, csi.driver),
                volume.metadata.name.clone(),
                is_included,
            ));
        }
        unbound.extend(lists::keep_if_unbound(volume));
    };
    let listing = reader
        .for_each("the PersistentVolumes", paths::PERSISTENT_VOLUMES, visit)
        .await;
    let unbound: lists::Shared<PersistentVolume> = listing.clone().map(|()| Arc::new(unbound));
    reader.remember(lists::UNBOUND_VOLUMES_KEY, unbound);
    listing?;

    handles.sort_unstable();
    let shared = handles
        .chunk_by(|a, b| a.0 == b.0)
        .filter(|it| it.len() > 1 && it.iter().any(|it| it.2));
    let shared = shared.map(|it| SharedHandle {
        handle: it[0].0.clone(),
        volumes: it.iter().map(|it| it.1.clone()).collect(),
    });
    Ok((suspects, shared.collect()))
}

/// Returns the PersistentVolumes that have the handle of `volume`, if it is not the only one.
pub(super) async fn find_shared_handle(
    reader: &Reader<'_>,
    volume: &PersistentVolume,
) -> ReadResult<Option<SharedHandle>> {
    let (_, shared) = scan_volumes(reader, None, |_| {}).await?;
    Ok(shared
        .into_iter()
        .find(|it| it.volumes.contains(&volume.metadata.name)))
}

async fn scan_attachments(reader: &Reader<'_>, namespace: Option<&str>) -> ReadResult<Suspects> {
    let mut suspects = Suspects::default();
    if namespace.is_none() {
        for attachment in lists::attachments(reader).await?.iter() {
            suspects.add_attachment(attachment, reader.now());
        }
    }
    Ok(suspects)
}

async fn scan_events(reader: &Reader<'_>, namespace: Option<&str>) -> ReadResult<Suspects> {
    let mut suspects = Suspects::default();
    for_each_warned_object(reader, namespace, |name, event| {
        suspects.add_warned(name, event)
    })
    .await?;
    Ok(suspects)
}

/// Visits each object that has a recent warning which its own status does not show.
pub(super) async fn for_each_warned_object(
    reader: &Reader<'_>,
    namespace: Option<&str>,
    mut visit: impl FnMut(MemberName, &Event),
) -> ReadResult<()> {
    let path = paths::with_field_selector(&collection(namespace, "events"), "type=Warning");
    let visit = |event: Event| {
        if let Some(name) = warned_object(&event, reader.now()) {
            visit(name, &event);
        }
    };
    reader.for_each("the warning events", &path, visit).await
}

/// A workload without pods may have no event, because events expire and a controller may be down.
async fn scan_owners(
    reader: &Reader<'_>,
    namespace: Option<&str>,
    kind: OwnerKind,
) -> ReadResult<Suspects> {
    let mut suspects = Suspects::default();
    let visit = |owner: PodOwner| suspects.add_owner(kind, &owner);
    reader
        .for_each(&format!("the {kind}s"), &kind.collection(namespace), visit)
        .await?;
    Ok(suspects)
}
