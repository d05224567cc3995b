//! The link of the registration: what a plugin's log says that the kubelet has told it.
//!
//! Codes: `topology-collision`, `driver-refused`, `registration-lost`, `endpoint-unreachable`.

use nodeplug_wire::names::check_label_value;

use super::driver_pod::DriverPod;
use super::{Outcome, broken, kubectl, placement};
use crate::doctor::checks::topology::Collision;
use crate::doctor::facts::remote::{Log, Verdict};
use crate::doctor::report::Finding;

pub(super) const LINK: &str = "registration";
/// A registrar waits for its driver at each start. After this many seconds, that is a fault.
const DRIVER_LISTENS_WITHIN: i64 = 10;

/// Finds a plugin that the kubelet has refused.
pub(super) fn check_not_refused(driver: &DriverPod<'_, '_>) -> Outcome {
    let Some(Verdict::Refused(words)) = driver.workload.log().and_then(Log::verdict) else {
        return Ok(());
    };
    let collision = parse_collision(words).filter(|collision| is_true(collision, driver));
    let Some(collision) = collision else {
        let message = format!(
            "its pod {} runs, but the kubelet has refused it",
            driver.name()
        );
        let finding = driver.error(
            "driver-refused",
            message,
            "Mend what the kubelet names, and have it register again:",
        );
        return broken(
            LINK,
            finding.with_command(driver.restart()).quoting([words]),
        );
    };

    let (scene, Collision { key, reported, .. }) = (driver.scene, &collision);
    let needed_by = placement::label_needed_by(scene, key, reported, driver.plugin);
    broken(
        LINK,
        collision.finding(driver.plugin, &scene.node.name, needed_by.as_deref()),
    )
}

/// Anybody can write a log, and the fix for a collision changes the Node.
fn is_true(collision: &Collision, driver: &DriverPod<'_, '_>) -> bool {
    let node = driver.scene.node.object();
    let label = node.and_then(|node| node.metadata.labels.get(&collision.key));
    label == Some(&collision.label) && check_label_value(&collision.reported).is_ok()
}

/// Reads `collision: driver reported "zone":"west" but existing label is "zone":"east"`. A log may
/// have escaped the quotes.
fn parse_collision(words: &str) -> Option<Collision> {
    let (_, rest) = words.split_once("topology value collision")?;
    let rest = rest.replace('\\', "");
    let quoted: Vec<&str> = rest.split('"').skip(1).step_by(2).collect();
    let [key, reported, _, label, ..] = quoted[..] else {
        return None;
    };
    Some(Collision {
        key: key.to_owned(),
        reported: reported.to_owned(),
        label: label.to_owned(),
    })
}

/// Finds a driver that runs, but not where its registrar looks for it.
pub(super) fn check_reaches_driver(driver: &DriverPod<'_, '_>) -> Outcome {
    let Some(words) = driver.workload.log().and_then(Log::waits_for_driver) else {
        return Ok(());
    };
    if driver.uptime() < DRIVER_LISTENS_WITHIN {
        return Ok(());
    }
    let message = format!(
        "the driver in its pod {} runs, but does not answer at the registrar's --csi-address",
        driver.name()
    );
    let finding = driver.error(
        "endpoint-unreachable",
        message,
        "Read the driver's log, and see that its endpoint is that same socket:",
    );
    broken(
        LINK,
        finding
            .with_command(kubectl::edit(driver.workload))
            .quoting([words]),
    )
}

/// `sign` says how it shows that the kubelet no longer has a plugin which it once took.
pub(super) fn lost(driver: &DriverPod<'_, '_>, sign: &str) -> Finding {
    let message = format!(
        "its pod {} runs, but {sign} any more. In a rolling update, the old registrar deletes \
         the new one's socket if it stops last",
        driver.name()
    );
    driver
        .error("registration-lost", message, "Have it register again:")
        .with_command(driver.restart())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collision_is_read_with_its_quotes_escaped_or_not() {
        let words = r#"detected topology value collision: driver reported "a/zone":"west" but existing label is "a/zone":"east""#;
        let expected = Collision {
            key: "a/zone".into(),
            reported: "west".into(),
            label: "east".into(),
        };
        assert_eq!(parse_collision(words).as_ref(), Some(&expected));
        assert_eq!(parse_collision(&format!("{words:?}")), Some(expected));
    }
}
