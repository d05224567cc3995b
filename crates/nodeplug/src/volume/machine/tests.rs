//! The machine's rules, and that no crash breaks them.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};

use super::model_driver::Driver;
use super::simulation::{Change, Fate, Request, Simulation};
use super::*;

const OWNERS: [&str; 2] = ["a", "b"];
const CHANGES: [Change; 3] = [Change::NodeId, Change::Attaching, Change::Staging];
const ATTACH: &str = "ControllerPublishVolume";
const DETACH: &str = "ControllerUnpublishVolume";
const STAGE: &str = "NodeStageVolume";
const UNSTAGE: &str = "NodeUnstageVolume";
const PUBLISH: &str = "NodePublishVolume";
const UNPUBLISH: &str = "NodeUnpublishVolume";

/// A volume that has been created by a driver which attaches and stages.
fn created() -> Simulation {
    let mut simulation = Simulation::new(Driver {
        attaches: true,
        stages: true,
        ..Driver::default()
    });
    simulation.handle(Request::Create);
    simulation
}

impl Simulation {
    /// The calls that a request leads to, when the first of them have these fates.
    fn calls_of(&mut self, request: Request, fates: &[Fate]) -> Vec<&'static str> {
        self.driver.calls.clear();
        self.fates = fates.iter().rev().copied().collect();
        self.handle(request);
        self.driver.calls.clone()
    }

    fn machine(&mut self) -> &mut Volume {
        self.volume.as_mut().unwrap()
    }
}

#[test]
fn a_volume_is_attached_and_staged_once_and_released_after_its_last_owner() {
    let mut host = created();

    assert_eq!(
        host.calls_of(Request::Mount("a"), &[]),
        [ATTACH, STAGE, PUBLISH]
    );
    assert_eq!(host.calls_of(Request::Mount("b"), &[]), [PUBLISH]);
    assert_eq!(host.calls_of(Request::Unmount("a"), &[]), [UNPUBLISH]);
    assert_eq!(
        host.calls_of(Request::Unmount("b"), &[]),
        [UNPUBLISH, UNSTAGE, DETACH]
    );
}

#[test]
fn a_mount_is_saved_once_before_its_calls_and_once_after() {
    let mut host = created();
    host.saves = 0;

    host.handle(Request::Mount("a"));

    assert_eq!(host.saves, 2);
}

#[test]
fn a_refusal_undoes_every_call_that_was_sent_and_no_other() {
    let calls = created().calls_of(Request::Mount("a"), &[Fate::Succeeds, Fate::Refused]);

    assert_eq!(calls, [ATTACH, STAGE, UNSTAGE, DETACH]);
}

#[test]
fn a_dead_staging_is_repaired_from_the_bottom_up() {
    let mut host = created();
    host.handle(Request::Mount("a"));
    host.handle(Request::Mount("b"));
    host.handle(Request::KillDisk);

    let calls = host.calls_of(Request::Mount("a"), &[]);

    assert_eq!(calls[calls.len() - 4..], [UNSTAGE, ATTACH, STAGE, PUBLISH]);
    assert!(host.promised.contains("a"));
}

#[test]
fn a_driver_that_starts_to_stage_in_the_middle_of_a_mount_gets_that_call() {
    let mut host = created();
    host.driver.stages = false;

    let calls = host.calls_of(Request::Mount("a"), &[Fate::SucceedsThen(Change::Staging)]);

    assert_eq!(calls, [ATTACH, STAGE, PUBLISH]);
}

#[test]
fn a_teardown_that_could_not_be_saved_is_saved_once_there_is_space() {
    let mut host = created();
    host.handle(Request::Mount("a"));
    host.handle(Request::SetDiskFull(true));
    host.handle(Request::Unmount("a"));
    assert!(host.driver.is_idle());

    host.handle(Request::SetDiskFull(false));
    host.handle(Request::Retry);

    host.handle(Request::Reboot);
    assert!(!host.machine().is_on_node());
}

#[test]
fn an_uncertain_call_is_repeated_and_waits_for_its_driver() {
    let mut host = created();
    host.calls_of(Request::Mount("a"), &[Fate::Succeeds, Fate::ReplyLost]);

    assert_eq!(
        host.calls_of(Request::Retry, &[Fate::DriverAbsent]),
        [STAGE]
    );
    assert_eq!(host.calls_of(Request::Retry, &[]), [STAGE, PUBLISH]);
}

