//! Formats the report of `nodeplug check` as JUnit XML, with one test suite per plugin.

use std::io::Write;
use std::path::Path;

use nodeplug_check::{Case, Report, Verdict};
use nodeplug_util::disk;
use quick_junit::{NonSuccessKind, TestCase, TestCaseStatus, TestSuite};

use super::render::render_observation;
use crate::terminal::exit::InconclusiveError;

pub(super) fn to_xml(report: &Report) -> anyhow::Result<String> {
    let mut junit = quick_junit::Report::new("nodeplug check");
    let plugins = report.plugins().iter().map(Some);

    for plugin in [None].into_iter().chain(plugins) {
        let name = plugin.map_or("the command", |plugin| plugin.name());
        let mut suite = TestSuite::new(name);
        suite.add_property(("kubelets", report.kubelets()));
        for case in report.cases().iter().filter(|case| case.plugin() == plugin) {
            let mut test = TestCase::new(case.name(), junit_status(case));
            test.set_classname(name)
                .set_system_out(render_observation(case));
            if case.fails_check() && !report.output().is_empty() {
                test.set_system_err(report.output().join("\n"));
            }
            suite.add_test_case(test);
        }
        if !suite.test_cases.is_empty() {
            junit.add_test_suite(suite);
        }
    }
    Ok(junit.to_string()?)
}

/// Maps a verdict to a JUnit status. JUnit has no warnings, so a case that did not pass but does
/// not fail the check is reported as skipped.
fn junit_status(case: &Case) -> TestCaseStatus {
    let mut status = match case.verdict() {
        Verdict::Pass => return TestCaseStatus::success(),
        _ if case.fails_check() => TestCaseStatus::non_success(NonSuccessKind::Failure),
        _ => TestCaseStatus::skipped(),
    };
    status.set_type(format!("{:?}", case.verdict()).to_lowercase());
    status
        .set_message(render_observation(case))
        .set_description(case.why());
    status
}

#[expect(clippy::disallowed_methods, reason = "the call runs on a disk thread")]
pub(super) async fn write(file: &Path, xml: String) -> anyhow::Result<()> {
    let owned_path = file.to_owned();
    let write = move || disk::create_file(&owned_path)?.write_all(xml.as_bytes());
    let written = disk::run(file, write).await;
    written.flatten().map_err(|error| {
        let file = file.display();
        InconclusiveError(format!("cannot write the JUnit report {file}: {error}")).into()
    })
}
