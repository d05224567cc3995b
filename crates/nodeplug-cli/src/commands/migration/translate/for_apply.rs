//! Turns a translation into objects that the API server takes as new ones.

use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::{bail, ensure};
use nodeplug_kube::migration::Translated;
use nodeplug_wire::names::check_node_name;
use serde_json::{Map, Value, json};

use crate::flags;

/// What of an object's metadata is its author's. The rest is set by the server or by controllers.
const KEPT_METADATA: [&str; 4] = ["name", "labels", "annotations", "ownerReferences"];
/// These describe the old object.
const STALE_ANNOTATIONS: [&str; 2] = [
    "kubectl.kubernetes.io/last-applied-configuration",
    "pv.kubernetes.io/migrated-to",
];
/// A volume is deleted by the provisioner that this names.
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

/// One `--claim`.
#[derive(Debug, Clone)]
pub(super) struct ClaimFlag {
    volume: String,
    claim: String,
    size: String,
}

impl FromStr for ClaimFlag {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let form = "write it as VOLUME=CLAIM:SIZE, such as data=web-data:10Gi";
        let (volume, rest) = text.split_once('=').ok_or(form)?;
        let (claim, size) = rest.split_once(':').ok_or(form)?;
        if !is_object_name(claim) {
            return Err("name the claim with lower-case letters, digits, - and .");
        }
        let bytes = flags::size(size)?;
        if bytes < 1 << 20 {
            return Err("give the size with its unit, such as 10Gi");
        }
        Ok(Self {
            volume: volume.into(),
            claim: claim.into(),
            size: quantity(bytes),
        })
    }
}

/// Claims and volumes are named by the same rule as nodes.
fn is_object_name(name: &str) -> bool {
    check_node_name(name).is_ok()
}

/// As Kubernetes writes a number of bytes.
fn quantity(bytes: u64) -> String {
    for (suffix, shift) in [("Ti", 40), ("Gi", 30), ("Mi", 20)] {
        if bytes.trailing_zeros() >= shift {
            return format!("{}{suffix}", bytes >> shift);
        }
    }
    bytes.to_string()
}

pub(super) struct ForApply {
    claims: Vec<ClaimFlag>,
    /// The names of the inline volumes that have had their claim.
    converted: BTreeSet<String>,
}

impl ForApply {
    pub(super) fn new(claims: &[ClaimFlag]) -> Self {
        Self {
            claims: claims.to_vec(),
            converted: BTreeSet::new(),
        }
    }

    /// The volumes that a `--claim` names, and that have not come.
    pub(super) fn unused_claims(&self) -> impl Iterator<Item = &String> {
        let volumes = self.claims.iter().map(|flag| &flag.volume);
        volumes.filter(|volume| !self.converted.contains(*volume))
    }

    pub(super) fn objects_for(
        &mut self,
        translated: Translated,
        original: &Value,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Vec<Value>> {
        let inline_name = translated.inline_name().map(String::from);
        let mut object = translated.into_object();
        if object["spec"]["csi"]["volumeHandle"]
            .as_str()
            .is_some_and(|handle| handle.contains("/UNSPECIFIED/"))
        {
            warnings.push(
                "the handle has UNSPECIFIED in it; put the disk's project and zone there".into(),
            );
        }
        if let Some(name) = inline_name {
            return self.volume_and_claim(object, &name, original, warnings);
        }

        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        ensure!(
            is_object_name(name),
            "metadata.name: {name:?} cannot name an object; correct it"
        );
        make_new(&mut object);
        if object["kind"] == "StorageClass" {
            mend_topologies(&mut object, warnings);
        } else {
            keep_binding_and_data(&mut object, warnings)?;
        }
        Ok(vec![object])
    }

    fn volume_and_claim(
        &mut self,
        mut volume: Value,
        name: &str,
        owner: &Value,
        warnings: &mut Vec<String>,
    ) -> anyhow::Result<Vec<Value>> {
        let Some(flag) = self.claims.iter().find(|flag| flag.volume == name) else {
            bail!("the volume {name} needs a claim and a capacity; give --claim {name}=CLAIM:SIZE");
        };
        ensure!(
            self.converted.insert(name.to_owned()),
            "an earlier object has a volume named {name} too; convert one workload at a time"
        );
        let shares_claim = |other: &ClaimFlag| other.claim == flag.claim && other.volume != name;
        ensure!(
            !self.claims.iter().any(shares_claim),
            "the claim {} is given for two volumes; give each its own",
            flag.claim
        );
        let namespace = match owner["metadata"]["namespace"].as_str() {
            Some(namespace) if !namespace.is_empty() => namespace,
            _ => {
                warnings.push("it names no namespace, so the claim is made in default".into());
                "default"
            }
        };
        // A namespace has no dot, so no two claims give the same name.
        let volume_name = format!("{namespace}.{}", flag.claim);
        ensure!(
            is_object_name(&volume_name),
            "{volume_name:?} cannot name a PersistentVolume"
        );

        volume["metadata"]["name"] = json!(volume_name);
        let spec = &mut volume["spec"];
        spec["capacity"] = json!({"storage": flag.size});
        spec["claimRef"] = json!({"namespace": namespace, "name": flag.claim});
        spec["persistentVolumeReclaimPolicy"] = json!("Retain");

        let claim = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": flag.claim, "namespace": namespace},
            "spec": {
                "accessModes": spec["accessModes"],
                "resources": {"requests": {"storage": flag.size}},
                // With none, it would get the default class, and not match the volume.
                "storageClassName": "",
                "volumeName": volume_name,
            },
        });
        Ok(vec![volume, claim])
    }
}

