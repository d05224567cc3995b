//! Checks the registration, using the kubelet's response as it appears in the plugin's log.
//!
//! Codes: `topology-collision`, `driver-refused`, `registration-lost`, `endpoint-unreachable`.

use nodeplug_wire::names::check_label_value;

use super::driver_pod::DriverPod;
use super::{Outcome, broken, kubectl, placement};
use crate::doctor::checks::topology::Collision;
use crate::doctor::facts::remote::{Log, RegistrationState};
use crate::doctor::report::Finding;

pub(super) const LINK: &str = "registration";
/// A registrar waits for its driver at every start. A wait of more than this many seconds is a
/// problem.
const DRIVER_START_SECONDS: i64 = 10;

/// Finds a plugin whose registration the kubelet has rejected.
pub(super) fn check_not_refused(driver: &DriverPod<'_, '_>) -> Outcome {
    let Some(RegistrationState::Refused(log_line)) =
        driver.workload.log().and_then(Log::registration_state)
    else {
        return Ok(());
    };
    let collision =
        parse_collision(log_line).filter(|collision| is_confirmed_by_node(collision, driver));
    let Some(collision) = collision else {
        let message = format!(
            "the plugin's pod {} is running, but the kubelet rejected its registration",
            driver.name()
        );
        let finding = driver.error(
            "driver-refused",
            message,
            "Fix the error that the kubelet reports above, and restart the pod so that the plugin \
             registers again:",
        );
        return broken(
            LINK,
            finding
                .with_command(driver.restart_command())
                .with_evidence([log_line]),
        );
    };

    let (context, Collision { key, reported, .. }) = (driver.context, &collision);
    let needed_by = placement::label_needed_by(context, key, reported, driver.plugin);
    broken(
        LINK,
        collision.finding(driver.plugin, &context.node.name, needed_by.as_deref()),
    )
}

/// Whether the Node's label confirms the collision. A container can write anything to its log, and
/// the fix for a collision changes the Node.
fn is_confirmed_by_node(collision: &Collision, driver: &DriverPod<'_, '_>) -> bool {
    let node = driver.context.node.object();
    let label = node.and_then(|node| node.metadata.labels.get(&collision.key));
    label == Some(&collision.label) && check_label_value(&collision.reported).is_ok()
}

/// Parses `collision: driver reported "zone":"west" but existing label is "zone":"east"`. The log
/// may have escaped the quotes.
fn parse_collision(log_line: &str) -> Option<Collision> {
    let (_, rest) = log_line.split_once("topology value collision")?;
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

/// Finds a driver that is running, but not listening on the socket that its registrar connects to.
pub(super) fn check_reaches_driver(driver: &DriverPod<'_, '_>) -> Outcome {
    let Some(log_line) = driver.workload.log().and_then(Log::waits_for_driver) else {
        return Ok(());
    };
    if driver.uptime() < DRIVER_START_SECONDS {
        return Ok(());
    }
    let message = format!(
        "the driver in the pod {} is running, but does not respond at the registrar's \
         --csi-address",
        driver.name()
    );
    let finding = driver.error(
        "endpoint-unreachable",
        message,
        "Check the driver's log, and make sure that the driver listens on that same socket:",
    );
    broken(
        LINK,
        finding
            .with_command(kubectl::edit(driver.workload))
            .with_evidence([log_line]),
    )
}

/// Returns the finding for a plugin that was registered and no longer is. `sign` is the clause that
/// states the evidence.
pub(super) fn lost(driver: &DriverPod<'_, '_>, sign: &str) -> Finding {
    let message = format!(
        "the driver's pod {} is running, but {sign}. In a rolling update, the old registrar \
         deletes the new registrar's socket if it exits last",
        driver.name()
    );
    driver
        .error(
            "registration-lost",
            message,
            "Restart the pod so that the driver registers again:",
        )
        .with_command(driver.restart_command())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_collision_is_parsed_with_or_without_escaped_quotes() {
        let log_line = r#"detected topology value collision: driver reported "a/zone":"west" but existing label is "a/zone":"east""#;
        let expected = Collision {
            key: "a/zone".into(),
            reported: "west".into(),
            label: "east".into(),
        };
        assert_eq!(parse_collision(log_line).as_ref(), Some(&expected));
        assert_eq!(parse_collision(&format!("{log_line:?}")), Some(expected));
    }
}
