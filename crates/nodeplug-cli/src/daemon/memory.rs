//! Gives freed memory back to the system.
//!
//! glibc does so by itself only at the top of its heap, so a host would keep for ever what it once
//! needed for thousands of plugins, or for one long list of devices.

use std::time::Duration;

/// As seldom as the scans, since each time wakes an idle host.
const PERIOD: Duration = Duration::from_secs(30);

#[expect(unsafe_code, reason = "Rust's allocator has no call for this")]
unsafe extern "C" {
    /// It takes no pointer, and locks each heap while it works on it.
    safe fn malloc_trim(bytes_to_keep: usize) -> std::ffi::c_int;
}

pub(super) async fn keep_giving_back() {
    loop {
        tokio::time::sleep(PERIOD).await;
        malloc_trim(0);
    }
}
