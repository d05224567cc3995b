//! Unit tests of the state machine, and a property test that its invariants survive any crash.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use rustix::io::Errno;

use super::model_driver::Driver;
use super::simulation::{Change, Outcome, Request, Simulation};
use super::*;

const OWNERS: [&str; 2] = ["a", "b"];
const CHANGES: [Change; 3] = [
    Change::NodeId,
    Change::AttachCapability,
    Change::StageCapability,
];
const ATTACH: &str = "ControllerPublishVolume";
const DETACH: &str = "ControllerUnpublishVolume";
const STAGE: &str = "NodeStageVolume";
const UNSTAGE: &str = "NodeUnstageVolume";
const PUBLISH: &str = "NodePublishVolume";
const UNPUBLISH: &str = "NodeUnpublishVolume";

/// Returns a simulation with one created volume, whose driver attaches and stages volumes.
fn host_with_volume() -> Simulation {
    let mut simulation = Simulation::new(Driver {
        attaches: true,
        stages: true,
        ..Driver::default()
    });
    simulation.handle(Request::Create);
    simulation
}

impl Simulation {
    /// Handles a request and returns the calls that it causes. `outcomes` sets the results of the
    /// first calls, and later calls succeed.
    fn handle_and_list_calls(
        &mut self,
        request: Request,
        outcomes: &[Outcome],
    ) -> Vec<&'static str> {
        self.driver.calls.clear();
        self.outcomes = outcomes.iter().rev().copied().collect();
        self.handle(request);
        self.driver.calls.clone()
    }

    fn volume_state(&mut self) -> &mut Volume {
        self.volume.as_mut().unwrap()
    }
}

#[test]
fn a_volume_is_attached_and_staged_once_and_released_after_its_last_owner() {
    let mut host = host_with_volume();

    assert_eq!(
        host.handle_and_list_calls(Request::Mount("a"), &[]),
        [ATTACH, STAGE, PUBLISH]
    );
    assert_eq!(
        host.handle_and_list_calls(Request::Mount("b"), &[]),
        [PUBLISH]
    );
    assert_eq!(
        host.handle_and_list_calls(Request::Unmount("a"), &[]),
        [UNPUBLISH]
    );
    assert_eq!(
        host.handle_and_list_calls(Request::Unmount("b"), &[]),
        [UNPUBLISH, UNSTAGE, DETACH]
    );
}

#[test]
fn a_mount_is_saved_once_before_its_calls_and_once_after() {
    let mut host = host_with_volume();
    host.save_count = 0;

    host.handle(Request::Mount("a"));

    assert_eq!(host.save_count, 2);
}

#[test]
fn a_refused_mount_undoes_only_the_calls_that_were_sent() {
    let calls = host_with_volume()
        .handle_and_list_calls(Request::Mount("a"), &[Outcome::Succeeds, Outcome::Refused]);

    assert_eq!(calls, [ATTACH, STAGE, UNSTAGE, DETACH]);
}

#[test]
fn a_dead_staged_mount_is_unstaged_and_set_up_again() {
    let mut host = host_with_volume();
    host.handle(Request::Mount("a"));
    host.handle(Request::Mount("b"));
    host.handle(Request::KillDisk);

    let calls = host.handle_and_list_calls(Request::Mount("a"), &[]);

    assert_eq!(calls[..3], [UNPUBLISH; 3]);
    assert_eq!(calls[3..7], [UNSTAGE, ATTACH, STAGE, PUBLISH]);
    assert!(host.owners_expecting_mount.contains("a"));
    assert!(host.driver.is_working("b"));
}

#[test]
fn a_dead_mount_of_another_owner_does_not_keep_an_outdated_attachment() {
    let mut host = host_with_volume();
    host.driver.stages = false;
    host.handle(Request::Mount("a"));
    host.handle(Request::KillDisk);
    host.handle(Request::ChangeDriver(Change::NodeId));

    let calls = host.handle_and_list_calls(Request::Mount("b"), &[]);

    assert_eq!(calls[..4], [UNPUBLISH, DETACH, ATTACH, PUBLISH]);
}

/// Returns a simulation with a node-only volume that is mounted for both owners.
fn host_with_node_only_mounts() -> Simulation {
    let mut simulation = Simulation::new(Driver {
        stages: true,
        is_imported: true,
        is_node_only: true,
        ..Driver::default()
    });
    for owner in OWNERS {
        simulation.handle(Request::Mount(owner));
    }
    simulation
}

#[test]
fn a_refused_republish_undoes_nothing() {
    let mut host = host_with_node_only_mounts();

    let calls = host.handle_and_list_calls(Request::Mount("a"), &[Outcome::Refused]);

    assert_eq!(calls, [PUBLISH]);
    assert_eq!(host.volume_state().mounts["a"].phase, Phase::Published);
}

#[test]
fn a_hung_node_only_mount_whose_publish_timed_out_is_published_again() {
    let mut host = host_with_node_only_mounts();
    host.handle(Request::Unmount("a"));
    host.handle_and_list_calls(Request::Mount("a"), &[Outcome::ReplyLost]);
    host.mount_health = Some(Health::Unresponsive);

    let calls = host.handle_and_list_calls(Request::Mount("a"), &[]);

    assert_eq!(calls, [PUBLISH]);
}

