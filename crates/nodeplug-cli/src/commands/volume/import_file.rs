//! Reads the file of `volume import --file`: the output of `volume inspect`, or a PersistentVolume.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use k8s_openapi::api::core::v1::{PersistentVolume, SecretReference};
use nodeplug::csi::AccessMode;
use nodeplug::volume::{SecretRef, SecretUse};
use nodeplug_util::spelling::{closest_match, suggest};
use serde::Deserialize;
use serde_json::Value;

use crate::control::volumes::Settings;
use crate::flags;
use crate::input::{self, manifests};

/// The text that `volume inspect` prints in place of a secret.
const REDACTED: &str = "[redacted]";
const EXPECTED: &str =
    "save the output of `nodeplug volume inspect NAME -o yaml`, or one PersistentVolume";
/// The keys of `volume inspect` that an import reads. A key that differs from one of them by a typo
/// is refused, and any other key is ignored.
const SETTING_KEYS: [&str; 14] = [
    "driver",
    "handle",
    "attributes",
    "capacity",
    "block",
    "fsType",
    "mountFlags",
    "accessMode",
    "secretsFile",
    "secretRefs",
    "class",
    "uid",
    "gid",
    "mode",
];
/// The keys of a PersistentVolume's `spec` that an import reads, besides `csi`.
const SPEC_KEYS: [&str; 4] = ["accessModes", "capacity", "mountOptions", "volumeMode"];
const CSI_KEYS: [&str; 10] = [
    "driver",
    "volumeHandle",
    "volumeAttributes",
    "fsType",
    "readOnly",
    "controllerPublishSecretRef",
    "nodeStageSecretRef",
    "nodePublishSecretRef",
    "controllerExpandSecretRef",
    "nodeExpandSecretRef",
];

/// The part of `volume inspect`'s output that another host needs.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Inspected {
    driver: String,
    handle: Option<String>,
    attributes: BTreeMap<String, String>,
    capacity: Option<u64>,
    block: bool,
    for_pods: bool,
    fs_type: String,
    mount_flags: Vec<String>,
    access_mode: AccessMode,
    secrets_file: Option<PathBuf>,
    secret_refs: BTreeMap<SecretUse, SecretRef>,
    class: Option<String>,
    uid: Option<u32>,
    gid: Option<u32>,
    mode: Option<String>,
}

pub(super) fn read(file: &Path) -> anyhow::Result<Settings> {
    let text = input::read_small_text(file)?;
    // Unlike a Kubernetes object or a list of them, the output of `inspect` has no kind.
    if let Ok(object @ Value::Object(_)) = serde_saphyr::from_str(&text)
        && object["kind"].is_null()
    {
        return from_inspected(object);
    }

    let mut objects = Vec::new();
    manifests::for_each_object(&text, &mut |object| {
        objects.push(object?);
        Ok(())
    })?;
    // A PersistentVolume is often saved together with its claim.
    objects.retain(|object| object["kind"] == "PersistentVolume");
    match <[Value; 1]>::try_from(objects) {
        Ok([object]) => from_persistent_volume(object),
        Err(objects) => bail!("it has {} volumes; {EXPECTED}", objects.len()),
    }
}

/// Returns an error if a secret that `volume inspect` has left out was not given again.
pub(super) fn check_nothing_is_redacted(settings: &Settings) -> anyhow::Result<()> {
    if let Some((key, _)) = settings
        .attributes
        .iter()
        .find(|(_, value)| value.contains(REDACTED))
    {
        bail!("the attribute {key} was redacted; add --attribute {key}=VALUE");
    }
    ensure!(
        !settings
            .mount_flags
            .iter()
            .any(|flag| flag.contains(REDACTED)),
        "a mount flag was redacted; give all the mount flags again with --mount-flag"
    );
    Ok(())
}

