//! The cases that test a CSI driver with a real volume. They all share one [`TestVolume`].

mod driver;
mod settings;
mod test_volume;

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use nodeplug::csi::Secrets;
use nodeplug_util::disk;
use nodeplug_util::disk::mount_point::Content;
use nodeplug_wire::is_listening;
use nodeplug_wire::proto::registration::CSI_PLUGIN;
use rustix::fs::StatVfsMountFlags;
pub use settings::Volumes;
use test_volume::StepResult;
pub(crate) use test_volume::TestVolume;

use super::disruption::{Abort, ensure_registered};
use crate::error::FailedStep;
use crate::harness::Harness;
use crate::kubelet::{Identity, Server};
use crate::observation::{CaseDefinition, Observation};
use crate::report::{Report, Verdict};

pub(super) const LIFECYCLE: CaseDefinition = CaseDefinition {
    name: "volume-lifecycle",
    why: "Kubernetes makes each call that the driver's capabilities advertise. If the driver \
          needs a setting, pass --parameter, --attribute or --secrets-file.",
};

pub(super) const REPEAT: CaseDefinition = CaseDefinition {
    name: "volume-repeat",
    why: "After a timeout or a restart, Kubernetes repeats a call until it succeeds.",
};

pub(super) const DATA: CaseDefinition = CaseDefinition {
    name: "volume-data",
    why: "A recreated pod gets a new target path, and expects its data there.",
};

pub(super) const READ_ONLY: CaseDefinition = CaseDefinition {
    name: "volume-read-only",
    why: "CSI requires the driver to enforce read-only, and not every caller enforces it \
          separately.",
};

pub(super) const KILL: CaseDefinition = CaseDefinition {
    name: "volume-kill",
    why: "Each update of the driver restarts it while volumes are mounted, and a pod cannot \
          terminate until its volumes are unpublished.",
};

pub(super) const CLEANUP: CaseDefinition = CaseDefinition {
    name: "volume-cleanup",
    why: "The kubelet cannot remove a pod's directory while anything is left in it.",
};

const CASES: [CaseDefinition; 6] = [LIFECYCLE, REPEAT, DATA, READ_ONLY, KILL, CLEANUP];
const TEST_FILE_CONTENTS: &[u8] = b"Written by nodeplug check. It may be deleted.\n";

