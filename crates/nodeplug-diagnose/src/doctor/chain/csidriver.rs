//! The link of the CSIDriver object, which tells Kubernetes how to treat a driver's volumes.
//!
//! Codes: `csidriver-missing`, `volume-mode-not-allowed`.

use super::{Chain, Outcome, broken};
use crate::doctor::facts::remote::{CsiVolume, Scene};
use crate::doctor::report::Finding;
use crate::doctor::shell::quote;

pub(super) const LINK: &str = "CSIDriver";

/// What the CSIDriver says of attaching a volume.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Attaching {
    NotNeeded,
    Required,
    /// There is no CSIDriver, and Kubernetes then waits for an attachment.
    Assumed,
    Unknown,
}

pub(super) fn check(
    chain: &mut Chain<'_>,
    scene: &Scene<'_>,
    volume: &CsiVolume,
) -> Outcome<Attaching> {
    if chain.need(LINK, &scene.installed.csidrivers).is_err() {
        return Ok(Attaching::Unknown);
    }
    let driver = &volume.driver;
    let is_inline = volume.handle.is_none();

    let Some(object) = scene.installed.csidriver(driver) else {
        if is_inline {
            let spec = [
                "attachRequired: false",
                "volumeLifecycleModes: [Persistent, Ephemeral]",
            ];
            return broken(
                LINK,
                missing(
                    driver,
                    "an inline volume needs one that allows it",
                    "it takes inline volumes and attaches nothing",
                    &spec,
                ),
            );
        }
        chain.sound(LINK, "there is none, so volumes have to be attached");
        return Ok(Attaching::Assumed);
    };

    let (mode, kind) = if is_inline {
        ("Ephemeral", "inline volumes")
    } else {
        ("Persistent", "PersistentVolumes")
    };
    if !object.allows(mode) {
        let message =
            format!("its CSIDriver does not allow {kind}: volumeLifecycleModes lacks {mode}");
        let advice = format!(
            "Use the other kind of volume. Or, if the driver is made for {kind}, turn them on in its chart, or run:"
        );
        // The field cannot be changed in place.
        let patch = r#"'{"spec": {"volumeLifecycleModes": ["Persistent", "Ephemeral"]}}'"#;
        let command = format!(
            "kubectl patch csidriver {} --dry-run=client -o json -p {patch} \
             | kubectl replace --force -f -",
            quote(driver)
        );
        return broken(
            LINK,
            Finding::error("volume-mode-not-allowed", driver, message, advice)
                .with_command(command)
                .about(driver),
        );
    }

    if is_inline || !object.requires_attachment() {
        chain.sound(LINK, format!("it allows {kind}, and needs no attachment"));
        return Ok(Attaching::NotNeeded);
    }
    chain.sound(LINK, format!("it allows {kind}, and needs an attachment"));
    Ok(Attaching::Required)
}

/// `condition` says of which driver a CSIDriver with this `spec` is right.
pub(super) fn missing(driver: &str, consequence: &str, condition: &str, spec: &[&str]) -> Finding {
    let message = format!("it has no CSIDriver object, and {consequence}");
    let advice =
        format!("Apply the CSIDriver of the driver's manifests. If {condition}, this will do:");
    let lines = [
        "apiVersion: storage.k8s.io/v1".to_owned(),
        "kind: CSIDriver".to_owned(),
        format!("metadata: {{name: {driver}}}"),
        "spec:".to_owned(),
    ];
    let fields = spec.iter().map(|field| format!("  {field}"));
    let lines = Vec::from_iter(lines.into_iter().chain(fields).map(quote)).join(" ");
    let command = format!(r"printf '%s\n' {lines} | kubectl create -f -");
    Finding::error("csidriver-missing", driver, message, advice)
        .with_command(command)
        .about(driver)
}