#[test]
fn a_repair_that_fails_removes_nothing() {
    let mut host = created();
    host.handle(Request::Mount("a"));

    assert_eq!(
        host.calls_of(Request::Repair("a"), &[Fate::Succeeds, Fate::Refused]),
        [UNPUBLISH, ATTACH]
    );
    assert_eq!(host.calls_of(Request::Retry, &[]), [""; 0]);
}

#[test]
fn after_a_reboot_a_new_owner_has_the_volume_staged_again() {
    let mut host = created();
    host.handle(Request::Mount("a"));
    host.handle(Request::Reboot);

    assert_eq!(
        host.calls_of(Request::Mount("b"), &[]),
        [ATTACH, STAGE, PUBLISH]
    );
}

#[test]
fn a_volume_whose_deletion_is_refused_can_be_used_again() {
    let mut host = created();
    host.calls_of(Request::Remove, &[Fate::Refused]);

    host.handle(Request::Mount("a"));

    assert!(host.promised.contains("a"));
}

#[test]
fn an_expansion_that_is_refused_leaves_the_nodes_part_of_the_one_before() {
    let mut host = created();
    host.handle(Request::Expand);

    host.calls_of(Request::Expand, &[Fate::Refused]);

    assert_eq!(host.machine().expansion, Some(Expanding::owed_on_node(1)));
}

#[test]
fn a_size_that_the_driver_has_rounded_up_may_be_asked_for_again() {
    let mut host = created();
    let volume = host.machine();
    volume.begin_expand(1500, Side::Controller).unwrap();
    volume.on_reply(Reply::Expanded(crate::csi::Expansion {
        capacity: Some(2000),
        needs_node: false,
    }));

    assert_eq!(volume.begin_expand(1500, Side::Controller), Ok(()));
    assert_eq!(volume.expansion, None);
    assert_eq!(
        volume.begin_expand(1499, Side::Controller),
        Err(Refusal::Larger(2000))
    );
}

#[test]
fn a_shared_mount_goes_with_the_last_use_of_its_last_user() {
    let mut host = created();
    host.handle(Request::Mount("a"));
    let volume = host.machine();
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
fn a_reboot_ends_every_user() {
    let mut host = created();
    host.handle(Request::Mount("a"));
    let volume = host.machine();
    volume.add_user("a", "container", true);

    volume.on_reboot();
    volume.drop_unused_mounts();

    assert_eq!(volume.unfinished(), [Goal::Unmount("a".into())]);
}

#[derive(Debug, Clone)]
struct History {
    attaches: bool,
    stages: bool,
    is_imported: bool,
    requests: Vec<Request>,
    fates: Vec<Fate>,
    /// How long after the first crash a second one comes.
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
        Fate::Refused,
        Fate::RefusedAfterEffect,
        Fate::DriverAbsent,
        Fate::RequestLost,
        Fate::ReplyLost,
    ];
    let fate = prop_oneof![
9 => Just(Fate::Succeeds), 3 => select(failures.to_vec()), 1 => select(&CHANGES[..]).prop_map(Fate::SucceedsThen)];

    let parts = (
        any::<[bool; 3]>(),
        vec(request, 1..16),
        vec(fate, 0..24),
        1..30_usize,
    );
    parts.prop_map(
        |([attaches, stages, is_imported], requests, fates, second_crash)| History {
            attaches,
            stages,
            is_imported,
            requests,
            fates,
            second_crash,
        },
    )
}

/// Gives the number of moments at which the host could have crashed.
fn play(history: &History, crash_at: Option<usize>) -> usize {
    let mut host = Simulation::new(Driver {
        attaches: history.attaches,
        stages: history.stages,
        is_imported: history.is_imported,
        ..Driver::default()
    });
    host.fates = history.fates.clone();
    if let Some(moment) = crash_at {
        host.crash_at = [moment, moment + history.second_crash].into();
    }
    host.handle(Request::Create);
    host.handle(Request::BackUp);
    for &request in &history.requests {
        host.handle(request);
    }
    let moments = host.moments;

    // From here on all goes well, and the host is left to itself.
    host.fates.clear();
    host.crash_at.clear();
    host.handle(Request::SetDiskFull(false));
    // The node's part of an expansion may have to wait for a mount of the first round.
    host.handle(Request::Retry);
    host.handle(Request::Retry);
    if let Some(volume) = &host.volume {
        assert_eq!(volume.unfinished(), []);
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
    moments
}

proptest! {
    #![proptest_config(Config {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn a_crash_at_any_step_leaks_nothing_and_puts_no_call_out_of_order(history in histories()) {
        for moment in 1..=play(&history, None) {
            play(&history, Some(moment));
        }
    }
}
