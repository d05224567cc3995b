//! What can be wrong with any socket that the kubelet calls.
//!
//! Codes: `stale-socket`, `plugin-hangs`, `not-a-registration-socket`, `socket-path-too-long`.

use std::path::Path;
use std::time::Duration;

use nodeplug_wire::MAX_SOCKET_PATH;

use super::advice::RESTART_PLUGIN;
use crate::doctor::report::{Finding, Report};
use crate::doctor::shell::quote;
use crate::handshake::{CallFailure, CallFailureKind, Caller};

/// For each call to a plugin. No plugin gets more than two calls in a row.
const CALL_DEADLINE: Duration = Duration::from_secs(2);
pub(super) const CALLER: Caller<'_> = Caller::within(CALL_DEADLINE);

/// Reports a socket that did not answer the first call that the kubelet makes on it.
pub(super) fn report_no_answer(socket: &Path, failure: &CallFailure, report: &mut Report) {
    let subject = socket.display();
    match failure.kind {
        CallFailureKind::Inaccessible => report.miss_sockets(subject, failure),
        CallFailureKind::Absent => {
            let message = "no process listens here: the plugin died and left its socket";
            let advice = "Restart the plugin's pod. If it was uninstalled, run on the node:";
            let command = format!("rm {}", quote(&subject));
            report.add(
                Finding::error("stale-socket", subject, message, advice).with_command(command),
            );
        }
        CallFailureKind::TimedOut | CallFailureKind::BadAnswer => {
            report.error("plugin-hangs", subject, failure, RESTART_PLUGIN);
        }
        CallFailureKind::Unimplemented | CallFailureKind::NotGrpc => {
            let message = "it serves no registration API, and the kubelet will keep trying it";
            let fix = "Move it out of the registry. A driver's own socket belongs under plugins/.";
            report.warning("not-a-registration-socket", subject, message, fix);
        }
    }
}

/// We reach a socket at a path of any length, but the kubelet does not.
pub(super) fn check_path_length(socket: &Path, report: &mut Report) {
    let length = socket.as_os_str().len();
    if length > MAX_SOCKET_PATH {
        let message =
            format!("its path has {length} bytes, and the kubelet can dial only {MAX_SOCKET_PATH}");
        let fix = "Shorten the socket's name, or the kubelet's --root-dir.";
        report.error("socket-path-too-long", socket.display(), message, fix);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_socket_that_is_closed_to_us_is_missed_and_not_blamed() {
        let failure = CallFailure {
            kind: CallFailureKind::Inaccessible,
            message: "forbidden".into(),
        };
        let mut report = Report::empty();
        report_no_answer(Path::new("/a"), &failure, &mut report);

        assert!(report.findings().is_empty());
        assert!(report.missed_sockets());
    }

    #[test]
    fn a_path_may_have_107_bytes_and_no_more() {
        let mut report = Report::empty();
        check_path_length(Path::new(&"a".repeat(107)), &mut report);
        assert!(report.is_clean());

        check_path_length(Path::new(&"a".repeat(108)), &mut report);
        assert!(report.has_errors());
    }
}
