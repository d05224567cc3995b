//! Tests with an API server that responds to every request with "429 Too Many Requests".

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::{Duration, Instant};

use nodeplug_testkit::Process;
use serde_json::json;

use crate::fixture::Root;

/// Longer than the publisher's longest back-off.
const RETRY_AFTER: Duration = Duration::from_secs(4);

/// Starts a server that responds to every request with a 429, and a host that uses it as its API
/// server. Returns the host, and the times of its requests for the Lease.
fn start_throttled_host(root: &Root) -> (Process, Receiver<Instant>) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    let (sender, times) = mpsc::channel();
    thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let arrived = Instant::now();
            if respond_with_429(&stream).contains("/leases/") {
                let _ = sender.send(arrived);
            }
        }
    });

    let kubeconfig = root.write_kubeconfig(json!({"server": server}), json!({}));
    let host = root.start_host(&format!("--node-name a --kubeconfig {kubeconfig}"));
    (host, times)
}

/// Responds to one request with a 429, and returns its request line.
fn respond_with_429(mut stream: &TcpStream) -> String {
    let lines = BufReader::new(stream).lines().map_while(Result::ok);
    let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
    let _ = write!(
        stream,
        "HTTP/1.1 429 Too Many Requests\r\nRetry-After: {}\r\nConnection: close\r\n\r\nslow down",
        RETRY_AFTER.as_secs()
    );
    head.into_iter().next().unwrap_or_default()
}

#[test]
fn a_429_is_reported_in_the_warnings() {
    let root = Root::new();
    let (_host, _) = start_throttled_host(&root);

    root.wait_for_warning("429 Too Many Requests");
}

#[test]
fn the_host_waits_for_the_full_retry_after() {
    let root = Root::new();
    let (_host, times) = start_throttled_host(&root);

    let [first, second] = [(); 2].map(|()| times.recv_timeout(15 * RETRY_AFTER).unwrap());

    assert!(second - first >= RETRY_AFTER, "{:?}", second - first);
}