fn from_inspected(object: Value) -> anyhow::Result<Settings> {
    for key in object.as_object().into_iter().flat_map(|map| map.keys()) {
        if !SETTING_KEYS.contains(&key.as_str())
            && let Some(closest) = closest_match(key, SETTING_KEYS)
        {
            bail!("unknown key {key:?}; did you mean {closest}?");
        }
    }
    let volume: Inspected = serde_json::from_value(object).map_err(wrong_type_error)?;
    ensure!(
        volume.handle.is_some() && !volume.driver.is_empty(),
        "it lacks a driver or a handle; {EXPECTED}"
    );
    ensure!(
        !volume.for_pods,
        "it describes a pod's mount; import the PersistentVolume instead"
    );
    let mode = volume.mode.as_deref().map(flags::file_mode).transpose();
    Ok(Settings {
        driver: volume.driver,
        handle: volume.handle,
        attributes: volume.attributes,
        size: volume.capacity,
        block: volume.block,
        fs_type: volume.fs_type,
        mount_flags: volume.mount_flags,
        access_mode: volume.access_mode,
        secrets_file: volume.secrets_file,
        secret_refs: volume.secret_refs,
        class: volume.class,
        is_class_applied: true,
        uid: volume.uid,
        gid: volume.gid,
        mode: mode.map_err(|reason| anyhow!("the key mode is not valid: {reason}"))?,
        ..Settings::default()
    })
}

fn from_persistent_volume(mut object: Value) -> anyhow::Result<Settings> {
    for key in object["spec"]["csi"]
        .as_object()
        .into_iter()
        .flat_map(|map| map.keys())
    {
        let is_known = CSI_KEYS.contains(&key.as_str());
        ensure!(
            is_known,
            "unknown key spec.csi.{key}; {}",
            suggest(key, "keys", &CSI_KEYS)
        );
    }
    for key in object["spec"]
        .as_object()
        .into_iter()
        .flat_map(|map| map.keys())
    {
        ensure!(
            !CSI_KEYS.contains(&key.as_str()),
            "spec.{key} has no effect; indent it to put it under spec.csi"
        );
        if let Some(closest) = closest_match(key, SPEC_KEYS) {
            bail!("unknown key spec.{key}; did you mean {closest}?");
        }
    }
    // Kubernetes accepts a plain number of bytes here.
    if let Some(size) = object
        .pointer_mut("/spec/capacity/storage")
        .filter(|size| size.is_number())
    {
        *size = size.to_string().into();
    }
    let volume: PersistentVolume = serde_json::from_value(object).map_err(wrong_type_error)?;
    let spec = volume.spec.unwrap_or_default();
    let csi = spec.csi.context(
        "the PersistentVolume has no spec.csi; convert an in-tree volume with `nodeplug migration \
         translate` first",
    )?;
    ensure!(
        !csi.driver.is_empty() && !csi.volume_handle.is_empty(),
        "the PersistentVolume lacks spec.csi.driver or spec.csi.volumeHandle"
    );

    // The kubelet uses the first access mode too.
    let mut access_mode = AccessMode::default();
    if let Some(first) = spec.access_modes.iter().flatten().next() {
        access_mode = first
            .parse()
            .context("the key spec.accessModes is not valid")?;
    }
    if csi.read_only == Some(true) {
        access_mode = AccessMode::ReadOnlyMany;
    }
    let to_entry = |(used_for, secret): (SecretUse, Option<SecretReference>)| {
        let SecretReference { name, namespace } = secret?;
        Some((
            used_for,
            SecretRef::new(namespace.unwrap_or_else(|| "default".into()), name?),
        ))
    };
    let secrets = [
        (
            SecretUse::ControllerPublish,
            csi.controller_publish_secret_ref,
        ),
        (SecretUse::NodeStage, csi.node_stage_secret_ref),
        (SecretUse::NodePublish, csi.node_publish_secret_ref),
        (
            SecretUse::ControllerExpand,
            csi.controller_expand_secret_ref,
        ),
        (SecretUse::NodeExpand, csi.node_expand_secret_ref),
    ];
    let size = spec
        .capacity
        .and_then(|mut capacity| capacity.remove("storage"));
    Ok(Settings {
        driver: csi.driver,
        handle: Some(csi.volume_handle),
        attributes: csi.volume_attributes.unwrap_or_default(),
        size: size.and_then(|size| flags::size(&size.0).ok()),
        block: spec.volume_mode.as_deref() == Some("Block"),
        fs_type: csi.fs_type.unwrap_or_default(),
        mount_flags: spec.mount_options.unwrap_or_default(),
        access_mode,
        secret_refs: secrets.into_iter().filter_map(to_entry).collect(),
        ..Settings::default()
    })
}

fn wrong_type_error(error: serde_json::Error) -> anyhow::Error {
    anyhow!(
        "a value has the wrong type ({error}); put numbers and booleans in quotes where text is expected"
    )
}
