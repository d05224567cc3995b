//! Checks the CSIDriver object, which tells Kubernetes how to treat a driver's volumes.
//!
//! Codes: `csidriver-missing`, `volume-mode-not-allowed`.

use crate::doctor::facts::{CsiVolume, NodeContext};
use crate::doctor::report::Finding;
use crate::doctor::rules::chain::{Chain, Outcome, broken};
use crate::doctor::shell::quote;

pub(crate) const LINK: &str = "CSIDriver";

/// Whether a volume must be attached, according to the CSIDriver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Attaching {
    NotNeeded,
    Required,
    /// There is no CSIDriver, and Kubernetes then waits for an attachment.
    Assumed,
    Unknown,
}

pub(crate) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    volume: &CsiVolume,
) -> Outcome<Attaching> {
    if chain.require(LINK, &context.installed.csidrivers).is_err() {
        return Ok(Attaching::Unknown);
    }
    let driver = &volume.driver;
    let is_inline = volume.handle.is_none();

    let Some(object) = context.installed.csidriver(driver) else {
        if is_inline {
            let spec = [
                "attachRequired: false",
                "volumeLifecycleModes: [Persistent, Ephemeral]",
            ];
            return broken(
                LINK,
                missing(
                    driver,
                    "inline volumes need one that allows them",
                    "the driver supports inline volumes and does not attach volumes",
                    &spec,
                ),
            );
        }
        chain.ok(LINK, "does not exist, so volumes must be attached");
        return Ok(Attaching::Assumed);
    };

    let (mode, kind) = if is_inline {
        ("Ephemeral", "inline volumes")
    } else {
        ("Persistent", "PersistentVolumes")
    };
    if !object.allows(mode) {
        let message = format!(
            "the driver's CSIDriver does not allow {kind}: volumeLifecycleModes does not include \
             {mode}"
        );
        let advice = format!(
            "Use the other kind of volume. Or, if the driver supports {kind}, enable them in its \
             chart, or replace the CSIDriver:"
        );
        // The field is immutable, so the object has to be replaced.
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
                .with_plugin(driver),
        );
    }

    if is_inline || !object.requires_attachment() {
        chain.ok(LINK, format!("allows {kind}, and needs no attachment"));
        return Ok(Attaching::NotNeeded);
    }
    chain.ok(LINK, format!("allows {kind}, and needs an attachment"));
    Ok(Attaching::Required)
}

/// Returns the finding for a missing CSIDriver. The fix creates one with this `spec`, and
/// `condition` describes the drivers for which that spec is right.
pub(crate) fn missing(driver: &str, consequence: &str, condition: &str, spec: &[&str]) -> Finding {
    let message = format!("the driver has no CSIDriver object, and {consequence}");
    let advice = format!(
        "Apply the CSIDriver from the driver's manifests. If {condition}, you can create it like \
         this:"
    );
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
        .with_plugin(driver)
}
