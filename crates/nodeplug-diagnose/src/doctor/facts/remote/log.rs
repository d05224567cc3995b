//! The end of a container's log, and what a registrar says in it.

/// A line that starts a crash. What follows is a stack trace or the usage, and says less.
const FATAL_STARTS: [&str; 4] = [
    "panic: ",
    "fatal error: ",
    "flag provided but not defined",
    "error: unexpected argument",
];
const LAST_WORDS: usize = 5;

#[derive(Debug, Clone, Default)]
pub(crate) struct Log(String);

/// The latest that a registrar has heard from the kubelet.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Verdict<'a> {
    /// It has its socket, and has heard nothing.
    Awaited,
    Registered,
    /// The kubelet's words, with whatever the registrar has added.
    Refused(&'a str),
}

impl Log {
    pub(crate) fn new(text: String) -> Self {
        // The kubelet sends this in place of the log of a container that it has removed.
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

    /// The few lines that are likeliest to say why it has ended.
    pub(crate) fn last_words(&self) -> Vec<&str> {
        let lines = Vec::from_iter(self.lines());
        let is_fatal = |line: &&str| {
            FATAL_STARTS.iter().any(|start| line.starts_with(start)) || is_klog_fatal(line)
        };
        match lines.iter().rposition(is_fatal) {
            Some(index) => vec![lines[index]],
            None => lines[lines.len().saturating_sub(LAST_WORDS)..].to_vec(),
        }
    }

    /// It knows the words of upstream's registrar, of ours, and of a plugin on our SDK.
    pub(crate) fn verdict(&self) -> Option<Verdict<'_>> {
        self.lines().rev().find_map(verdict_in)
    }

    /// Whether the kubelet has ever called. A registrar that makes its socket again waits anew.
    pub(crate) fn was_ever_called(&self) -> bool {
        let mut verdicts = self.lines().filter_map(verdict_in);
        verdicts.any(|verdict| verdict != Verdict::Awaited)
    }

    /// The line in which a registrar says that it cannot reach its driver, if that is still so.
    pub(crate) fn waits_for_driver(&self) -> Option<&str> {
        const WAITS: [&str; 3] = [
            "waiting for the driver at",
            "Still connecting",
            "rror connecting to CSI driver",
        ];
        for line in self.lines().rev() {
            if WAITS.iter().any(|words| line.contains(words)) {
                return Some(line);
            }
            if line.contains("the driver is back") || verdict_in(line) == Some(Verdict::Awaited) {
                break;
            }
        }
        None
    }

    /// The name that a registrar got from its driver.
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

/// Such a line starts like `F1225 19:44:53`.
fn is_klog_fatal(line: &str) -> bool {
    let date = line.strip_prefix('F').and_then(|rest| rest.get(..4));
    date.is_some_and(|date| date.bytes().all(|byte| byte.is_ascii_digit()))
}

fn verdict_in(line: &str) -> Option<Verdict<'_>> {
    if let Some(start) = line.find("RegisterPlugin error") {
        return Some(Verdict::Refused(&line[start..]));
    }

    // Upstream prints the message as Go does, and that has changed with its versions.
    if line.contains("NotifyRegistrationStatus") {
        let letters: String = line.chars().filter(char::is_ascii_alphabetic).collect();
        if letters.to_lowercase().contains("pluginregisteredtrue") {
            return Some(Verdict::Registered);
        }
    }
    if line.ends_with("INFO registered") || line.contains(r#":"registered""#) {
        return Some(Verdict::Registered);
    }

    if line.contains("Registration Server started") || line.contains("waiting for the kubelet") {
        return Some(Verdict::Awaited);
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
    fn each_registrar_has_words_for_its_success() {
        for line in [
            "Received NotifyRegistrationStatus call: &RegistrationStatus{PluginRegistered:true,Error:,}",
            r#""Received NotifyRegistrationStatus call" status="plugin_registered:true""#,
            "2026-12-25T19:21:53.240Z  INFO registered",
            r#"{"msg":"registered","v":0}"#,
        ] {
            assert_eq!(
                log(&[STARTED, line]).verdict(),
                Some(Verdict::Registered),
                "{line}"
            );
        }
    }

    #[test]
    fn the_last_verdict_counts() {
        let refusal = "WARN refused: RegisterPlugin error -- no";
        let refused = Verdict::Refused("RegisterPlugin error -- no");
        assert_eq!(
            log(&["INFO registered", refusal, "noise"]).verdict(),
            Some(refused)
        );
        assert_eq!(log(&[refusal, STARTED]).verdict(), Some(Verdict::Awaited));
        assert_eq!(log(&["noise"]).verdict(), None);
    }

    #[test]
    fn a_registrar_that_waits_anew_has_been_called() {
        let waiting = "INFO waiting for the kubelet";
        assert!(log(&[waiting, "INFO registered", waiting]).was_ever_called());
        assert!(!log(&[waiting]).was_ever_called());
    }

    #[test]
    fn each_registrar_names_its_driver() {
        assert_eq!(log(&[STARTED]).driver_name(), Some("a.b"));
        assert_eq!(
            log(&["INFO registering a.b in /registration"]).driver_name(),
            Some("a.b")
        );
    }

    #[test]
    fn a_wait_for_the_driver_ends_when_it_is_back() {
        let waits = "WARN waiting for the driver at -csi-address: refused";
        assert_eq!(log(&[STARTED, waits]).waits_for_driver(), Some(waits));
        assert_eq!(
            log(&[waits, "INFO the driver is back"]).waits_for_driver(),
            None
        );
        assert_eq!(log(&[waits, STARTED]).waits_for_driver(), None);
    }

    #[test]
    fn the_last_words_are_the_cause_and_not_its_stack_trace() {
        let lines = ["starting", "panic: no zone", "a", "b", "c", "d", "e", "f"];
        assert_eq!(log(&lines).last_words(), ["panic: no zone"]);
        assert_eq!(log(&lines[2..]).last_words(), ["b", "c", "d", "e", "f"]);
    }
}
