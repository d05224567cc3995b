//! Checks the CSIDriver object, which tells Kubernetes how to treat a driver's volumes.
//!
//! Codes: `csidriver-missing`, `volume-mode-not-allowed`.

use crate::doctor::facts::{CsiVolume, NodeContext};
use crate::doctor::report::Finding;
use crate::doctor::rules::chain::{Chain, ChainResult, fail_link};
use crate::doctor::shell::quote;

pub(crate) const LINK: &str = "CSIDriver";

/// Whether a volume must be attached, according to the CSIDriver.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum AttachRequirement {
    NotNeeded,
    Required,
    /// There is no CSIDriver, so Kubernetes assumes that an attachment is required.
    Assumed,
    /// The CSIDrivers could not be read.
    Unknown,
}

pub(crate) fn check(
    chain: &mut Chain<'_>,
    context: &NodeContext<'_>,
    volume: &CsiVolume,
) -> ChainResult<AttachRequirement> {
    if chain.require(LINK, &context.installed.csidrivers).is_err() {
        return Ok(AttachRequirement::Unknown);
    }
    let driver = &volume.driver;
    let is_inline = volume.handle.is_none();

    let Some(csidriver) = context.installed.csidriver(driver) else {
        if is_inline {
            let spec = [
                "attachRequired: false",
                "volumeLifecycleModes: [Persistent, Ephemeral]",
            ];
            return fail_link(
                LINK,
                missing_finding(
                    driver,
                    "inline volumes need one that allows them",
                    "the driver supports inline volumes and does not attach volumes",
                    &spec,
                ),
            );
        }
        chain.pass_link(
            LINK,
            "does not exist, so Kubernetes assumes that volumes need an attachment",
        );
        return Ok(AttachRequirement::Assumed);
    };

    let (mode, kind) = if is_inline {
        ("Ephemeral", "inline volumes")
    } else {
        ("Persistent", "PersistentVolumes")
    };
    if !csidriver.allows_lifecycle_mode(mode) {
        let message = format!(
            "the driver's CSIDriver does not allow {kind}: volumeLifecycleModes does not include \
             {mode}"
        );
        let advice = format!(
            "Use a kind of volume that the CSIDriver allows. Or, if the driver supports {kind}, \
             enable them in its chart, or replace the CSIDriver:"
        );
        // `volumeLifecycleModes` is immutable, so the CSIDriver has to be replaced.
        let patch = r#"'{"spec": {"volumeLifecycleModes": ["Persistent", "Ephemeral"]}}'"#;
        let command = format!(
            "kubectl patch csidriver {} --dry-run=client -o json -p {patch} \
             | kubectl replace --force -f -",
            quote(driver)
        );
        return fail_link(
            LINK,
            Finding::error("volume-mode-not-allowed", driver, message, advice)
                .with_command(command)
                .with_plugin(driver),
        );
    }

    if is_inline || !csidriver.requires_attachment() {
        chain.pass_link(LINK, format!("allows {kind}, and needs no attachment"));
        return Ok(AttachRequirement::NotNeeded);
    }
    chain.pass_link(LINK, format!("allows {kind}, and needs an attachment"));
    Ok(AttachRequirement::Required)
}

/// Returns the finding for a missing CSIDriver. `consequence` completes the message.
///
/// The suggested command creates a CSIDriver with the fields in `spec`, and `condition` describes
/// the drivers for which those fields are right.
pub(crate) fn missing_finding(
    driver: &str,
    consequence: &str,
    condition: &str,
    spec: &[&str],
) -> Finding {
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
