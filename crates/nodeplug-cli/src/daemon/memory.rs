//! Returns freed memory to the operating system.
//!
//! glibc does this automatically only at the top of its heap. Without trimming, a host would keep
//! its peak memory, which it may have needed only once, for thousands of plugins or for one long
//! device list.

use std::time::Duration;

/// The interval between trims. It is no shorter than the interval between the periodic scans,
/// because each trim wakes an idle host.
const TRIM_PERIOD: Duration = Duration::from_secs(30);

#[expect(unsafe_code, reason = "Rust's allocator has no call for this")]
unsafe extern "C" {
    /// Safe to call, because it takes no pointer and locks each heap while it trims that heap.
    safe fn malloc_trim(bytes_to_keep: usize) -> std::ffi::c_int;
}

pub(super) async fn trim_periodically() {
    loop {
        tokio::time::sleep(TRIM_PERIOD).await;
        malloc_trim(0);
    }
}
