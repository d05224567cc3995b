//! Compares the plugins on a node with what the cluster says of it.

use std::collections::BTreeSet;

use anyhow::{Context, anyhow};
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::storage::v1::{CSINode, CSINodeDriver};
use kube::ResourceExt;
use nodeplug_kube::cluster;
use nodeplug_kube::migration::Controller;
use nodeplug_kube::survey::{self, VolumeUse};
use nodeplug_wire::proto::csi::NodeGetInfoResponse;
use nodeplug_wire::proto::registration::{CSI_PLUGIN, DEVICE_PLUGIN};
use nodeplug_wire::{names, rules};

use crate::doctor::Access;
use crate::doctor::checks::registration::Plugin;
use crate::doctor::{Node, Report, examine};

const REGISTER_AGAIN: &str =
    "Restart the driver's registrar container, so that it registers again.";

pub(crate) struct Published {
    node: core::Node,
    csinode: Option<CSINode>,
    volumes: Result<(Controller, Vec<VolumeUse>), cluster::Error>,
}

pub(crate) async fn read(node: &Node, access: &Access) -> anyhow::Result<Published> {
    let client = access.client().await.map_err(|error| {
        match node
            .kubelet
            .as_ref()
            .and_then(|kubelet| kubelet.flag("kubeconfig"))
        {
            Some(file) if access.kubeconfig.is_none() && access.context.is_none() => anyhow!(
                "found no kubeconfig; the kubelet's will do: --kubeconfig {}",
                node.reach(file.as_ref()).display()
            ),
            _ => error,
        }
    })?;
    let name = node
        .name
        .as_deref()
        .context("no kubelet was found to ask for the node's name; pass --node-name")?;
    let volumes = async {
        Ok::<_, cluster::Error>(tokio::try_join!(cluster::server_release(&client), async {
            survey::uses_on(&client, name, &access.progress).await
        }))
    };
    let (node, csinode, volumes) = tokio::try_join!(
        cluster::get(&client, name),
        cluster::get(&client, name),
        volumes
    )?;
    let node = node.with_context(|| {
        format!("there is no Node {name}; check the context, or pass --node-name")
    })?;
    Ok(Published {
        node,
        csinode,
        volumes: volumes.map(|(release, uses)| (Controller::of_release(release), uses)),
    })
}

impl Published {
    pub(crate) fn compare(&self, plugins: &[Plugin], report: &mut Report) {
        let entries = self
            .csinode
            .as_ref()
            .map_or(&[][..], |csinode| &csinode.spec.drivers);
        for (name, info) in plugins
            .iter()
            .filter(|plugin| plugin.is_sound)
            .filter_map(|plugin| Some((&plugin.info.name, plugin.node_info.as_ref()?)))
        {
            self.compare_driver(
                name,
                info,
                entries.iter().find(|entry| entry.name == *name),
                report,
            );
        }
        let saw_all = !report.locked_out
            && report
                .findings
                .iter()
                .all(|finding| finding.code != "mount-in-registry");
        let is_here = |name: &str| {
            plugins
                .iter()
                .any(|plugin| plugin.info.r#type == CSI_PLUGIN && plugin.info.name == name)
        };
        for entry in entries
            .iter()
            .filter(|entry| saw_all && !is_here(&entry.name))
        {
            let message = "the CSINode lists it, but no such driver answers here, so pods that need it are scheduled and then stuck";
            report.warning(
                "orphaned-csinode-entry",
                &entry.name,
                message,
                format!(
                    "Start the driver, or remove its entry: kubectl edit csinode {}",
                    self.node.name_any()
                ),
            );
        }
        self.compare_devices(plugins, report);
        match &self.volumes {
            Ok((controller, uses)) => examine::cluster::report_migrated_without_driver(
                controller,
                self.csinode.as_ref(),
                uses,
                report,
            ),
            Err(error) => report.skip(
                "the volumes of this node's pods",
                nodeplug_wire::text::with_causes(error),
            ),
        }
    }

    fn compare_driver(
        &self,
        name: &str,
        info: &NodeGetInfoResponse,
        entry: Option<&CSINodeDriver>,
        report: &mut Report,
    ) {
        let topology = info
            .accessible_topology
            .clone()
            .unwrap_or_default()
            .segments;
        let collision = topology.iter().find_map(|(key, value)| {
            Some((
                key,
                value,
                self.node
                    .labels()
                    .get(key)
                    .filter(|label| *label != value)?,
            ))
        });
        if let Some((key, value, label)) = collision {
            let message = format!(
                "the driver reports {key}={value}, but the Node has {key}={label}, so the kubelet refuses it"
            );
            let fix = format!(
                "If the driver is right, run this and restart its registrar: kubectl label node {} {key}={value} --overwrite",
                self.node.name_any()
            );
            return report.error("topology-collision", name, message, fix);
        }
        let Some(entry) = entry else {
            let message = "it answers well, but the CSINode does not list it. The kubelet is down, has failed once and does not retry, or the CSINode was replaced";
            return report.error("missing-from-csinode", name, message, REGISTER_AGAIN);
        };
        let limit = |count: Option<i32>| count.map_or("none".into(), |count| count.to_string());
        let keys = |keys: BTreeSet<&String>| format!("{:?}", Vec::from_iter(keys));
        let parts = [
            ("node ID", entry.node_id.clone(), info.node_id.clone()),
            (
                "volume limit",
                limit(entry.allocatable.as_ref().and_then(|limit| limit.count)),
                limit(rules::volume_limit(info.max_volumes_per_node)),
            ),
            (
                "topology keys",
                keys(entry.topology_keys.iter().flatten().collect()),
                keys(topology.keys().collect()),
            ),
        ];
        for (part, listed, reported) in parts
            .into_iter()
            .filter(|(_, listed, reported)| listed != reported)
        {
            report.error(
                "csinode-out-of-date",
                name,
                format!(
                    "the CSINode has the {part} {listed}, but the driver now reports {reported}"
                ),
                REGISTER_AGAIN,
            );
        }
    }

    fn compare_devices(&self, plugins: &[Plugin], report: &mut Report) {
        let status = self.node.status.clone().unwrap_or_default();
        let [capacity, allocatable] = [status.capacity, status.allocatable].map(|counts| {
            let present = counts
                .unwrap_or_default()
                .into_iter()
                .filter(|(name, count)| count.0 != "0" && names::check_resource_name(name).is_ok());
            BTreeSet::from_iter(present.map(|(name, _)| name))
        });
        let names = plugins
            .iter()
            .filter(|plugin| plugin.is_sound && plugin.info.r#type == DEVICE_PLUGIN)
            .map(|plugin| &plugin.info.name);
        // Where only a socket's name is known, all that can be said is that the Node counts nothing at all.
        let expected: BTreeSet<_> = names
            .filter(|name| name.contains('/') || capacity.is_empty())
            .chain(&capacity)
            .collect();
        for name in expected
            .into_iter()
            .filter(|name| !allocatable.contains(*name))
        {
            let message = "the Node has none allocatable: the devices are unhealthy, there are none, or the kubelet has lost the plugin's stream";
            report.error(
                "no-allocatable-devices",
                name,
                message,
                "Read the device plugin's log, and restart its pod.",
            );
        }
    }
}
