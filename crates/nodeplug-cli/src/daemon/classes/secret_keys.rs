//! The parameters of a class that Kubernetes' sidecars handle themselves, most of which name Secrets.

use std::collections::BTreeMap;

use anyhow::{bail, ensure};
use nodeplug::volume::{SecretRef, SecretUse};
use nodeplug_util::spelling::closest_match;

pub(super) const RESERVED_PREFIX: &str = "csi.storage.k8s.io/";
/// The namespace that a volume's claim would have. A host has no namespaces.
const CLAIM_NAMESPACE: &str = "default";
/// For each use: the start of its two keys after [`RESERVED_PREFIX`], and the start of its two keys
/// in the old spelling, if it has one.
const VOLUME_SECRETS: [(SecretUse, &str, Option<&str>); 6] = [
    (
        SecretUse::Provisioner,
        "provisioner-",
        Some("csiProvisioner"),
    ),
    (
        SecretUse::ControllerPublish,
        "controller-publish-",
        Some("csiControllerPublish"),
    ),
    (SecretUse::NodeStage, "node-stage-", Some("csiNodeStage")),
    (
        SecretUse::NodePublish,
        "node-publish-",
        Some("csiNodePublish"),
    ),
    (SecretUse::ControllerExpand, "controller-expand-", None),
    (SecretUse::NodeExpand, "node-expand-", None),
];
/// The reserved keys that the volume manager handles.
const OTHER_VOLUME_KEYS: [&str; 4] = ["fstype", "pv/name", "pvc/name", "pvc/namespace"];

type Parameters = BTreeMap<String, String>;

/// Removes the parameters of a StorageClass that name Secrets, and returns those Secrets.
pub(super) fn take_for_volumes(
    parameters: &mut Parameters,
) -> anyhow::Result<BTreeMap<SecretUse, SecretRef>> {
    // The pair without a stem applies to each use that has no pair of its own. The host never makes
    // the call that `controller-modify-` is for.
    let stems = VOLUME_SECRETS.map(|(_, stem, _)| stem);
    check_reserved_keys(
        parameters,
        &[&stems[..], &["", "controller-modify-"]].concat(),
        &OTHER_VOLUME_KEYS,
    )?;
    let fallback = take_pair(parameters, "")?;
    take_pair(parameters, "controller-modify-")?;

    let mut secrets = BTreeMap::new();
    for (used_for, stem, old_stem) in VOLUME_SECRETS {
        let mut secret = take_pair(parameters, stem)?;
        // As in Kubernetes, the old keys also reach the driver.
        if let Some(old_stem) = old_stem {
            let keys = ["Name", "Namespace"].map(|part| format!("{old_stem}Secret{part}"));
            secret = secret.or(read_pair(parameters, &keys)?);
        }
        secrets.extend(secret.or(fallback.clone()).map(|secret| (used_for, secret)));
    }
    for secret in secrets.values() {
        check_templates(
            &resolve(secret, "a"),
            "${pv.name}, ${pvc.name} and ${pvc.namespace}",
        )?;
    }
    Ok(secrets)
}

/// Like [`take_for_volumes`], for a VolumeSnapshotClass.
pub(super) fn take_for_snapshots(parameters: &mut Parameters) -> anyhow::Result<Option<SecretRef>> {
    check_reserved_keys(parameters, &["snapshotter-", "snapshotter-list-"], &[])?;
    take_pair(parameters, "snapshotter-list-")?;
    let Some(secret) = take_pair(parameters, "snapshotter-")? else {
        return Ok(None);
    };
    let fill_in = |text: &str| text.replace("${volumesnapshot.namespace}", CLAIM_NAMESPACE);
    let secret = SecretRef::new(fill_in(secret.namespace()), fill_in(secret.name()));
    check_templates(&secret, "${volumesnapshot.namespace}")?;
    Ok(Some(secret))
}

/// Fills in the templates in a Secret's name and namespace, for the volume with this name.
pub(super) fn resolve(secret: &SecretRef, volume: &str) -> SecretRef {
    let fill_in = |text: &str| fill_in_claim(text, volume).replace("${pv.name}", volume);
    SecretRef::new(fill_in(secret.namespace()), fill_in(secret.name()))
}

pub(super) fn fill_in_claim(text: &str, volume: &str) -> String {
    text.replace("${pvc.name}", volume)
        .replace("${pvc.namespace}", CLAIM_NAMESPACE)
}

fn check_templates(secret: &SecretRef, supported: &str) -> anyhow::Result<()> {
    ensure!(
        !secret.to_string().contains("${"),
        "the Secret {secret} has a template that needs a cluster; only {supported} can be filled in"
    );
    Ok(())
}

fn pair_keys(stem: &str) -> [String; 2] {
    ["name", "namespace"].map(|part| format!("{RESERVED_PREFIX}{stem}secret-{part}"))
}

/// Rejects a key under the reserved prefix that is unknown, and a typo in the prefix itself.
fn check_reserved_keys(
    parameters: &Parameters,
    stems: &[&str],
    others: &[&str],
) -> anyhow::Result<()> {
    let mut known = Vec::from_iter(stems.iter().flat_map(|stem| pair_keys(stem)));
    known.extend(others.iter().map(|key| format!("{RESERVED_PREFIX}{key}")));
    for key in parameters.keys().filter(|key| !known.contains(key)) {
        match closest_match(key, known.iter().map(String::as_str)) {
            Some(closest) => bail!("unknown parameter {key:?}; did you mean {closest}?"),
            None if key.starts_with(RESERVED_PREFIX) => {
                bail!(
                    "unknown parameter {key:?}; the reserved parameters are: {}",
                    known.join(", ")
                )
            }
            None => {}
        }
    }
    Ok(())
}

fn take_pair(parameters: &mut Parameters, stem: &str) -> anyhow::Result<Option<SecretRef>> {
    let keys = pair_keys(stem);
    let secret = read_pair(parameters, &keys)?;
    parameters.retain(|key, _| !keys.contains(key));
    Ok(secret)
}

fn read_pair(
    parameters: &Parameters,
    [name_key, namespace_key]: &[String; 2],
) -> anyhow::Result<Option<SecretRef>> {
    match (parameters.get(name_key), parameters.get(namespace_key)) {
        (None, None) => Ok(None),
        (Some(name), Some(namespace)) if !name.is_empty() && !namespace.is_empty() => {
            Ok(Some(SecretRef::new(namespace, name)))
        }
        _ => bail!("a Secret needs a value for both {name_key} and {namespace_key}"),
    }
}
