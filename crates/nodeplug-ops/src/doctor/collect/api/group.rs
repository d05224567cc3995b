//! Reads the facts of each member of a group, and finds the members that belong to one object.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use nodeplug_kube::api::paths;
use tokio::time::sleep;

use super::controller_facts::for_each_pod;
use super::reader::Reader;
use super::suspects::{Selection, Suspects, name_of};
use super::{
    CONTROLLER_REACTION_TIME, attachment_facts, claim_facts, controller_facts, lists, node_facts,
    pod_facts, read_events, scan,
};
use crate::doctor::error::FailedStep;
use crate::doctor::facts::group::{
    GroupFacts, Member, MemberKind, MemberName, OwnerFacts, PersistentVolumeFacts, Sample, Symptom,
};
use crate::doctor::facts::objects::{OwnerKind, PersistentVolume, Pod, PodOwner, VolumeAttachment};
use crate::doctor::facts::{
    ControllerFacts, InstalledPlugins, NodeFacts, PodFacts, ReadResult, Sidecar, UnreadFact,
    driver_of,
};

/// The maximum number of one object's pods that are examined.
const MAX_PODS: usize = 20;

/// Reads the chosen members. A member that has been deleted since it was listed is left out.
pub(super) async fn examine(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    selections: Vec<Selection>,
    unread: &mut Vec<UnreadFact>,
) -> Vec<Sample> {
    let reads = selections.iter().map(|selection| {
        join_all(
            selection
                .chosen
                .iter()
                .map(|name| Box::pin(read_member(reader, installed, name))),
        )
    });
    let results = join_all(reads).await;

    let mut samples = Vec::new();
    for (selection, members) in selections.into_iter().zip(results) {
        let mut sample = Sample {
            symptom: selection.symptom,
            since: selection.since,
            examined: Vec::new(),
            others: selection.others,
        };
        for (name, member) in selection.chosen.into_iter().zip(members) {
            match member {
                Ok(member) => sample.examined.extend(member.map(|member| (name, member))),
                Err(failure) => {
                    unread.push(UnreadFact::required(failure.what, failure.reason));
                    sample.others.push(name);
                }
            }
        }
        samples.push(sample);
    }
    samples
}

/// Reads a claim, a PersistentVolume or a workload, and the claim and the pods that belong to it.
pub(super) async fn collect_named(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    name: MemberName,
    unread: &mut Vec<UnreadFact>,
) -> Result<GroupFacts, FailedStep> {
    let member = Box::pin(read_member(reader, installed, &name))
        .await
        .map_err(FailedStep::ReadObject)?;
    let Some(member) = member else {
        return Err(FailedStep::NoSuchObject(name.to_string()));
    };

    let mut related = Suspects::default();
    let mut has_mounted_volumes = false;
    let finding_pods = match &member {
        Member::Owner(facts) => {
            let visit = |pod: Pod| {
                has_mounted_volumes |= PodFacts::has_mounted_volumes(&pod);
                if !related.add_pod(&pod, reader.now()) && !pod.has_terminated() {
                    related.add_unsuspected(name_of(MemberKind::Pod, &pod.metadata));
                }
            };
            for_each_pod(reader, &facts.owner, visit).await
        }
        Member::Claim(facts) => {
            add_users(reader, &facts.namespace, &facts.name, &mut related).await
        }
        Member::Volume(facts) => match facts.bound_claim() {
            Some(claim) => {
                related.add_unsuspected(name_of(MemberKind::Claim, &claim.metadata));
                add_users(
                    reader,
                    &claim.metadata.namespace,
                    &claim.metadata.name,
                    &mut related,
                )
                .await
            }
            None => Ok(()),
        },
        Member::Pod(..) | Member::Attachment(_) => Ok(()),
    };
    if let Err(failure) = finding_pods {
        unread.push(UnreadFact::required(failure.what, failure.reason));
    }

    let mut samples = examine(reader, installed, related.select(MAX_PODS), unread).await;
    let mut members = samples.iter().flat_map(|it| &it.examined);
    has_mounted_volumes |= members.any(
        |(_, it)| matches!(it, Member::Pod(facts, _) if PodFacts::has_mounted_volumes(&facts.pod)),
    );
    let mut shared_handles = Vec::new();
    if let Member::Volume(facts) = &member {
        match scan::find_shared_handle(reader, &facts.volume).await {
            Ok(shared) => shared_handles.extend(shared),
            Err(failure) => unread.push(UnreadFact::optional(failure.what, failure.reason)),
        }
    }
    let title = title(&name);
    let symptom = Symptom {
        stage: None,
        details: String::new(),
    };
    samples.insert(
        0,
        Sample {
            symptom,
            since: None,
            examined: vec![(name, member)],
            others: Vec::new(),
        },
    );
    Ok(GroupFacts {
        title,
        is_named: true,
        samples,
        has_mounted_volumes,
        shared_handles,
    })
}

fn title(name: &MemberName) -> String {
    match name.kind {
        MemberKind::Claim => format!("PersistentVolumeClaim {}/{}", name.namespace, name.name),
        MemberKind::Owner(kind) => format!("{kind} {}/{}", name.namespace, name.name),
        _ => format!("PersistentVolume {}", name.name),
    }
}

