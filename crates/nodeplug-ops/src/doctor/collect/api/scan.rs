//! Lists the pods, claims and volumes of a namespace or a cluster, and keeps only what may be stuck.

use std::collections::HashMap;
use std::sync::Arc;

use nodeplug_kube::api::paths;

use super::reader::Reader;
use super::suspects::Suspects;
use super::{group, lists};
use crate::doctor::error::FailedStep;
use crate::doctor::facts::group::{GroupFacts, SharedHandle};
use crate::doctor::facts::objects::{Claim, Event, PersistentVolume, Pod};
use crate::doctor::facts::{
    ClaimUser, InstalledPlugins, PodFacts, ReadFailure, ReadResult, UnreadFact,
};

/// The maximum number of objects that are examined one by one.
const MAX_EXAMINED: usize = 100;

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
    visit_volume: impl FnMut(&PersistentVolume),
) -> Result<Scan, FailedStep> {
    let (pods, claims, volumes, attachments, events) = tokio::join!(
        scan_pods(reader, namespace, include_pod),
        scan_claims(reader, namespace),
        scan_volumes(reader, namespace, visit_volume),
        scan_attachments(reader, namespace),
        scan_events(reader, namespace),
    );
    let (mut suspects, pod_count, has_mounted_volumes) = pods.map_err(FailedStep::ReadObject)?;
    let (claims, claim_count) = claims.map_err(FailedStep::ReadObject)?;
    suspects.merge(claims);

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
    for optional in [volumes, attachments, events] {
        match optional {
            Ok(more) => suspects.merge(more),
            Err(failure) => unread.push(UnreadFact::optional(failure.what, failure.reason)),
        }
    }
    Ok(Scan {
        suspects,
        facts,
        pod_count,
        claim_count,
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

async fn scan_claims(
    reader: &Reader<'_>,
    namespace: Option<&str>,
) -> ReadResult<(Suspects, usize)> {
    let classes = lists::storage_classes(reader).await.unwrap_or_default();
    let (mut suspects, mut count) = (Suspects::default(), 0);
    let visit = |claim: Claim| {
        count += 1;
        suspects.add_claim(&claim, &classes, reader.now());
    };
    reader
        .for_each(
            "the claims",
            &collection(namespace, "persistentvolumeclaims"),
            visit,
        )
        .await?;
    Ok((suspects, count))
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
    let path = paths::with_field_selector(&collection(namespace, "events"), "type=Warning");
    let visit = |event: Event| suspects.add_event(&event, reader.now());
    reader.for_each("the warning events", &path, visit).await?;
    Ok(suspects)
}
