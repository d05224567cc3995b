//! Interprets the tail of a container's log, especially the log of a registrar: the sidecar that
//! registers a CSI driver with the kubelet.

use std::collections::BTreeSet;

use k8s_openapi::jiff::Timestamp;
use k8s_openapi::jiff::tz::TimeZone;

use super::contains_whole_name;

/// The prefixes of a line that reports a crash. The lines after it are a stack trace or a usage
/// text, which are less useful.
const FATAL_PREFIXES: [&str; 4] = [
    "panic: ",
    "fatal error: ",
    "flag provided but not defined",
    "error: unexpected argument",
];
/// What a program prints when it cannot use a volume, in lower case.
const VOLUME_ERRORS: [&str; 13] = [
    "is a directory",
    "transport endpoint is not connected",
    "stale file handle",
    "stale nfs file handle",
    "input/output error",
    "no space left on device",
    "disk quota exceeded",
    "read-only file system",
    "lost+found",
    "permission denied",
    "operation not permitted",
    "not writable",
    "accessdeniedexception",
];
/// What a CSI sidecar prints when it cannot do its work.
const SIDECAR_ERRORS: [&str; 7] = [
    "is forbidden",
    "Still connecting",
    "error retrieving resource lock",
    "Failed to watch",
    "failed to list",
    "failed probing CSI driver",
    "trivial handler",
];
const MAX_ERROR_LINES: usize = 5;
const SECONDS_PER_DAY: i64 = 86_400;

#[derive(Debug, Clone, Default)]
pub(crate) struct Log(String);

/// The state of a registration, according to the registrar's log.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum RegistrationState<'a> {
    /// The registrar has created its socket, and the kubelet has not reported a result yet.
    Waiting,
    Registered,
    /// Contains the kubelet's error message, and anything that the registrar appended to the line.
    Refused(&'a str),
}

impl Log {
    pub(crate) fn new(text: String) -> Self {
        // The kubelet returns this message in place of the log of a container that it has removed.
        if text.starts_with("unable to retrieve container logs") {
            return Self::default();
        }
        Self(text)
    }

    pub(super) fn text(&self) -> &str {
        &self.0
    }

    fn lines(&self) -> impl DoubleEndedIterator<Item = &str> {
        self.0.lines().filter(|line| !line.trim().is_empty())
    }

    /// Returns the few lines that are most likely to explain why the container exited.
    pub(crate) fn error_lines(&self) -> Vec<&str> {
        let lines = Vec::from_iter(self.lines());
        let is_fatal = |line: &&str| {
            FATAL_PREFIXES.iter().any(|prefix| line.starts_with(prefix)) || is_klog_fatal(line)
        };
        match lines.iter().rposition(is_fatal) {
            Some(index) => vec![lines[index]],
            None => lines[lines.len().saturating_sub(MAX_ERROR_LINES)..].to_vec(),
        }
    }

    /// Returns a log from which the rules draw the same conclusions, with as few lines as possible.
    /// `names` are those of the known drivers and resources. With `may_be_quoted`, the result includes
    /// the last lines. It includes the last error about each of the `objects`.
    pub(crate) fn lines_that_rules_read(
        &self,
        names: &BTreeSet<String>,
        may_be_quoted: bool,
        objects: &[String],
    ) -> String {
        let mut kept = if may_be_quoted {
            self.error_lines()
        } else {
            Vec::new()
        };
        kept.extend(
            self.volume_error_line()
                .into_iter()
                .chain(self.sidecar_error_line())
                .chain(self.waiting_for_driver_line()),
        );
        kept.extend(
            objects
                .iter()
                .filter_map(|object| self.error_line_about(object)),
        );
        let is_read = |line: &&str| {
            kept.contains(line)
                || parse_registration_state(line).is_some()
                || Self::new((*line).into()).driver_name().is_some()
        };
        let mentioned = names
            .iter()
            .map(String::as_str)
            .filter(|name| contains_whole_name(&self.0, name));
        let lines = Vec::from_iter(self.lines().filter(is_read));
        // The last lines are quoted, so the names go first.
        let unlisted =
            mentioned.filter(|name| !lines.iter().any(|line| contains_whole_name(line, name)));
        Vec::from_iter(unlisted.chain(lines.iter().copied())).join("\n")
    }

