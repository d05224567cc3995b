//! One attempt to bring both objects, as just read, to a target.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value;

use super::api::{Api, Fault, Mode};
use super::desired::{Entry, Target};
use super::{csinode, node};

pub(super) struct Pass<'a> {
    api: &'a Api,
    pub(super) node: Value,
    csinode: Option<Value>,
    /// The labels that this pass has added to the Node.
    pub(super) added_labels: BTreeMap<String, String>,
}

impl<'a> Pass<'a> {
    pub(super) async fn read(api: &'a Api) -> Result<Self, Fault> {
        let (node, csinode) = api.get_both().await?;
        Ok(Self {
            api,
            node,
            csinode,
            added_labels: BTreeMap::new(),
        })
    }

    /// Every driver that either object names.
    pub(super) fn listed_drivers(&self) -> BTreeSet<String> {
        let in_csinode = csinode::entries(self.csinode.as_ref())
            .iter()
            .map(|entry| csinode::name_of(entry).into());
        node::node_ids(&self.node)
            .unwrap_or_default()
            .into_keys()
            .chain(in_csinode)
            .collect()
    }

    pub(super) fn resource_versions(&self) -> [Option<String>; 2] {
        [Some(&self.node), self.csinode.as_ref()]
            .map(|object| Some(object?["metadata"]["resourceVersion"].as_str()?.into()))
    }

    /// As with the kubelet, a driver reaches the Node first and leaves the CSINode first: whoever finds it in the
    /// CSINode finds its labels too.
    pub(super) async fn write(&mut self, target: &Target, mode: Mode) -> Result<(), Fault> {
        let ids = node::node_ids(&self.node).unwrap_or_default();
        let adds_to_node = !node::label_changes(&self.node, target).is_empty()
            || target
                .drivers
                .iter()
                .any(|(name, entry)| ids.get(name) != Some(&entry.node_id));
        if adds_to_node {
            self.write_node(target, mode).await?;
        }
        self.write_csinode(target, mode).await?;
        if adds_to_node {
            Ok(())
        } else {
            self.write_node(target, mode).await
        }
    }

    /// After a rejected write, finds the drivers that the API server will not take. It halves the suspects, so one
    /// among a hundred costs a dozen dry runs.
    pub(super) async fn find_culprits(
        &mut self,
        base: &Target,
        suspects: &[(&String, &Entry)],
    ) -> Result<Vec<(String, String)>, Fault> {
        let (mut culprits, mut groups) = (Vec::new(), vec![suspects]);
        while let Some(group) = groups.pop() {
            let mut target = base.clone();
            target.drivers.extend(
                group
                    .iter()
                    .map(|&(name, entry)| (name.clone(), entry.clone())),
            );
            match (self.write(&target, Mode::DryRun).await, group) {
                (Ok(()), _) => {}
                (Err(Fault::Rejected(reason)), [(name, _)]) => {
                    culprits.push(((*name).clone(), reason))
                }
                (Err(Fault::Rejected(_)), [_, _, ..]) => {
                    groups.extend(<[_; 2]>::from(group.split_at(group.len() / 2)))
                }
                (Err(fault), _) => return Err(fault),
            }
        }
        Ok(culprits)
    }

    /// Whether we may write at all. If not, a rejection is no driver's fault.
    pub(super) async fn check_access(&self) -> Result<(), Fault> {
        self.api
            .patch_node(&serde_json::json!({}), Mode::DryRun)
            .await?;
        if let Some(csinode) = &self.csinode {
            self.api.put_csinode(csinode, Mode::DryRun).await?;
        }
        Ok(())
    }

    /// The keys of a driver's topology that the Node lacks, and that we may not set.
    pub(super) async fn forbidden_labels(&self, entry: &Entry) -> Result<Vec<String>, Fault> {
        let mut forbidden = Vec::new();
        for (key, value) in entry
            .topology
            .iter()
            .filter(|(key, _)| !self.has_label(key))
        {
            match self
                .api
                .patch_node(
                    &serde_json::json!({"metadata": {"labels": {key: value}}}),
                    Mode::DryRun,
                )
                .await
            {
                Err(Fault::Rejected(_)) => forbidden.push(key.clone()),
                result => drop(result?),
            }
        }
        Ok(forbidden)
    }

    pub(super) fn has_label(&self, key: &str) -> bool {
        self.node["metadata"]["labels"][key].is_string()
    }

    async fn write_node(&mut self, target: &Target, mode: Mode) -> Result<(), Fault> {
        let Some(patch) = node::patch(&self.node, self.csinode.as_ref(), target) else {
            return Ok(());
        };
        let patched = self.api.patch_node(&patch, mode).await?;
        if mode == Mode::Write {
            if node::node_ids(&self.node).is_none() {
                tracing::warn!(
                    "the Node's node ID annotation was not valid JSON, and has been rebuilt"
                );
            }
            let labels = node::label_changes(&self.node, target).into_iter();
            self.added_labels
                .extend(labels.filter_map(|(key, value)| Some((key, value.as_str()?.into()))));
            self.node = patched;
        }
        Ok(())
    }

    async fn write_csinode(&mut self, target: &Target, mode: Mode) -> Result<(), Fault> {
        match self.replace_csinode(target, mode, csinode::identity).await {
            // A count is immutable too, unless the API server has MutableCSINodeAllocatableCount.
            Err(Fault::Rejected(reason)) if reason.contains("immutable") => {
                self.replace_csinode(target, mode, Value::clone).await
            }
            result => result,
        }
    }

    async fn replace_csinode(
        &mut self,
        target: &Target,
        mode: Mode,
        frozen: fn(&Value) -> Value,
    ) -> Result<(), Fault> {
        let Some(mut update) = csinode::update(&self.node, self.csinode.as_ref(), target) else {
            return Ok(());
        };
        if let Some(first) = csinode::without_changed(self.csinode.as_ref(), &update, frozen) {
            // The old entry is not given up for one that would be rejected. Only a create can be tried before that,
            // and it is validated before it is found to exist.
            let mut trial = update.clone();
            trial["metadata"]["resourceVersion"].take();
            match self.api.put_csinode(&trial, Mode::DryRun).await {
                Ok(_) | Err(Fault::Conflict) if mode == Mode::DryRun => return Ok(()),
                Ok(_) | Err(Fault::Conflict) => {}
                Err(fault) => return Err(fault),
            }
            let written = self
                .csinode
                .insert(self.api.put_csinode(&first, mode).await?);
            update["metadata"]["resourceVersion"] = written["metadata"]["resourceVersion"].clone();
        }
        let written = self.api.put_csinode(&update, mode).await?;
        if mode == Mode::Write {
            self.csinode = Some(written);
        }
        Ok(())
    }
}
