//! Checks whether the kubelet has accepted a plugin, and still has it registered.
//!
//! Codes: `driver-refused`, `registration-lost`, `not-registered`.

use nodeplug_wire::names::check_label_value;

use super::driver_pod::DriverPod;
use super::instance::Instance;
use super::topology;
use crate::doctor::facts::RegistrationState;
use crate::doctor::report::{Finding, Fix};
use crate::doctor::rules::chain::{ChainResult, fail_link, fail_link_if_some};

pub(crate) const LINK: &str = "registration";

/// A topology key whose value, as the driver reports it, differs from the Node's label.
#[derive(Debug, PartialEq)]
struct TopologyCollision {
    key: String,
    reported: String,
    label: String,
}

/// Fails if the plugin's log shows that the kubelet rejected its registration.
pub(crate) fn check_not_refused(driver: &DriverPod<'_, '_>) -> ChainResult {
    let Some(RegistrationState::Refused(log_line)) = driver.registration_state() else {
        return Ok(());
    };
    if let Some(collision) = parse_collision(log_line)
        && is_confirmed_by_node(&collision, driver)
    {
        let TopologyCollision { key, reported, .. } = &collision;
        fail_link_if_some(
            LINK,
            topology::check(driver.context, driver.plugin, key, reported),
        )?;
    }

    let message = format!(
        "the plugin's pod {} is running, but the kubelet rejected its registration",
        driver.name()
    );
    let fix = Fix::with_command(
        "Fix the error that the kubelet reports above, and restart the pod so that the plugin \
         registers again:",
        driver.restart_command(),
    );
    fail_link(
        LINK,
        driver
            .error("driver-refused", message, fix)
            .with_evidence([log_line]),
    )
}

/// Whether the Node's label confirms the collision. The log alone is not trusted, because a
/// container can write anything to it and the suggested fix changes the Node.
fn is_confirmed_by_node(collision: &TopologyCollision, driver: &DriverPod<'_, '_>) -> bool {
    let node = driver.context.node.known_node();
    let label = node.and_then(|node| node.metadata.labels.get(&collision.key));
    label == Some(&collision.label) && check_label_value(&collision.reported).is_ok()
}

/// Parses `collision: driver reported "zone":"west" but existing label is "zone":"east"`. The log
/// may have escaped the quotes.
fn parse_collision(log_line: &str) -> Option<TopologyCollision> {
    let (_, rest) = log_line.split_once("topology value collision")?;
    let rest = rest.replace('\\', "");
    let quoted: Vec<&str> = rest.split('"').skip(1).step_by(2).collect();
    let [key, reported, _, label, ..] = quoted[..] else {
        return None;
    };
    Some(TopologyCollision {
        key: key.to_owned(),
        reported: reported.to_owned(),
        label: label.to_owned(),
    })
}

/// Returns the finding for a plugin that is not registered with the kubelet. `evidence` is the
/// message that shows this.
pub(crate) fn not_registered_finding(plugin: &Instance<'_>, evidence: &str) -> Finding {
    let message = format!(
        "the plugin is not registered with the kubelet{}",
        plugin.presence_sentence()
    );
    plugin
        .error("not-registered", message, plugin.fix_for_registration())
        .with_evidence([evidence])
}

/// Returns the finding for a plugin that was registered and no longer is. `evidence` completes the
/// sentence "the driver's pod is running, but …".
pub(crate) fn lost_finding(driver: &DriverPod<'_, '_>, evidence: &str) -> Finding {
    let message = format!(
        "the driver's pod {} is running, but {evidence}. In a rolling update, the old registrar \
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
        let expected = TopologyCollision {
            key: "a/zone".into(),
            reported: "west".into(),
            label: "east".into(),
        };
        assert_eq!(parse_collision(log_line).as_ref(), Some(&expected));
        assert_eq!(parse_collision(&format!("{log_line:?}")), Some(expected));
    }
}
