//! The cases that take a real volume through a CSI driver. One [`Trial`] serves them all.

mod driver;
mod settings;
mod test_volume;

use std::fs;
use std::io::{self, ErrorKind, Write};
use std::path::{Path, PathBuf};

use nodeplug::csi::Secrets;
use nodeplug::volume::places::Content;
use nodeplug_wire::proto::registration::CSI_PLUGIN;
use nodeplug_wire::{disk, is_listening};
use rustix::fs::StatVfsMountFlags;
pub use settings::Volumes;
use test_volume::Outcome;
pub(crate) use test_volume::Trial;

use super::disruption::{Stop, restore};
use crate::check::harness::Harness;
use crate::check::kubelet::{Identity, Server};
use crate::check::observation::{Definition, Observation};
use crate::check::report::{Report, Verdict};
use crate::error::Step;

pub(super) const LIFECYCLE: Definition = Definition {
    name: "volume-lifecycle",
    why: "Kubernetes makes each call that the driver's capabilities promise. If it lacks a \
          setting, give --parameter, --attribute or --secrets-file.",
};

pub(super) const REPEAT: Definition = Definition {
    name: "volume-repeat",
    why: "After a timeout or a restart, Kubernetes repeats a call until it succeeds.",
};

pub(super) const DATA: Definition = Definition {
    name: "volume-data",
    why: "A pod that is made anew gets a new target, and expects its data there.",
};

pub(super) const READ_ONLY: Definition = Definition {
    name: "volume-read-only",
    why: "CSI requires it, and not every caller guards the target itself.",
};

pub(super) const KILL: Definition = Definition {
    name: "volume-kill",
    why: "A driver restarts under its mounts at each update, and a pod ends only once its volumes \
          are unpublished.",
};

pub(super) const CLEANUP: Definition = Definition {
    name: "volume-cleanup",
    why: "The kubelet cannot remove a pod's directory while anything is left in it.",
};

const CASES: [Definition; 6] = [LIFECYCLE, REPEAT, DATA, READ_ONLY, KILL, CLEANUP];
const DATA_TEXT: &[u8] = b"Written by nodeplug check. It may be deleted.\n";