#[test]
fn a_node_only_mount_whose_server_fails_is_republished_with_new_secrets() {
    let mut host = host_with_node_only_mounts();
    host.mount_health = Some(Health::Failing(Errno::IO));

    let calls = host.handle_and_list_calls(Request::Mount("a"), &[]);

    assert_eq!(calls, [PUBLISH]);
}

#[test]
fn a_hung_node_only_mount_finishes_its_unmount_before_it_is_mounted_again() {
    let mut host = host_with_node_only_mounts();
    host.handle_and_list_calls(Request::Unmount("a"), &[Outcome::ReplyLost]);
    host.mount_health = Some(Health::Unresponsive);

    let calls = host.handle_and_list_calls(Request::Mount("a"), &[]);

    assert_eq!(calls, [UNPUBLISH, PUBLISH]);
}

#[test]
fn a_repair_of_a_node_only_mount_does_not_publish_for_another_owner() {
    let mut host = host_with_node_only_mounts();
    host.handle(Request::KillDisk);

    let calls = host.handle_and_list_calls(Request::Mount("a"), &[]);

    assert_eq!(calls[..3], [UNPUBLISH; 3]);
    assert_eq!(calls[3..], [UNSTAGE, STAGE, PUBLISH]);
}

#[test]
fn a_driver_that_starts_to_stage_during_a_mount_receives_the_stage_call() {
    let mut host = host_with_volume();
    host.driver.stages = false;

    let calls = host.handle_and_list_calls(
        Request::Mount("a"),
        &[Outcome::SucceedsThen(Change::StageCapability)],
    );

    assert_eq!(calls, [ATTACH, STAGE, PUBLISH]);
}

#[test]
fn a_teardown_that_could_not_be_saved_is_saved_once_there_is_space() {
    let mut host = host_with_volume();
    host.handle(Request::Mount("a"));
    host.handle(Request::SetDiskFull(true));
    host.handle(Request::Unmount("a"));
    assert!(host.driver.is_idle());

    host.handle(Request::SetDiskFull(false));
    host.handle(Request::Retry);

    host.handle(Request::Reboot);
    assert!(!host.volume_state().is_on_node());
}

#[test]
fn an_uncertain_call_is_retried_until_the_driver_is_available() {
    let mut host = host_with_volume();
    host.handle_and_list_calls(
        Request::Mount("a"),
        &[Outcome::Succeeds, Outcome::ReplyLost],
    );

    assert_eq!(
        host.handle_and_list_calls(Request::Retry, &[Outcome::DriverAbsent]),
        [STAGE]
    );
    assert_eq!(
        host.handle_and_list_calls(Request::Retry, &[]),
        [STAGE, PUBLISH]
    );
}

#[test]
fn a_repair_that_fails_removes_nothing() {
    let mut host = host_with_volume();
    host.handle(Request::Mount("a"));

    assert_eq!(
        host.handle_and_list_calls(Request::Repair("a"), &[Outcome::Succeeds, Outcome::Refused]),
        [UNPUBLISH, ATTACH]
    );
    assert_eq!(host.handle_and_list_calls(Request::Retry, &[]), [""; 0]);
}

#[test]
fn after_a_reboot_the_volume_is_staged_again_for_a_new_owner() {
    let mut host = host_with_volume();
    host.handle(Request::Mount("a"));
    host.handle(Request::Reboot);

    assert_eq!(
        host.handle_and_list_calls(Request::Mount("b"), &[]),
        [ATTACH, STAGE, PUBLISH]
    );
}

#[test]
fn a_volume_whose_deletion_is_refused_can_be_used_again() {
    let mut host = host_with_volume();
    host.handle_and_list_calls(Request::Remove, &[Outcome::Refused]);

    host.handle(Request::Mount("a"));

    assert!(host.owners_expecting_mount.contains("a"));
}

#[test]
fn a_refused_expansion_keeps_the_pending_node_expansion() {
    let mut host = host_with_volume();
    host.handle(Request::Expand);

    host.handle_and_list_calls(Request::Expand, &[Outcome::Refused]);

    assert_eq!(
        host.volume_state().expansion,
        Some(ExpansionState::pending_on_node(1))
    );
}

#[test]
fn a_size_that_the_driver_has_rounded_up_can_be_requested_again() {
    let mut host = host_with_volume();
    let volume = host.volume_state();
    volume
        .begin_expand(1500, ExpansionService::Controller)
        .unwrap();
    volume.on_reply(Reply::Expanded(crate::csi::Expansion {
        capacity: Some(2000),
        needs_node_expansion: false,
    }));

    assert_eq!(
        volume.begin_expand(1500, ExpansionService::Controller),
        Ok(())
    );
    assert_eq!(volume.expansion, None);
    assert_eq!(
        volume.begin_expand(1499, ExpansionService::Controller),
        Err(StateError::CannotShrink(2000))
    );
}

