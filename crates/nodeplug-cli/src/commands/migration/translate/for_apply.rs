//! Converts a translation into objects that the API server accepts as new objects.
//!
//! The user's next step is to delete the old object, so any object that is not safe to apply is
//! rejected.

use std::borrow::Cow;
use std::collections::BTreeSet;
use std::str::FromStr;

use anyhow::{bail, ensure};
use nodeplug_kube::migration::Translated;
use nodeplug_wire::names::check_node_name;
use serde_json::{Map, Value, json};

use super::source_fields;
use super::zone_affinity::ZoneAffinity;
use crate::flags;

/// The metadata fields that an object's author sets. The others are set by the API server or by
/// controllers.
const KEPT_METADATA: [&str; 4] = ["name", "labels", "annotations", "ownerReferences"];
/// Annotations that describe the old object, and so are removed.
const STALE_ANNOTATIONS: [&str; 2] = [
    "kubectl.kubernetes.io/last-applied-configuration",
    "pv.kubernetes.io/migrated-to",
];
/// This annotation names the provisioner that is responsible for deleting the volume.
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";
const GCE_DRIVER: &str = "pd.csi.storage.gke.io";

/// The flags that require `--for-apply`.
#[derive(Debug, Clone, clap::Args)]
pub(super) struct Flags {
    /// The claim name and size for an inline volume, such as data=web-data:10Gi; can be repeated
    #[arg(long, value_name = "VOLUME=CLAIM:SIZE", requires = "for_apply")]
    claim: Vec<ClaimFlag>,
    /// The project that GCE disks belong to. An in-tree volume does not record it
    #[arg(long, value_name = "PROJECT", requires = "for_apply", value_parser = parse_gce_name)]
    gce_project: Option<String>,
    /// The zone of GCE disks whose volume does not record one
    #[arg(long, value_name = "ZONE", requires = "for_apply", value_parser = parse_gce_zone)]
    gce_zone: Option<String>,
}

fn parse_gce_name(text: &str) -> Result<String, &'static str> {
    let is_allowed = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.:".contains(c);
    if text.is_empty() || !text.chars().all(is_allowed) {
        return Err("expected a plain lower-case name, such as my-project or us-east1-b");
    }
    Ok(text.into())
}

fn parse_gce_zone(text: &str) -> Result<String, &'static str> {
    if text.split('-').filter(|part| !part.is_empty()).count() < 3 {
        return Err("expected a zone such as us-east1-b, not a region such as us-east1");
    }
    parse_gce_name(text)
}

/// The value of one `--claim` flag.
#[derive(Debug, Clone)]
struct ClaimFlag {
    volume: String,
    claim: String,
    size: String,
}

impl FromStr for ClaimFlag {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let syntax_error = "expected VOLUME=CLAIM:SIZE, such as data=web-data:10Gi";
        let (volume, rest) = text.split_once('=').ok_or(syntax_error)?;
        let (claim, size) = rest.split_once(':').ok_or(syntax_error)?;
        if !is_object_name(claim) {
            return Err("the claim name may contain only lower-case letters, digits, - and .");
        }
        let bytes = flags::size(size)?;
        if bytes < 1 << 20 {
            return Err("specify the size with its unit, such as 10Gi");
        }
        Ok(Self {
            volume: volume.into(),
            claim: claim.into(),
            size: format_quantity(bytes),
        })
    }
}

/// Returns whether `name` is valid for a PersistentVolumeClaim or a PersistentVolume. Both follow
/// the rule for node names.
fn is_object_name(name: &str) -> bool {
    check_node_name(name).is_ok()
}

/// Formats a number of bytes as a Kubernetes quantity.
fn format_quantity(bytes: u64) -> String {
    for (suffix, shift) in [("Ti", 40), ("Gi", 30), ("Mi", 20)] {
        if bytes.trailing_zeros() >= shift {
            return format!("{}{suffix}", bytes >> shift);
        }
    }
    bytes.to_string()
}

pub(super) struct ApplyConverter {
    flags: Flags,
    /// The names of the inline volumes that have been converted to a PersistentVolumeClaim.
    converted: BTreeSet<String>,
}

impl ApplyConverter {
    pub(super) fn new(flags: &Flags) -> Self {
        Self {
            flags: flags.clone(),
            converted: BTreeSet::new(),
        }
    }

    /// Returns the volume names from `--claim` flags that matched no volume in the input.
    pub(super) fn unmatched_volume_names(&self) -> impl Iterator<Item = &String> {
        let volumes = self.flags.claim.iter().map(|flag| &flag.volume);
        volumes.filter(|volume| !self.converted.contains(*volume))
    }

