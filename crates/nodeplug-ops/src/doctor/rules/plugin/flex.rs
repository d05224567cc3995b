//! Finds Flexvolume drivers that the kubelet cannot run.
//!
//! Codes: `flex-driver-broken`, `flex-driver-misplaced`.

use nodeplug::flex::PLUGIN_TYPE;

use super::RespondingPlugin;
use crate::doctor::facts::host::{FlexDriver, FlexState, HostFacts, UnwatchedFlexDriver};
use crate::doctor::report::{Finding, Fix, Report};
use crate::doctor::shell::quote;

/// Reports the broken drivers, and returns the drivers whose `init` succeeded.
pub(crate) fn check(host: &HostFacts, report: &mut Report) -> Vec<RespondingPlugin> {
    let dir = &host.dirs.volume_plugins;
    for UnwatchedFlexDriver {
        name,
        dir: wrong_dir,
    } in &host.unwatched_flex_drivers
    {
        let message = format!(
            "the Flexvolume driver is installed in {}, but the kubelet looks in {}",
            wrong_dir.display(),
            dir.display()
        );
        let advice = "If pods need the driver, install it in the kubelet's directory. Most installers have a setting for that.";
        report.add(
            Finding::warning("flex-driver-misplaced", name, message, advice).with_plugin(name),
        );
    }

    let mut working = Vec::new();
    for FlexDriver { name, state } in &host.flex_drivers {
        match state {
            FlexState::Initialized { is_watched } => working.push(RespondingPlugin {
                socket: dir.join(name.replace('/', "~")),
                plugin_type: PLUGIN_TYPE.into(),
                name: name.clone(),
                is_used_by_kubelet: *is_watched,
                node_info: None,
                passed_handshake: true,
            }),
            FlexState::NotRun => {
                let reason = "the executable looks valid; to run init, pass --run-flex-init on \
                              the node itself";
                report.skip_for_plugin(name, format!("init of {name}"), reason);
            }
            FlexState::Broken(message) => {
                let command = format!(
                    "nodeplug flex install {} FILE --volume-plugin-dir {}",
                    quote(name),
                    quote(dir.display())
                );
                let advice = "Fix the driver's executable, then run this with its path as FILE:";
                let fix = Fix::with_command(advice, command);
                report.add(
                    Finding::error("flex-driver-broken", name, message, fix).with_plugin(name),
                );
            }
        }
    }
    working
}