    /// Returns the last line that reports an error of a file system.
    pub(crate) fn volume_error_line(&self) -> Option<&str> {
        self.lines().rev().find(|line| {
            let line = line.to_lowercase();
            VOLUME_ERRORS.iter().any(|error| line.contains(error))
        })
    }

    /// Returns the last error that names `object`.
    pub(crate) fn error_line_about(&self, object: &str) -> Option<&str> {
        self.recent_errors()
            .find(|line| contains_whole_name(line, object))
    }

    /// Returns the last lines that report an error, newest first.
    fn recent_errors(&self) -> impl Iterator<Item = &str> {
        let is_error = |line: &&str| {
            ["error", "Error", "failed", "Failed"]
                .iter()
                .any(|word| line.contains(word))
        };
        self.lines()
            .rev()
            .filter(is_error)
            .take(4 * MAX_ERROR_LINES)
    }

    /// Returns a recent line in which a CSI sidecar reports that it cannot do its work.
    pub(crate) fn sidecar_error_line(&self) -> Option<&str> {
        let mut recent = self.lines().rev().take(4 * MAX_ERROR_LINES);
        recent.find(|line| SIDECAR_ERRORS.iter().any(|error| line.contains(error)))
    }

    /// Returns the latest state of the registration. This recognizes the messages of upstream's
    /// registrar, of our registrar, and of plugins that use our SDK.
    pub(crate) fn registration_state(&self) -> Option<RegistrationState<'_>> {
        self.lines().rev().find_map(parse_registration_state)
    }

    /// Whether the kubelet has ever reported a result. The latest state does not show this, because
    /// a registrar that recreates its socket starts waiting again.
    pub(crate) fn has_any_registration_result(&self) -> bool {
        let mut states = self.lines().filter_map(parse_registration_state);
        states.any(|registration_state| registration_state != RegistrationState::Waiting)
    }

    /// Returns the line in which a registrar logs that it cannot reach its driver. Returns `None`
    /// if the registrar has reached the driver since then.
    pub(crate) fn waiting_for_driver_line(&self) -> Option<&str> {
        const WAITING_PHRASES: [&str; 3] = [
            "waiting for the driver at",
            "Still connecting",
            "rror connecting to CSI driver",
        ];
        for line in self.lines().rev() {
            if WAITING_PHRASES.iter().any(|phrase| line.contains(phrase)) {
                return Some(line);
            }
            if line.contains("the driver is back")
                || parse_registration_state(line) == Some(RegistrationState::Waiting)
            {
                break;
            }
        }
        None
    }

    /// Returns the name that a registrar got from its driver.
    pub(super) fn driver_name(&self) -> Option<&str> {
        self.lines().rev().find_map(|line| {
            if let Some((before, _)) = line.split_once("-reg.sock") {
                return before.rsplit('/').next();
            }
            let (_, rest) = line.split_once("registering ")?;
            Some(rest.split_once(" in /")?.0)
        })
    }
}

/// Returns how many seconds ago a klog line was written. Its header, such as `E1225 19:44:53`, has no
/// year, and is in the container's time zone, which is nearly always UTC.
pub(crate) fn klog_age_seconds(line: &str, now: Timestamp) -> Option<i64> {
    let header = line.strip_prefix(['I', 'W', 'E', 'F'])?.get(..13)?;
    let year = TimeZone::UTC.to_datetime(now).year();
    let ages = [year, year - 1].map(|year| {
        let time = Timestamp::strptime("%Y %m%d %T %z", format!("{year} {header} +0000")).ok()?;
        Some(now.duration_since(time).as_secs())
    });
    ages.into_iter()
        .flatten()
        .find(|age| *age > -SECONDS_PER_DAY)
}

