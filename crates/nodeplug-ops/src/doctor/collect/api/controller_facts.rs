//! Finds a driver's controller, and reads its pods, events and logs.

use std::sync::Arc;

use futures_util::future::{join_all, try_join_all};
use nodeplug_kube::api::paths;

use super::lists::Shared;
use super::node_facts::read_log;
use super::reader::Reader;
use super::{label_selector, read_events};
use crate::doctor::facts::controller::{may_be_controller, names_driver, select_controller};
use crate::doctor::facts::objects::{OwnerKind, Pod, PodOwner};
use crate::doctor::facts::{
    ControllerFacts, DriverController, InstalledPlugins, ReadResult, Sidecar, is_failing,
};

pub(super) async fn read(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    driver: &str,
    sidecar: Sidecar,
) -> ControllerFacts {
    let read = async {
        let found = find(reader, installed, driver, sidecar).await;
        found.unwrap_or_else(ControllerFacts::Unreadable)
    };
    reader
        .once(&format!("the {} of {driver}", sidecar.name()), read)
        .await
}

async fn find(
    reader: &Reader<'_>,
    installed: &InstalledPlugins,
    driver: &str,
    sidecar: Sidecar,
) -> ReadResult<ControllerFacts> {
    let candidates = reader.once("controllers", list_candidates(reader)).await?;
    let drivers = Vec::from_iter(
        installed
            .csidrivers
            .iter()
            .flatten()
            .map(|it| it.metadata.name.as_str()),
    );
    let Some((kind, object)) = select_controller(&candidates, driver, &drivers, sidecar) else {
        return Ok(ControllerFacts::NotFound);
    };

    let mut pods = Vec::new();
    for_each_pod(reader, object, |pod| pods.push(pod)).await?;
    pods.retain(|pod| !pod.has_terminated());
    // Put a pod that works first, because one such pod is enough.
    let now = reader.now();
    pods.sort_by_key(|pod| {
        let is_broken =
            pod.is_pending() || pod.container_statuses().any(|it| is_failing(pod, it, now));
        (pod.is_being_deleted(), is_broken)
    });

    let first = pods.first();
    let containers = first.into_iter().flat_map(|pod| {
        let has_useful_log = move |container: &_| Sidecar::is_any(&pod.spec, container);
        pod.spec.all_containers().filter_map(move |container| {
            let is_failing = is_failing(pod, pod.container_status(&container.name)?, now);
            (is_failing || has_useful_log(container)).then_some((pod, &container.name))
        })
    });
    let logs = containers.map(async |(pod, name)| {
        Some((name.clone(), read_log(reader, pod, name, true).await.ok()?))
    });
    let (events, logs) = tokio::join!(
        read_events(reader, first.map_or(&object.metadata, |pod| &pod.metadata)),
        join_all(logs)
    );
    Ok(ControllerFacts::Found(Arc::new(DriverController {
        kind: *kind,
        object: object.clone(),
        names_driver: names_driver(object, driver),
        events: events.unwrap_or_default(),
        logs: logs.into_iter().flatten().collect(),
        pods,
    })))
}

async fn list_candidates(reader: &Reader<'_>) -> Shared<(OwnerKind, PodOwner)> {
    let kinds = [
        OwnerKind::Deployment,
        OwnerKind::StatefulSet,
        OwnerKind::DaemonSet,
    ];
    let lists = kinds.map(async |kind| {
        let keep = |it: PodOwner| may_be_controller(it.template()).then_some(it);
        let objects = reader
            .list_filtered(&format!("the {kind}s"), &kind.collection(None), keep)
            .await?;
        Ok(objects.into_iter().map(move |object| (kind, object)))
    });
    Ok(Arc::new(
        try_join_all(lists).await?.into_iter().flatten().collect(),
    ))
}

/// Passes each pod that the owner's selector matches to `visit`.
pub(super) async fn for_each_pod(
    reader: &Reader<'_>,
    owner: &PodOwner,
    mut visit: impl FnMut(Pod),
) -> ReadResult<()> {
    let selector = &owner.spec.selector;
    let pods = paths::in_namespace(&owner.metadata.namespace, "pods");
    let path = format!(
        "{pods}?labelSelector={}",
        label_selector(&selector.match_labels)
    );
    let what = format!("the pods of {}", owner.metadata.full_name());
    let visit_matching = |pod: Pod| {
        if selector.matches(&pod.metadata.labels) {
            visit(pod);
        }
    };
    reader.for_each(&what, &path, visit_matching).await
}