    pub(super) fn convert(
        &mut self,
        translated: Translated,
        original: &Value,
    ) -> anyhow::Result<Vec<Value>> {
        if let Some(field) = source_fields::first_unknown(&original["spec"]) {
            bail!("{field}: unknown field, which would be lost; correct or remove it");
        }
        let translated = translated.keep_read_only();
        ensure!(
            translated.warnings().is_empty(),
            "it cannot be converted unchanged: {}. Save the object to a file, correct or remove \
             that setting there, and translate the file",
            translated.warnings().join("; ")
        );
        let inline_name = translated.inline_name().map(String::from);
        let mut object = translated.into_object();
        self.complete_gce_handle(&mut object)?;
        if let Some(name) = inline_name {
            return self.convert_inline_volume(object, &name, original);
        }

        let name = object["metadata"]["name"].as_str().unwrap_or_default();
        ensure!(
            is_object_name(name),
            "metadata.name: {name:?} is not a valid object name; correct it"
        );
        strip_server_fields(&mut object);
        if object["kind"] == "StorageClass" {
            deduplicate_topologies(&mut object);
        } else {
            preserve_binding_and_data(&mut object)?;
        }
        Ok(vec![object])
    }

    /// Fills in the project and zone of a GCE volume handle.
    ///
    /// Kubernetes fills these in from the node on each attach, but only for an in-tree volume. For
    /// a CSI volume the driver would have to guess them, and might find another disk with the same
    /// name.
    fn complete_gce_handle(&self, volume: &mut Value) -> anyhow::Result<()> {
        if volume["spec"]["csi"]["driver"] != GCE_DRIVER {
            return Ok(());
        }
        let affinity = ZoneAffinity::from_volume(volume);
        let Some(Value::String(handle)) = volume.pointer_mut("/spec/csi/volumeHandle") else {
            return Ok(());
        };
        let zone = self.flags.gce_zone.as_deref().or(affinity.only_zone());
        for (part, value) in [
            ("project", self.flags.gce_project.as_deref()),
            ("zone", zone),
        ] {
            let unspecified = format!("{part}s/UNSPECIFIED/");
            if !handle.contains(&unspecified) {
                continue;
            }
            let Some(value) = value else {
                bail!("the volume does not record its disk's {part}; specify it with --gce-{part}");
            };
            *handle = handle.replacen(&unspecified, &format!("{part}s/{value}/"), 1);
        }

        if let ["projects", _, "zones", zone, ..] = Vec::from_iter(handle.split('/'))[..] {
            ensure!(
                affinity.allows(zone),
                "spec.nodeAffinity: it excludes the disk's zone {zone}, which comes from \
                 --gce-zone or the volume's zone label; correct whichever is wrong"
            );
        }
        Ok(())
    }

    fn convert_inline_volume(
        &mut self,
        mut volume: Value,
        name: &str,
        workload: &Value,
    ) -> anyhow::Result<Vec<Value>> {
        let Some(flag) = self.flags.claim.iter().find(|flag| flag.volume == name) else {
            bail!("the volume {name} needs a claim and a capacity; add --claim {name}=CLAIM:SIZE");
        };
        ensure!(
            self.converted.insert(name.to_owned()),
            "an earlier object also has a volume named {name}; convert one workload at a time"
        );
        let shares_claim = |other: &ClaimFlag| other.claim == flag.claim && other.volume != name;
        ensure!(
            !self.flags.claim.iter().any(shares_claim),
            "the claim {} is specified for two volumes; use a separate claim for each",
            flag.claim
        );
        let namespace = workload["metadata"]["namespace"]
            .as_str()
            .unwrap_or_default();
        ensure!(
            !namespace.is_empty(),
            "metadata.namespace: it is missing, so the disk could be bound to a claim in the \
             wrong namespace; add it"
        );
        // A namespace cannot contain a dot, so different claims always get different volume names.
        let volume_name = format!("{namespace}.{}", flag.claim);
        ensure!(
            is_object_name(&volume_name),
            "{volume_name:?} is not a valid PersistentVolume name"
        );

        volume["metadata"]["name"] = json!(volume_name);
        let spec = &mut volume["spec"];
        spec["capacity"] = json!({"storage": flag.size});
        spec["claimRef"] = json!({"namespace": namespace, "name": flag.claim});
        spec["persistentVolumeReclaimPolicy"] = json!("Retain");
        // When a pod uses a PersistentVolumeClaim, the kubelet reads `readOnly` from the pod and
        // ignores the PersistentVolume's own setting. Add the mount option so that the volume stays
        // read-only.
        if spec["csi"]["readOnly"] == true {
            spec["mountOptions"] = json!(["ro"]);
        }

        let claim = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": {"name": flag.claim, "namespace": namespace},
            "spec": {
                "accessModes": spec["accessModes"],
                "resources": {"requests": {"storage": flag.size}},
                // Without this, the claim would get the default class and not match the volume.
                "storageClassName": "",
                "volumeName": volume_name,
            },
        });
        Ok(vec![volume, claim])
    }
}