async fn add_users(
    reader: &Reader<'_>,
    namespace: &str,
    claim: &String,
    suspects: &mut Suspects,
) -> ReadResult<()> {
    for user in lists::claim_users(reader, namespace).await?.iter() {
        if user.claims.contains(claim) && (!user.has_terminated || user.deletion_deadline.is_some())
        {
            suspects.add_user(namespace, user);
        }
    }
    Ok(())
}

async fn read_member(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    member: &MemberName,
) -> ReadResult<Option<Member>> {
    let MemberName {
        kind,
        namespace,
        name,
    } = member;
    let what = format!("the {member}");
    Ok(match *kind {
        MemberKind::Pod => match reader
            .get(
                &what,
                &paths::object(&paths::in_namespace(namespace, "pods"), name),
            )
            .await?
        {
            Some(pod) => Some(Box::pin(read_pod(reader, installed, pod)).await),
            None => None,
        },
        MemberKind::Claim => {
            let mut facts = Box::pin(claim_facts::read(reader, installed, namespace, name)).await;
            claim_facts::add_users(reader, &mut facts).await;
            facts.claim.clone()?.map(|_| Member::Claim(Box::new(facts)))
        }
        MemberKind::Volume => match claim_facts::read_volume(reader, name).await? {
            Some(volume) => Some(Box::pin(read_volume(reader, installed, volume)).await),
            None => None,
        },
        MemberKind::Attachment => match reader
            .get::<VolumeAttachment>(&what, &paths::object(paths::VOLUME_ATTACHMENTS, name))
            .await?
        {
            Some(attachment) => {
                let node = attachment.spec.node_name.clone();
                Some(Member::Attachment(Box::new(
                    attachment_facts::read(reader, installed, node, Some(attachment)).await,
                )))
            }
            None => None,
        },
        MemberKind::Owner(kind) => read_owner(reader, kind, &what, member).await?,
    })
}

async fn read_pod(reader: &Reader<'_>, installed: &InstalledPlugins, pod: Pod) -> Member {
    let mut facts = pod_facts::read(reader, installed, pod).await;
    // The reason why the candidates could not be listed does not change the pod's stage.
    let name = pod_facts::choose_node(reader, installed, &facts, &mut Vec::new()).await;
    let needs_attachments = node_facts::may_be_at_attach_limit(&facts);
    let read_node = async {
        if name.is_empty() {
            return Arc::new(NodeFacts::empty(""));
        }
        let mut node = node_facts::read(reader, installed, &name).await;
        if needs_attachments {
            node_facts::add_attachments(reader, &mut node).await;
        }
        Arc::new(node)
    };
    let node = reader
        .once(&format!("node {name} {needs_attachments}"), read_node)
        .await;
    pod_facts::add_node_dependent_facts(&mut facts, reader, installed, &node).await;
    Member::Pod(Box::new(facts), node)
}

async fn read_volume(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    volume: PersistentVolume,
) -> Member {
    let claim = async {
        match &volume.spec.claim_ref {
            Some(claim) => claim_facts::read_claim(reader, &claim.namespace, &claim.name).await,
            None => Ok(None),
        }
    };
    let (claim, events) = tokio::join!(claim, read_events(reader, &volume.metadata));
    let (mut attachments, mut controller) = (Vec::new(), ControllerFacts::NotRead);
    if let Some(driver) = driver_of(&volume).filter(|_| volume.should_be_deleted()) {
        let all;
        (all, controller) = tokio::join!(
            lists::attachments(reader),
            controller_facts::read(reader, installed, driver, Sidecar::Provisioner)
        );
        let is_of_volume =
            |it: &&VolumeAttachment| it.spec.source.persistent_volume_name == volume.metadata.name;
        attachments.extend(
            all.iter()
                .flat_map(|all| all.iter())
                .filter(is_of_volume)
                .cloned(),
        );
    }
    Member::Volume(Box::new(PersistentVolumeFacts {
        volume,
        events,
        claim,
        attachments,
        controller,
    }))
}

async fn read_owner(
    reader: &Reader<'_>,
    kind: OwnerKind,
    what: &str,
    name: &MemberName,
) -> ReadResult<Option<Member>> {
    let path = paths::object(&kind.collection(Some(&name.namespace)), &name.name);
    let Some(owner) = reader.get::<PodOwner>(what, &path).await? else {
        return Ok(None);
    };
    let events = read_events(reader, &owner.metadata).await;
    let mut known_pods = owner.pod_count_if_creation_is_due(kind);
    // Nothing records when a StatefulSet was scaled up, so give its controller a moment.
    for delay in [Duration::ZERO, CONTROLLER_REACTION_TIME] {
        if let Some(known) = known_pods {
            sleep(delay).await;
            let mut count = 0;
            let visit =
                |pod: Pod| count += u32::from(!pod.has_terminated() || pod.is_being_deleted());
            for_each_pod(reader, &owner, visit).await?;
            known_pods.take_if(|_| count > known);
        }
    }
    // Pods that end quickly may have come and gone in the meantime, which changes the status.
    if known_pods.is_some() {
        let current = reader.get::<PodOwner>(what, &path).await?;
        known_pods.take_if(|_| {
            current.is_none_or(|it| it.metadata.resource_version != owner.metadata.resource_version)
        });
    }
    Ok(Some(Member::Owner(Box::new(OwnerFacts {
        kind,
        owner,
        events,
        is_creation_due: known_pods.is_some(),
    }))))
}