#[test]
fn a_shared_mount_is_unmounted_when_its_last_reference_is_removed() {
    let mut host = host_with_volume();
    host.handle(Request::Mount("a"));
    let volume = host.volume_state();
    for (user, counts_each) in [
        ("each", true),
        ("each", true),
        ("once", false),
        ("once", false),
    ] {
        volume.add_user("a", user, counts_each);
    }

    for user in ["stranger", "once", "each"] {
        volume.remove_user("a", user);
        assert_eq!(volume.mounts["a"].phase, Phase::Published, "after {user}");
    }
    volume.remove_user("a", "each");

    assert_eq!(volume.mounts["a"].phase, Phase::Unpublishing);
}

#[test]
fn a_reboot_removes_every_user() {
    let mut host = host_with_volume();
    host.handle(Request::Mount("a"));
    let volume = host.volume_state();
    volume.add_user("a", "container", true);

    volume.on_reboot();
    volume.drop_unused_mounts();

    assert_eq!(volume.unfinished_goals(), [Goal::Unmount("a".into())]);
}

#[derive(Debug, Clone)]
struct History {
    attaches: bool,
    stages: bool,
    is_imported: bool,
    is_node_only: bool,
    requests: Vec<Request>,
    outcomes: Vec<Outcome>,
    /// The number of crash points between the first crash and the second.
    second_crash: usize,
}

fn histories() -> impl Strategy<Value = History> {
    let request = prop_oneof![
        2 => Just(Request::Create),
        5 => select(&OWNERS[..]).prop_map(Request::Mount),
        4 => select(&OWNERS[..]).prop_map(Request::Unmount),
        2 => select(&OWNERS[..]).prop_map(Request::Repair),
        3 => Just(Request::Retry),
        3 => select(&[Request::Expand, Request::Remove, Request::Reboot][..]),
        2 => select(&CHANGES[..]).prop_map(Request::ChangeDriver),
        2 => any::<bool>().prop_map(Request::SetDiskFull),
        4 => select(&[Request::KillDisk, Request::BackUp, Request::Restore][..]),
    ];
    let failures = [
        Outcome::Refused,
        Outcome::RefusedAfterEffect,
        Outcome::DriverAbsent,
        Outcome::RequestLost,
        Outcome::ReplyLost,
    ];
    let outcome = prop_oneof![
        9 => Just(Outcome::Succeeds),
        3 => select(failures.to_vec()),
        1 => select(&CHANGES[..]).prop_map(Outcome::SucceedsThen),
    ];

    let parts = (
        any::<[bool; 4]>(),
        vec(request, 1..16),
        vec(outcome, 0..24),
        1..30_usize,
    );
    parts.prop_map(
        |([attaches, stages, is_imported, is_node_only], requests, outcomes, second_crash)| {
            History {
                attaches: attaches && !(is_imported && is_node_only),
                stages,
                is_imported,
                is_node_only: is_imported && is_node_only,
                requests,
                outcomes,
                second_crash,
            }
        },
    )
}

/// Runs a history, removes the volume, and asserts that nothing has leaked. Returns the number of
/// points at which the host could have crashed.
fn run_and_assert_invariants(history: &History, crash_at: Option<usize>) -> usize {
    let mut host = Simulation::new(Driver {
        attaches: history.attaches,
        stages: history.stages,
        is_imported: history.is_imported,
        is_node_only: history.is_node_only,
        ..Driver::default()
    });
    if history.is_imported {
        host.driver.volumes.insert("theirs".into());
    }
    host.outcomes = history.outcomes.clone();
    if let Some(point) = crash_at {
        host.crash_at = [point, point + history.second_crash].into();
    }
    host.handle(Request::Create);
    host.handle(Request::BackUp);
    for &request in &history.requests {
        host.handle(request);
    }
    let crash_points = host.crash_point_count;

    // From here on nothing fails, and the host only runs its own retries.
    host.outcomes.clear();
    host.crash_at.clear();
    host.handle(Request::SetDiskFull(false));
    // Retry twice, because a node expansion may need a mount that the first retry completes.
    host.handle(Request::Retry);
    host.handle(Request::Retry);
    if let Some(volume) = &host.volume {
        assert_eq!(volume.unfinished_goals(), []);
        assert!(
            host.driver
                .targets
                .iter()
                .all(|owner| volume.mounts.contains_key(owner))
        );
        assert!(!volume.mounts.is_empty() || host.driver.is_idle());
    }

    for owner in OWNERS {
        host.handle(Request::Unmount(owner));
    }
    host.handle(Request::Remove);
    let driver = &host.driver;
    assert_eq!(host.record, None);
    assert!(driver.is_idle());
    assert_eq!(driver.volumes.len(), usize::from(history.is_imported));
    crash_points
}

proptest! {
    #![proptest_config(Config {
        cases: 400,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_crash_at_any_step_leaks_nothing_and_puts_no_call_out_of_order(history in histories()) {
        for point in 1..=run_and_assert_invariants(&history, None) {
            run_and_assert_invariants(&history, Some(point));
        }
    }
}