fn object_at_mut<'a>(object: &'a mut Value, pointer: &str) -> Option<&'a mut Map<String, Value>> {
    object.pointer_mut(pointer)?.as_object_mut()
}

fn strip_server_fields(object: &mut Value) {
    if let Some(fields) = object.as_object_mut() {
        fields.remove("status");
    }
    if let Some(metadata) = object_at_mut(object, "/metadata") {
        metadata.retain(|key, _| KEPT_METADATA.contains(&key.as_str()));
    }
    if let Some(annotations) = object_at_mut(object, "/metadata/annotations") {
        annotations.retain(|key, _| !STALE_ANNOTATIONS.contains(&key.as_str()));
    }
}

fn preserve_binding_and_data(volume: &mut Value) -> anyhow::Result<()> {
    ensure!(
        !volume["spec"]["capacity"]["storage"].is_null(),
        "spec.capacity.storage: it is missing"
    );

    // Keep the UID in `claimRef`, so that no other PersistentVolumeClaim with the same name can
    // bind the volume.
    if let Some(claim) = object_at_mut(volume, "/spec/claimRef") {
        claim.remove("resourceVersion");
    }
    let driver = volume["spec"]["csi"]["driver"].clone();
    if let Some(provisioner) =
        object_at_mut(volume, "/metadata/annotations").and_then(|all| all.get_mut(PROVISIONED_BY))
    {
        *provisioner = driver;
    }

    let name = volume["metadata"]["name"]
        .as_str()
        .unwrap_or_default()
        .to_owned();
    let policy = &mut volume["spec"]["persistentVolumeReclaimPolicy"];
    if let Some(old) = policy.as_str().filter(|&old| old != "Retain") {
        let patch = json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}});
        bail!(
            "its reclaim policy is {old}, so deleting the old object can destroy its data. Run \
             `kubectl patch pv {name} --patch '{patch}'`, and translate the patched object"
        );
    }
    *policy = json!("Retain");
    Ok(())
}

fn array_at_mut<'a>(object: &'a mut Value, key: &str) -> Option<&'a mut Vec<Value>> {
    object.get_mut(key)?.as_array_mut()
}

/// Returns `object` with the spaces removed from a StorageClass's list of zones. The in-tree
/// plugins trimmed those spaces, but upstream's translation keeps them, and no node would match a
/// zone name that contains a space.
pub(super) fn with_trimmed_zones(object: &Value) -> Cow<'_, Value> {
    if object["kind"] != "StorageClass" {
        return Cow::Borrowed(object);
    }
    let mut class = object.clone();
    for (key, value) in object_at_mut(&mut class, "/parameters")
        .into_iter()
        .flatten()
    {
        if let Value::String(zones) = value
            && ["zone", "zones"].contains(&key.to_ascii_lowercase().as_str())
        {
            *zones = Vec::from_iter(zones.split(',').map(str::trim)).join(",");
        }
    }
    Cow::Owned(class)
}

/// Removes duplicate values and expressions, which the API server rejects. Upstream's translation
/// keeps the duplicates, because Kubernetes uses a translated StorageClass only in memory, and
/// never sends it to the API server.
fn deduplicate_topologies(class: &mut Value) {
    for term in array_at_mut(class, "allowedTopologies")
        .into_iter()
        .flatten()
    {
        let Some(expressions) = array_at_mut(term, "matchLabelExpressions") else {
            continue;
        };
        for values in expressions
            .iter_mut()
            .filter_map(|requirement| array_at_mut(requirement, "values"))
        {
            remove_duplicates(values);
        }
        remove_duplicates(expressions);
    }
}

fn remove_duplicates(values: &mut Vec<Value>) {
    let mut seen = BTreeSet::new();
    values.retain(|value| seen.insert(value.to_string()));
}