/// Whether this is a fatal klog line, which starts like `F1225 19:44:53`.
fn is_klog_fatal(line: &str) -> bool {
    let date = line.strip_prefix('F').and_then(|rest| rest.get(..4));
    date.is_some_and(|date| date.bytes().all(|byte| byte.is_ascii_digit()))
}

fn parse_registration_state(line: &str) -> Option<RegistrationState<'_>> {
    if let Some(start) = line.find("RegisterPlugin error") {
        return Some(RegistrationState::Refused(&line[start..]));
    }

    // Upstream logs the status in Go's formatting, which differs between its versions.
    if line.contains("NotifyRegistrationStatus") {
        let letters: String = line.chars().filter(char::is_ascii_alphabetic).collect();
        if letters.to_lowercase().contains("pluginregisteredtrue") {
            return Some(RegistrationState::Registered);
        }
    }
    if line.ends_with("INFO registered") || line.contains(r#":"registered""#) {
        return Some(RegistrationState::Registered);
    }

    if line.contains("Registration Server started") || line.contains("waiting for the kubelet") {
        return Some(RegistrationState::Waiting);
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    const STARTED: &str =
        r#"I1225 "Registration Server started" socketPath="/registration/a.b-reg.sock""#;

    fn log(lines: &[&str]) -> Log {
        Log::new(lines.join("\n"))
    }

    #[test]
    fn the_success_message_of_each_registrar_is_recognized() {
        for line in [
            "Received NotifyRegistrationStatus call: &RegistrationStatus{PluginRegistered:true,Error:,}",
            r#""Received NotifyRegistrationStatus call" status="plugin_registered:true""#,
            "2026-12-25T19:21:53.240Z  INFO registered",
            r#"{"msg":"registered","v":0}"#,
        ] {
            assert_eq!(
                log(&[STARTED, line]).registration_state(),
                Some(RegistrationState::Registered),
                "{line}"
            );
        }
    }

    #[test]
    fn the_last_registration_status_wins() {
        let refusal = "WARN refused: RegisterPlugin error -- no";
        let refused = RegistrationState::Refused("RegisterPlugin error -- no");
        assert_eq!(
            log(&["INFO registered", refusal, "noise"]).registration_state(),
            Some(refused)
        );
        assert_eq!(
            log(&[refusal, STARTED]).registration_state(),
            Some(RegistrationState::Waiting)
        );
        assert_eq!(log(&["noise"]).registration_state(), None);
    }

    #[test]
    fn a_registrar_that_is_waiting_again_still_has_a_registration_result() {
        let waiting = "INFO waiting for the kubelet";
        assert!(log(&[waiting, "INFO registered", waiting]).has_any_registration_result());
        assert!(!log(&[waiting]).has_any_registration_result());
    }

    #[test]
    fn the_driver_name_is_parsed_from_each_registrars_log() {
        assert_eq!(log(&[STARTED]).driver_name(), Some("a.b"));
        assert_eq!(
            log(&["INFO registering a.b in /registration"]).driver_name(),
            Some("a.b")
        );
    }

    #[test]
    fn waiting_for_the_driver_ends_when_the_registrar_reconnects() {
        let waiting = "WARN waiting for the driver at -csi-address: refused";
        assert_eq!(
            log(&[STARTED, waiting]).waiting_for_driver_line(),
            Some(waiting)
        );
        assert_eq!(
            log(&[waiting, "INFO the driver is back"]).waiting_for_driver_line(),
            None
        );
        assert_eq!(log(&[waiting, STARTED]).waiting_for_driver_line(), None);
    }

    #[test]
    fn the_error_lines_are_the_panic_and_not_its_stack_trace() {
        let lines = ["starting", "panic: no zone", "a", "b", "c", "d", "e", "f"];
        assert_eq!(log(&lines).error_lines(), ["panic: no zone"]);
        assert_eq!(log(&lines[2..]).error_lines(), ["b", "c", "d", "e", "f"]);
    }
}