/// Observations paired with the name of their case, which is one of [`CASES`].
type CaseObservations = Vec<(&'static str, Observation)>;

/// Tests a volume on each CSI driver. The current test volume is stored in `pending_cleanup`, so
/// that it can be cleaned up after an interrupt.
pub(super) async fn run(
    harness: &mut Harness,
    settings: &Volumes,
    pending_cleanup: &mut Option<TestVolume>,
    report: &mut Report,
) -> Result<(), FailedStep> {
    if !CASES.iter().any(|&case| report.is_selected(case)) {
        return Ok(());
    }
    // Ignore `Abort::SurvivingProcess` here. Each case that the surviving process affects reports
    // the problem itself.
    if let Err(Abort::Error(step)) = ensure_registered(harness).await {
        return Err(step);
    }
    harness.may_print_secrets = settings.secrets != Secrets::none();

    let drivers = harness
        .registered
        .iter()
        .filter(|(plugin, _)| plugin.plugin_type == CSI_PLUGIN);
    let drivers: Vec<_> = drivers
        .map(|(identity, plugin)| (identity.clone(), plugin.endpoint().to_owned()))
        .collect();
    if drivers.is_empty() {
        let seen = "volume tests were requested, but no CSI driver is registered";
        report.record_for_command(LIFECYCLE, Observation::fail(seen));
    }

    for (identity, endpoint) in drivers {
        let root = harness.kubelet.root().dir();
        let observations =
            match TestVolume::connect(settings, &identity.name, &endpoint, root, harness.timeout)
                .await
            {
                Ok(test_volume) => {
                    test_volume.ensure_unused()?;
                    run_volume_cases(harness, pending_cleanup.insert(test_volume), report).await?
                }
                Err(reason) => vec![(LIFECYCLE.name, Observation::fail(reason))],
            };
        *pending_cleanup = None;
        record(&identity, observations, report);
    }
    Ok(())
}

fn record(identity: &Identity, observations: CaseObservations, report: &mut Report) {
    for case in CASES {
        let matching = observations.iter().filter(|(name, _)| *name == case.name);
        let worst = Observation::worst(matching.map(|(_, observation)| observation.clone()));
        let not_reached = || Observation::skip("an earlier volume step failed");
        report.record(identity, case, worst.unwrap_or_else(not_reached));
    }
}

async fn run_volume_cases(
    harness: &mut Harness,
    test_volume: &mut TestVolume,
    report: &Report,
) -> Result<CaseObservations, FailedStep> {
    if !test_volume.can_start() {
        let reason = "the driver cannot create volumes; pass an existing volume with --handle";
        return Ok(vec![(LIFECYCLE.name, Observation::fail(reason))]);
    }

    let mut observations = CaseObservations::new();
    let use_result = publish_and_check_data(test_volume, report, &mut observations).await;
    match &use_result {
        Ok(()) if report.is_selected(KILL) => {
            observations.push((KILL.name, check_kill(harness, test_volume).await?));
        }
        Ok(()) => {}
        Err(reason) => observations.push((LIFECYCLE.name, Observation::fail(reason))),
    }

    // If the driver has crashed, restart it, because the cleanup needs it.
    let teardown_result = match restart_if_down(harness, test_volume).await? {
        Ok(()) => test_volume.tear_down().await,
        Err(reason) => Err(reason),
    };
    let calls = test_volume.successful_methods.join(", ");
    observations.push((
        LIFECYCLE.name,
        match &teardown_result {
            Ok(()) => Observation::pass(calls),
            Err(reason) => Observation::fail(reason),
        },
    ));

    let repeats = test_volume.failed_repeats.iter();
    observations.extend(repeats.map(|reason| {
        (
            REPEAT.name,
            Observation::fail(format!("when the call was repeated, {reason}")),
        )
    }));
    if let Some(remaining_state) = test_volume.describe_remaining_state() {
        // Without a volume, the only possible leftover comes from a failed `CreateVolume`. That is
        // only a warning, because most drivers create nothing when that call fails.
        let verdict = if test_volume.has_volume() {
            Verdict::Fail
        } else {
            Verdict::Warn
        };
        observations.push((CLEANUP.name, Observation::new(verdict, remaining_state)));
    }
    observations.extend(
        test_volume
            .leftovers
            .iter()
            .map(|leftover| (CLEANUP.name, leftover.clone())),
    );
    if use_result.is_ok() && teardown_result.is_ok() {
        observations.push((REPEAT.name, Observation::pass("each call succeeds twice")));
        observations.push((CLEANUP.name, Observation::pass("no mount or file is left")));
    }
    Ok(observations)
}

/// Sets the volume up, publishes it at several target paths one after another, and tests its data.
/// A returned error fails the `volume-lifecycle` case.
async fn publish_and_check_data(
    test_volume: &mut TestVolume,
    report: &Report,
    observations: &mut CaseObservations,
) -> StepResult {
    test_volume.set_up().await?;
    let (first_target, content) = test_volume.publish(false).await?;
    test_volume.call_optional_methods(&first_target).await?;

    let problem = write_test_file(test_volume, &first_target, content).await;
    test_volume.unpublish().await?;
    if let Some(problem) = problem {
        observations.push((DATA.name, problem));
        let reason = "the first write did not succeed, so a failed write would prove nothing";
        observations.push((READ_ONLY.name, Observation::skip(reason)));
        return Ok(());
    }

    let (second_target, _) = test_volume.publish(false).await?;
    observations.push((
        DATA.name,
        match verify_test_contents(test_volume.test_file_path(&second_target)).await {
            Ok(()) => Observation::pass("the test file is readable at a second target"),
            Err(error) => Observation::fail(format!(
                "cannot read the test file at a second target: {error}"
            )),
        },
    ));
    test_volume.unpublish().await?;

    if report.is_selected(READ_ONLY) {
        observations.push((READ_ONLY.name, check_read_only(test_volume).await));
        test_volume.unpublish().await?;
    }
    Ok(())
}

/// Writes the test file. Returns an observation if the file could not be written.
async fn write_test_file(
    test_volume: &mut TestVolume,
    target: &Path,
    content: Content,
) -> Option<Observation> {
    if content == Content::NonEmpty {
        let seen =
            "the driver writes files to the target, but mounts nothing that could store data";
        return Some(Observation::warn(seen));
    }
    test_volume.may_have_test_file = true;
    let error = write_test_contents(test_volume.test_file_path(target))
        .await
        .err()?;
    let is_root = rustix::process::geteuid().is_root();
    Some(if error.kind() == ErrorKind::PermissionDenied && !is_root {
        Observation::skip(format!("cannot write to the volume: {error}; run as root"))
    } else {
        Observation::fail(format!("cannot write to the volume: {error}"))
    })
}

async fn check_read_only(test_volume: &mut TestVolume) -> Observation {
    let target = match test_volume.publish(true).await {
        Ok((target, _)) => target,
        Err(reason) => return Observation::fail(reason),
    };
    match write_test_contents(test_volume.test_file_path(&target)).await {
        Ok(()) if is_read_only_for_driver(&test_volume.endpoint, &target).await => {
            Observation::pass(
                "the mount is read-only in the driver's container, and the kubelet makes it \
                 read-only for a pod",
            )
        }
        Ok(()) => Observation::fail("a read-only target can be written to"),
        Err(error) if disk::is_hang(&error) => Observation::fail(error),
        Err(error) => Observation::pass(format!("a write fails: {error}")),
    }
}

/// Returns whether `target` is read-only in the driver's mount namespace. Drivers usually make a
/// mount read-only by remounting it, and a remount does not propagate out of a container. The
/// target can therefore be writable for this process even though the driver has made it read-only.
async fn is_read_only_for_driver(endpoint: &Path, target: &Path) -> bool {
    let Some(pid) = Server::listening_on(endpoint)
        .await
        .and_then(|server| server.pid)
    else {
        return false;
    };
    let path_in_container = format!("/proc/{}/root{}", pid.as_raw_nonzero(), target.display());
    let stats = disk::run(target, move || rustix::fs::statvfs(path_in_container)).await;
    matches!(stats, Ok(Ok(stats)) if stats.f_flag.contains(StatVfsMountFlags::RDONLY))
}

async fn check_kill(
    harness: &mut Harness,
    test_volume: &mut TestVolume,
) -> Result<Observation, FailedStep> {
    let target = match test_volume.publish(false).await {
        Ok((target, _)) => target,
        Err(reason) => return Ok(Observation::fail(reason)),
    };
    let was_readable = verify_test_contents(test_volume.test_file_path(&target))
        .await
        .is_ok();

    if let Err(survivor) = harness.kill_plugin().await {
        return Ok(Observation::skip(survivor));
    }
    if let Err(reason) = restart_if_down(harness, test_volume).await? {
        return Ok(Observation::fail(format!("after kill -9, {reason}")));
    }

    let read_after_kill = verify_test_contents(test_volume.test_file_path(&target)).await;
    Ok(match (test_volume.unpublish().await, read_after_kill) {
        (Err(reason), _) => Observation::fail(format!("after kill -9, {reason}")),
        (Ok(()), Err(error)) if was_readable => Observation::warn(format!(
            "the mount stops working when the driver dies: {error}"
        )),
        (Ok(()), _) => Observation::pass("a new process unpublishes the volume"),
    })
}

/// Restarts the driver if it is down, and reconnects the test volume to it.
async fn restart_if_down(
    harness: &mut Harness,
    test_volume: &mut TestVolume,
) -> Result<StepResult, FailedStep> {
    Ok(match ensure_registered(harness).await {
        Ok(()) => test_volume.reconnect(harness.timeout).await,
        Err(Abort::SurvivingProcess(_)) if is_listening(&test_volume.endpoint) => Ok(()),
        Err(Abort::SurvivingProcess(survivor)) => Err(survivor.to_string()),
        Err(Abort::Error(step)) => return Err(step),
    })
}

impl TestVolume {
    /// Cleans up after an interrupt. Returns a description of anything that is left.
    pub(crate) async fn clean_up_after_interrupt(
        mut self,
        harness: &mut Harness,
    ) -> Option<String> {
        // The interrupt may have arrived while the driver was down.
        let restarted = restart_if_down(harness, &mut self).await;
        let mut result = restarted.unwrap_or_else(|error| Err(error.to_string()));
        if result.is_ok() {
            result = self.tear_down().await;
        }
        let (remaining_state, reason) = (
            self.describe_remaining_state()?,
            result.err().unwrap_or_default(),
        );
        Some(format!("{remaining_state}: {reason}"))
    }
}

async fn write_test_contents(file: PathBuf) -> io::Result<()> {
    run_volume_io(&file.clone(), move || {
        let mut file = disk::create_file(&file)?;
        file.write_all(TEST_FILE_CONTENTS)?;
        file.sync_all()
    })
    .await
}

async fn verify_test_contents(file: PathBuf) -> io::Result<()> {
    run_volume_io(&file.clone(), move || {
        if fs::read(file)? != TEST_FILE_CONTENTS {
            return Err(io::Error::other(
                "the contents differ from what was written",
            ));
        }
        Ok(())
    })
    .await
}

async fn run_volume_io(
    file: &Path,
    call: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    /// Long enough for a slow network volume, while still keeping a hung mount from blocking the
    /// check.
    const DEADLINE: std::time::Duration = std::time::Duration::from_secs(30);
    disk::run_within(DEADLINE, file, call).await?
}
