//! The checks that apply to any socket that the kubelet calls.
//!
//! Codes: `stale-socket`, `plugin-hangs`, `not-a-registration-socket`, `socket-path-too-long`.

use std::path::Path;
use std::time::Duration;

use nodeplug_wire::MAX_SOCKET_PATH;

use super::advice::RESTART_PLUGIN;
use crate::doctor::report::{Finding, Report};
use crate::doctor::shell::quote;
use nodeplug_wire::handshake::{CallFailure, CallFailureKind, Caller};

/// The deadline for each call to a plugin. No plugin gets more than two consecutive calls.
const CALL_DEADLINE: Duration = Duration::from_secs(2);
pub(super) const CALLER: Caller<'_> = Caller::within(CALL_DEADLINE);

/// Reports a socket that failed the first call that the kubelet would make.
pub(super) fn report_no_answer(socket: &Path, failure: &CallFailure, report: &mut Report) {
    let subject = socket.display();
    match failure.kind {
        CallFailureKind::Inaccessible => report.miss_sockets(subject, failure),
        CallFailureKind::Absent => {
            let message =
                "no process is listening on this socket: the plugin exited without removing it";
            let advice = "Restart the plugin's pod. If the plugin was uninstalled, remove the \
                          socket on the node:";
            let command = format!("rm {}", quote(&subject));
            report.add(
                Finding::error("stale-socket", subject, message, advice).with_command(command),
            );
        }
        CallFailureKind::TimedOut | CallFailureKind::BadAnswer => {
            report.error("plugin-hangs", subject, failure, RESTART_PLUGIN);
        }
        CallFailureKind::Unimplemented | CallFailureKind::NotGrpc => {
            let message = "this socket does not serve the registration API, and the kubelet will \
                           keep retrying it";
            let fix = "Move the socket out of the registry. A driver's own socket belongs under \
                       plugins/.";
            report.warning("not-a-registration-socket", subject, message, fix);
        }
    }
}

/// Reports a path that is too long for the kubelet. `doctor` can connect to a path of any length,
/// but the kubelet cannot.
pub(super) fn check_path_length(socket: &Path, report: &mut Report) {
    let length = socket.as_os_str().len();
    if length > MAX_SOCKET_PATH {
        let message = format!(
            "the socket's path is {length} bytes long, but the kubelet can dial at most \
             {MAX_SOCKET_PATH}"
        );
        let fix = "Shorten the socket's name, or the kubelet's --root-dir.";
        report.error("socket-path-too-long", socket.display(), message, fix);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_inaccessible_socket_is_skipped_and_has_no_finding() {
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
