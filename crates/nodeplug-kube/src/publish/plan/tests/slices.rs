//! Tests of when the ResourceSlices of DRA drivers are deleted.

use std::time::{Duration, Instant};

use nodeplug::State;

use crate::api::ErrorKind;
use crate::publish::plan::{ApiError, SliceCleanup, SliceRequest};

const SECOND: Duration = Duration::from_secs(1);
const ORPHAN_GRACE: Duration = Duration::from_secs(120);

/// Returns a `SliceCleanup` and the current time. The publisher is ready, and the driver `a` has
/// the instances 1 and 2.
fn cleanup_with_two_instances() -> (SliceCleanup, Instant) {
    let now = Instant::now();
    let mut cleanup = SliceCleanup::new(ORPHAN_GRACE);
    cleanup.handle_publisher_ready();
    cleanup.handle_instance_state("a", 1, Some(State::Registered), now);
    cleanup.handle_instance_state("a", 2, Some(State::Pending), now);
    (cleanup, now)
}

fn delete_request(driver: &str) -> Option<SliceRequest> {
    Some(SliceRequest::Delete {
        driver: driver.into(),
    })
}

fn rejected<T>() -> Result<T, ApiError> {
    Err(ApiError::new(ErrorKind::Rejected, "forbidden"))
}

fn unavailable<T>() -> Result<T, ApiError> {
    Err(ApiError::new(ErrorKind::Unavailable, "down"))
}

#[test]
fn slices_are_deleted_thirty_seconds_after_the_last_instance_is_gone() {
    let (mut cleanup, now) = cleanup_with_two_instances();
    cleanup.handle_instance_state("a", 1, None, now);
    assert_eq!(cleanup.next_deadline(), None);

    cleanup.handle_instance_state("a", 2, Some(State::Unreachable), now);

    assert_eq!(cleanup.poll_request(now + 29 * SECOND), None);
    assert_eq!(cleanup.poll_request(now + 30 * SECOND), delete_request("a"));
}

#[test]
fn a_driver_that_restarts_within_the_delay_keeps_its_slices() {
    let (mut cleanup, now) = cleanup_with_two_instances();
    cleanup.handle_missed_changes(now);
    assert!(cleanup.next_deadline().is_some());

    cleanup.handle_instance_state("a", 3, Some(State::Pending), now);

    assert_eq!(cleanup.next_deadline(), None);
}

#[test]
fn nothing_is_deleted_before_the_publisher_is_ready() {
    let now = Instant::now();
    let mut cleanup = SliceCleanup::new(ORPHAN_GRACE);
    cleanup.handle_instance_state("a", 1, Some(State::Registered), now);
    cleanup.handle_instance_state("a", 1, None, now);
    assert_eq!(cleanup.next_deadline(), None);
    assert_eq!(cleanup.poll_request(now + ORPHAN_GRACE), None);

    cleanup.handle_publisher_ready();

    assert_eq!(
        cleanup.poll_request(now + ORPHAN_GRACE),
        delete_request("a")
    );
}

#[test]
fn slices_are_listed_once_after_the_grace_period() {
    let (mut cleanup, now) = cleanup_with_two_instances();

    cleanup.handle_host_synced(now);

    assert_eq!(cleanup.poll_request(now + ORPHAN_GRACE - SECOND), None);
    assert_eq!(
        cleanup.poll_request(now + ORPHAN_GRACE),
        Some(SliceRequest::List)
    );
    assert_eq!(cleanup.next_deadline(), None);
}

#[test]
fn listed_slices_are_deleted_only_for_drivers_without_an_instance() {
    let (mut cleanup, now) = cleanup_with_two_instances();

    cleanup.handle_list_result(Ok(vec!["a".into(), "b".into()]), now);

    assert_eq!(cleanup.poll_request(now), delete_request("b"));
    assert_eq!(cleanup.next_deadline(), None);
}

#[test]
fn a_list_is_retried_unless_it_was_rejected() {
    let (mut cleanup, now) = cleanup_with_two_instances();

    cleanup.handle_list_result(rejected(), now);
    assert_eq!(cleanup.next_deadline(), None);

    cleanup.handle_list_result(unavailable(), now);
    assert_eq!(cleanup.next_deadline(), Some(now + 10 * SECOND));
}

#[test]
fn a_failed_deletion_is_retried() {
    let (mut cleanup, now) = cleanup_with_two_instances();

    cleanup.handle_delete_result("b".into(), unavailable(), now);

    assert_eq!(cleanup.poll_request(now), None);
    assert_eq!(cleanup.poll_request(now + 10 * SECOND), delete_request("b"));
}

#[test]
fn only_the_first_rejected_deletion_causes_a_warning() {
    let (mut cleanup, now) = cleanup_with_two_instances();

    let first = cleanup.handle_delete_result("b".into(), rejected(), now);
    let second = cleanup.handle_delete_result("b".into(), rejected(), now);

    assert_eq!(first.unwrap(), "cannot delete ResourceSlices: forbidden");
    assert_eq!(second, None);
}
