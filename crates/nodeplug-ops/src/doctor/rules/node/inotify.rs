//! Finds a kubelet whose user is running out of inotify watches or instances.
//!
//! Code: `inotify-limit`.

use crate::doctor::facts::host::InotifyUsage;
use crate::doctor::report::{Finding, Report, Severity};

const WARNING_THRESHOLD_PERCENT: usize = 90;
/// The fix raises a limit by this factor, so that it is not reached again soon.
const RAISE_FACTOR: usize = 4;
const MIN_SUGGESTED_LIMIT: usize = 1024;

pub(crate) fn check(usages: &[InotifyUsage], report: &mut Report) {
    for usage in usages {
        check_usage(usage.resource.name(), usage.used, usage.limit, report);
    }
}

fn check_usage(resource: &str, used: usize, limit: Option<usize>, report: &mut Report) {
    let setting = format!("fs.inotify.max_user_{resource}");
    let Some(limit) = limit else {
        report.skip(setting, "the limit cannot be read");
        return;
    };

    let severity = if used >= limit {
        Severity::Error
    } else if used.saturating_mul(100) >= limit.saturating_mul(WARNING_THRESHOLD_PERCENT) {
        Severity::Warning
    } else {
        return;
    };

    let message = format!(
        "the kubelet's user is using {used} of {limit} inotify {resource}. At the limit, the \
         kubelet cannot watch for plugins, and logs \"no space left on device\" or \"too many \
         open files\""
    );
    let suggested_limit = limit.saturating_mul(RAISE_FACTOR).max(MIN_SUGGESTED_LIMIT);
    let advice = "Raise the limit on the node, and persist the setting in /etc/sysctl.d:";
    let finding = Finding::new(severity, "inotify-limit", &setting, message, advice);
    report.add(finding.with_command(format!("sysctl -w {setting}={suggested_limit}")));
}

#[cfg(test)]
mod tests {
    use super::*;

    fn severity(used: usize, limit: usize) -> Option<Severity> {
        let mut report = Report::default();
        check_usage("watches", used, Some(limit), &mut report);
        Some(report.findings.first()?.severity)
    }

    #[test]
    fn nine_tenths_of_the_limit_is_a_warning_and_all_of_it_an_error() {
        assert_eq!(severity(899, 1000), None);
        assert_eq!(severity(900, 1000), Some(Severity::Warning));
        assert_eq!(severity(999, 1000), Some(Severity::Warning));
        assert_eq!(severity(1000, 1000), Some(Severity::Error));
    }

    #[test]
    fn a_limit_that_cannot_be_read_is_skipped() {
        let mut report = Report::default();
        check_usage("watches", 1, None, &mut report);
        assert_eq!(report.skipped[0].subject, "fs.inotify.max_user_watches");
    }

    #[test]
    fn a_debug_pod_cannot_inject_text_into_the_suggested_command() {
        let parse = |resource: &str| {
            serde_json::from_value::<InotifyUsage>(
                serde_json::json!({"resource": resource, "used": 1}),
            )
        };
        assert!(parse("watches").is_ok());
        assert!(parse("watches=1; true #").is_err());
    }
}