fn fields_at<'a>(object: &'a mut Value, pointer: &str) -> Option<&'a mut Map<String, Value>> {
    object.pointer_mut(pointer)?.as_object_mut()
}

fn make_new(object: &mut Value) {
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    if let Some(metadata) = fields_at(object, "/metadata") {
        metadata.retain(|key, _| KEPT_METADATA.contains(&key.as_str()));
    }
    if let Some(annotations) = fields_at(object, "/metadata/annotations") {
        annotations.retain(|key, _| !STALE_ANNOTATIONS.contains(&key.as_str()));
    }
}

fn keep_binding_and_data(volume: &mut Value, warnings: &mut Vec<String>) -> anyhow::Result<()> {
    ensure!(
        !volume["spec"]["capacity"]["storage"].is_null(),
        "spec.capacity.storage: it is missing"
    );

    // The claim's UID stays, so that no other claim of that name can take the volume.
    if let Some(claim) = fields_at(volume, "/spec/claimRef") {
        claim.remove("resourceVersion");
    }
    let driver = volume["spec"]["csi"]["driver"].clone();
    if let Some(provisioner) =
        fields_at(volume, "/metadata/annotations").and_then(|all| all.get_mut(PROVISIONED_BY))
    {
        *provisioner = driver;
    }

    let policy = &mut volume["spec"]["persistentVolumeReclaimPolicy"];
    if let Some(old) = policy.as_str().filter(|&old| old != "Retain") {
        warnings.push(format!(
            "its policy is {old}. Set Retain on it before you delete it, or its data may be deleted too"
        ));
    }
    *policy = json!("Retain");
    Ok(())
}

fn items_at<'a>(object: &'a mut Value, key: &str) -> Option<&'a mut Vec<Value>> {
    object.get_mut(key)?.as_array_mut()
}

/// Upstream's translation never reaches the API server, which takes no repeated value or expression.
/// It also leaves the spaces in a list of zones, which the in-tree plugins trimmed.
fn mend_topologies(class: &mut Value, warnings: &mut Vec<String>) {
    for term in items_at(class, "allowedTopologies").into_iter().flatten() {
        let Some(expressions) = items_at(term, "matchLabelExpressions") else {
            continue;
        };
        for values in expressions
            .iter_mut()
            .filter_map(|one| items_at(one, "values"))
        {
            for value in values.iter_mut() {
                if let Value::String(text) = value
                    && text.trim() != text
                {
                    *text = text.trim().to_owned();
                    warnings.push(format!("that zone is written as {text:?} here"));
                }
            }
            remove_repeats(values);
        }
        remove_repeats(expressions);
    }
}

fn remove_repeats(values: &mut Vec<Value>) {
    let mut seen = BTreeSet::new();
    values.retain(|value| seen.insert(value.to_string()));
}