/// What has been seen for each of [`CASES`], by its name.
type Seen = Vec<(&'static str, Observation)>;

/// Tries a volume on each CSI driver. `slot` holds the trial for as long as there is one.
pub(super) async fn run(
    harness: &mut Harness,
    settings: &Volumes,
    slot: &mut Option<Trial>,
    report: &mut Report,
) -> Result<(), Step> {
    if !CASES.iter().any(|&case| report.includes(case)) {
        return Ok(());
    }
    // A survivor is reported by the cases that it spoils.
    if let Err(Stop::Error(step)) = restore(harness).await {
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
        let seen = "volumes were asked for, and no CSI driver is registered";
        report.record_for_command(LIFECYCLE, Observation::fail(seen));
    }

    for (identity, endpoint) in drivers {
        let root = harness.kubelet.root().dir();
        let seen =
            match Trial::begin(settings, &identity.name, &endpoint, root, harness.timeout).await {
                Ok(trial) => judge(harness, slot.insert(trial), report).await?,
                Err(reason) => vec![(LIFECYCLE.name, Observation::fail(reason))],
            };
        *slot = None;
        record(&identity, seen, report);
    }
    Ok(())
}

fn record(identity: &Identity, seen: Seen, report: &mut Report) {
    for case in CASES {
        let of_case = seen.iter().filter(|(name, _)| *name == case.name);
        let worst = Observation::worst(of_case.map(|(_, observation)| observation.clone()));
        let unreached = || Observation::skip("the volume did not get that far");
        report.record(identity, case, worst.unwrap_or_else(unreached));
    }
}

async fn judge(harness: &mut Harness, trial: &mut Trial, report: &Report) -> Result<Seen, Step> {
    if let Some(reason) = trial.reason_not_to_start() {
        return Ok(vec![(LIFECYCLE.name, Observation::fail(reason))]);
    }

    let mut seen = Seen::new();
    let used = use_volume(trial, report, &mut seen).await;
    match &used {
        Ok(()) if report.includes(KILL) => seen.push((KILL.name, kill(harness, trial).await?)),
        Ok(()) => {}
        Err(reason) => seen.push((LIFECYCLE.name, Observation::fail(reason))),
    }

    // A driver that has crashed is needed to undo what it has done.
    let undone = match revive(harness, trial).await? {
        Ok(()) => trial.undo().await,
        Err(reason) => Err(reason),
    };
    let calls = trial.calls.join(", ");
    seen.push((
        LIFECYCLE.name,
        match &undone {
            Ok(()) => Observation::pass(calls),
            Err(reason) => Observation::fail(reason),
        },
    ));

    let repeats = trial.failed_repeats.iter();
    seen.extend(repeats.map(|reason| {
        (
            REPEAT.name,
            Observation::fail(format!("on a repeat, {reason}")),
        )
    }));
    if let Some(remains) = trial.remains() {
        // Most drivers that refuse to create a volume have created nothing.
        let verdict = if trial.has_volume() {
            Verdict::Fail
        } else {
            Verdict::Warn
        };
        seen.push((CLEANUP.name, Observation::new(verdict, remains)));
    }
    seen.extend(
        trial
            .leftovers
            .iter()
            .map(|leftover| (CLEANUP.name, leftover.clone())),
    );
    if used.is_ok() && undone.is_ok() {
        seen.push((REPEAT.name, Observation::pass("each call succeeds twice")));
        seen.push((CLEANUP.name, Observation::pass("no mount or file is left")));
    }
    Ok(seen)
}

/// Publishes the volume at one target after another. An error is one of the lifecycle.
async fn use_volume(trial: &mut Trial, report: &Report, seen: &mut Seen) -> Outcome {
    trial.set_up().await?;
    let (first, content) = trial.publish(false).await?;
    trial.use_capabilities(&first).await?;

    let problem = write_first(trial, &first, content).await;
    trial.unpublish().await?;
    if let Some(problem) = problem {
        seen.push((DATA.name, problem));
        let reason = "where no write succeeds, one that fails shows nothing";
        seen.push((READ_ONLY.name, Observation::skip(reason)));
        return Ok(());
    }

    let (second, _) = trial.publish(false).await?;
    seen.push((
        DATA.name,
        match read(trial.file_in(&second)).await {
            Ok(()) => Observation::pass("a file is there at a second target"),
            Err(error) => Observation::fail(format!(
                "at a second target, the file that was written gives: {error}"
            )),
        },
    ));
    trial.unpublish().await?;

    if report.includes(READ_ONLY) {
        seen.push((READ_ONLY.name, read_only(trial).await));
        trial.unpublish().await?;
    }
    Ok(())
}

/// Says what has kept the file from being written.
async fn write_first(trial: &mut Trial, target: &Path, content: Content) -> Option<Observation> {
    if content == Content::Files {
        let seen = "the driver writes files to the target, and mounts nothing that could keep data";
        return Some(Observation::warn(seen));
    }
    trial.may_have_file = true;
    let error = write(trial.file_in(target)).await.err()?;
    let is_root = rustix::process::geteuid().is_root();
    Some(if error.kind() == ErrorKind::PermissionDenied && !is_root {
        Observation::skip(format!("cannot write to it: {error}; run as root"))
    } else {
        Observation::fail(format!("cannot write to it: {error}"))
    })
}

async fn read_only(trial: &mut Trial) -> Observation {
    let target = match trial.publish(true).await {
        Ok((target, _)) => target,
        Err(reason) => return Observation::fail(reason),
    };
    match write(trial.file_in(&target)).await {
        Ok(()) if is_read_only_for_driver(&trial.endpoint, &target).await => Observation::pass(
            "it is read-only in the driver's container, and the kubelet does the same for a pod",
        ),
        Ok(()) => Observation::fail("a read-only target can be written to"),
        Err(error) if disk::is_hang(&error) => Observation::fail(error),
        Err(error) => Observation::pass(format!("a write gives: {error}")),
    }
}

/// A mount is mostly made read-only by a remount, which does not propagate out of a container.
async fn is_read_only_for_driver(endpoint: &Path, target: &Path) -> bool {
    let Some(pid) = Server::at(endpoint).await.and_then(|server| server.pid) else {
        return false;
    };
    let inside = format!("/proc/{}/root{}", pid.as_raw_nonzero(), target.display());
    let stats = disk::run(target, move || rustix::fs::statvfs(inside)).await;
    matches!(stats, Ok(Ok(stats)) if stats.f_flag.contains(StatVfsMountFlags::RDONLY))
}

async fn kill(harness: &mut Harness, trial: &mut Trial) -> Result<Observation, Step> {
    let target = match trial.publish(false).await {
        Ok((target, _)) => target,
        Err(reason) => return Ok(Observation::fail(reason)),
    };
    let was_readable = read(trial.file_in(&target)).await.is_ok();

    if let Err(survivor) = harness.kill_plugin().await {
        return Ok(Observation::skip(survivor));
    }
    if let Err(reason) = revive(harness, trial).await? {
        return Ok(Observation::fail(format!("after kill -9, {reason}")));
    }

    let still_readable = read(trial.file_in(&target)).await;
    Ok(match (trial.unpublish().await, still_readable) {
        (Err(reason), _) => Observation::fail(format!("after kill -9, {reason}")),
        (Ok(()), Err(error)) if was_readable => {
            Observation::warn(format!("the mount dies with the driver: {error}"))
        }
        (Ok(()), _) => Observation::pass("a new process unpublishes the volume"),
    })
}

/// Starts the driver again if it is down, and connects the trial to it.
async fn revive(harness: &mut Harness, trial: &mut Trial) -> Result<Outcome, Step> {
    Ok(match restore(harness).await {
        Ok(()) => trial.reconnect(harness.timeout).await,
        Err(Stop::OutOfReach(_)) if is_listening(&trial.endpoint) => Ok(()),
        Err(Stop::OutOfReach(survivor)) => Err(survivor.to_string()),
        Err(Stop::Error(step)) => return Err(step),
    })
}

impl Trial {
    /// Undoes a trial that was interrupted, and says what is left.
    pub(crate) async fn abandon(mut self, harness: &mut Harness) -> Option<String> {
        // The interrupt may have come while the driver was down.
        let revived = revive(harness, &mut self).await;
        let mut result = revived.unwrap_or_else(|error| Err(error.to_string()));
        if result.is_ok() {
            result = self.undo().await;
        }
        let (remains, reason) = (self.remains()?, result.err().unwrap_or_default());
        Some(format!("{remains}: {reason}"))
    }
}

async fn write(file: PathBuf) -> io::Result<()> {
    on_volume(&file.clone(), move || {
        let mut file = disk::create_file(&file)?;
        file.write_all(DATA_TEXT)?;
        file.sync_all()
    })
    .await
}

async fn read(file: PathBuf) -> io::Result<()> {
    on_volume(&file.clone(), move || {
        if fs::read(file)? != DATA_TEXT {
            return Err(io::Error::other("other data"));
        }
        Ok(())
    })
    .await
}

async fn on_volume(
    file: &Path,
    call: impl FnOnce() -> io::Result<()> + Send + 'static,
) -> io::Result<()> {
    /// A volume on a network may be slow, but one that hangs must not hold the check.
    const DEADLINE: std::time::Duration = std::time::Duration::from_secs(30);
    disk::run_within(DEADLINE, file, call).await?
}
