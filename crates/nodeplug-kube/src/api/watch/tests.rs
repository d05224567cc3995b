//! Tests of watches against scripted servers, on a paused clock.

use std::sync::{Arc, Mutex};

use nodeplug_util::lock;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::source::PAGE_DEADLINE;
use super::*;
use crate::api::tests::ScriptedServer;

const EMPTY_LIST: &str = r#"{"metadata": {"resourceVersion": "1"}, "items": []}"#;

fn scripted_watch(
    respond: impl Fn(&str) -> Option<(u16, String)> + Send + Sync + 'static,
) -> Watch<Value> {
    Client::new(ScriptedServer(respond)).watch(Selection::all("/nodes"))
}

async fn collect_events(duration: Duration, watch: &mut Watch<Value>) -> Vec<Event<Value>> {
    let mut events = Vec::new();
    let collecting = async {
        loop {
            events.push(watch.next().await);
        }
    };
    timeout(duration, collecting).await.unwrap_err();
    events
}

/// Runs a watch for 59 s, and returns the time of each request. Every watch request gets `status`
/// and `body`. The rate limit allows 5 requests at once, and 11 more at intervals of 5 s.
async fn record_request_times(status: u16, body: &'static str) -> Vec<Duration> {
    let start = Instant::now();
    let times = Arc::new(Mutex::new(Vec::new()));
    let recorded = times.clone();
    let mut watch = scripted_watch(move |query| {
        lock(&recorded).push(start.elapsed());
        if query.contains("watch=true") {
            Some((status, body.into()))
        } else {
            Some((200, EMPTY_LIST.into()))
        }
    });

    collect_events(Duration::from_secs(59), &mut watch).await;
    lock(&times).clone()
}

#[tokio::test(start_paused = true)]
async fn restarts_of_an_immediately_closed_watch_are_rate_limited() {
    assert_eq!(record_request_times(200, "").await.len(), 5 + 11);
}

#[tokio::test(start_paused = true)]
async fn relists_of_an_immediately_expired_watch_are_rate_limited() {
    let expired = r#"{"type": "ERROR", "object": {"code": 410, "message": "too old"}}"#;
    assert_eq!(record_request_times(200, expired).await.len(), 5 + 11);
}

#[tokio::test(start_paused = true)]
async fn a_list_without_a_response_times_out() {
    let mut watch = scripted_watch(|_| None);

    collect_events(2 * PAGE_DEADLINE, &mut watch).await;

    let failure = watch.failure().borrow().clone().unwrap();
    assert!(failure.message().contains("deadline"));
}

#[tokio::test(start_paused = true)]
async fn a_watch_waits_for_the_full_retry_after() {
    let times = record_request_times(429, "slow down").await;
    let seconds: Vec<_> = times.iter().map(Duration::as_secs).collect();
    assert_eq!(seconds, [0, 0, 30]);
}

#[tokio::test(start_paused = true)]
async fn lists_and_watches_resume_from_the_last_position() {
    let object_at = |version: &str| json!({"metadata": {"resourceVersion": version}});
    let event_line = move |kind: &str, version| json!({"type": kind, "object": object_at(version)});
    let mut watch = scripted_watch(move |query| {
        let body = match query.rsplit('&').next().unwrap() {
            "limit=500" => {
                json!({"metadata": {"continue": "a+b"}, "items": [object_at("1")]}).to_string()
            }
            "continue=a%2Bb" => {
                json!({"metadata": {"resourceVersion": "3"}, "items": [object_at("2")]}).to_string()
            }
            "limit=1" => object_at("6").to_string(),
            "resourceVersion=3" => format!(
                "{}\n{}\n",
                event_line("ADDED", "4"),
                event_line("BOOKMARK", "5")
            ),
            "resourceVersion=5" => format!("{}\n{{\"type\": \"ADD", event_line("MODIFIED", "6")),
            "resourceVersion=6" => event_line("DELETED", "7").to_string(),
            _ => return None,
        };
        Some((200, body))
    });

    let events = collect_events(Duration::from_secs(30), &mut watch).await;

    let expected = [
        Event::ListStarted,
        Event::Listed(object_at("1")),
        Event::Listed(object_at("2")),
        Event::ListEnded,
        Event::Changed(object_at("4")),
        Event::Changed(object_at("6")),
        Event::Deleted(object_at("7")),
    ];
    assert_eq!(events, expected);
}

/// Counts the lists that a watch completes in one minute. The first list is at version 100. Every
/// later list is at `later_version`, and every watch request gets `watch_status` and no event.
async fn count_lists_in_a_minute(later_version: u32, watch_status: u16) -> usize {
    let version = Mutex::new(100);
    let mut watch = scripted_watch(move |query| {
        if query.contains("watch=true") {
            return Some((watch_status, String::new()));
        }
        let version = std::mem::replace(&mut *lock(&version), later_version);
        let list = json!({"metadata": {"resourceVersion": version.to_string()}});
        Some((200, list.to_string()))
    });

    let events = collect_events(Duration::from_secs(60), &mut watch).await;
    events
        .iter()
        .filter(|&event| *event == Event::ListEnded)
        .count()
}

#[tokio::test(start_paused = true)]
async fn a_watch_without_events_lists_again_if_the_servers_version_is_older() {
    assert_eq!(count_lists_in_a_minute(99, 200).await, 2);
}

#[tokio::test(start_paused = true)]
async fn a_watch_without_events_resumes_if_the_servers_version_is_not_older() {
    assert_eq!(count_lists_in_a_minute(100, 200).await, 1);
}

#[tokio::test(start_paused = true)]
async fn a_watch_lists_again_after_an_outage_even_if_the_servers_version_is_newer() {
    assert!(count_lists_in_a_minute(200, 503).await > 1);
}
