//! Reads the resource usage of a process from `/proc`.

use std::collections::HashMap;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use rustix::process::{Resource, getrlimit, setrlimit};

/// The memory of a process, in MiB.
///
/// ```
/// use nodeplug_testkit::usage;
///
/// let memory = usage::memory(std::process::id());
/// assert!(memory.heap <= memory.resident);
/// ```
#[derive(Debug, Clone, Copy)]
pub struct Memory {
    /// The resident set size, including the program's code.
    pub resident: f64,
    /// The peak resident set size.
    pub peak: f64,
    /// The resident anonymous memory, which is mostly the heap.
    pub heap: f64,
}

/// Returns the memory usage of a process. Every value is 0 once the process has exited.
pub fn memory(pid: u32) -> Memory {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let mebibytes = |name| parse_field(&status, name).unwrap_or(0) as f64 / 1024.0;
    Memory {
        resident: mebibytes("VmRSS:"),
        peak: mebibytes("VmHWM:"),
        heap: mebibytes("RssAnon:"),
    }
}

/// Returns the total CPU time of the threads that are still alive.
pub fn cpu_time(pid: u32) -> Duration {
    // The first field of `schedstat` is the CPU time in nanoseconds. The `stat` file is less
    // precise, because it counts in clock ticks.
    let stats = read_thread_files(pid, "schedstat");
    Duration::from_nanos(stats.iter().filter_map(|stat| first_number(stat)).sum())
}

/// Returns the number of context switches of each thread, by thread ID. The counts are kept
/// separate, because their sum would decrease when a thread exits.
pub fn context_switches(pid: u32) -> HashMap<u64, u64> {
    let mut switches = HashMap::new();
    for status in read_thread_files(pid, "status") {
        if let Some(thread) = parse_field(&status, "Pid:")
            && let Some(voluntary) = parse_field(&status, "voluntary_ctxt_switches:")
            && let Some(forced) = parse_field(&status, "nonvoluntary_ctxt_switches:")
        {
            switches.insert(thread, voluntary + forced);
        }
    }
    switches
}

/// Returns the number of context switches since `before`, in the threads that are still alive.
pub fn context_switches_since(pid: u32, before: &HashMap<u64, u64>) -> u64 {
    let mut total = 0;
    for (thread, count) in context_switches(pid) {
        total += count - before.get(&thread).unwrap_or(&0);
    }
    total
}

/// Returns the number of open file descriptors.
pub fn descriptor_count(pid: u32) -> usize {
    list_proc_dir(pid, "fd").len()
}

/// Returns the number of threads.
pub fn thread_count(pid: u32) -> usize {
    list_proc_dir(pid, "task").len()
}

/// Returns the device number of each inotify watch, in the encoding that `stat` uses.
pub fn watched_devices(pid: u32) -> Vec<u64> {
    let mut devices = Vec::new();
    for file in list_proc_dir(pid, "fdinfo") {
        // The descriptor may have been closed since it was listed.
        let info = fs::read_to_string(file).unwrap_or_default();
        devices.extend(info.lines().filter_map(parse_watched_device));
    }
    devices
}

/// Parses the device number from a line such as `inotify wd:1 ino:2 sdev:800001 mask:100`.
fn parse_watched_device(line: &str) -> Option<u64> {
    /// `fdinfo` has the kernel's own encoding, in which the minor number takes this many bits.
    const MINOR_BITS: u32 = 20;

    let mut words = line.strip_prefix("inotify ")?.split(' ');
    let hex = words.find_map(|word| word.strip_prefix("sdev:"))?;
    let device = u32::from_str_radix(hex, 16).ok()?;
    let major = device >> MINOR_BITS;
    let minor = device & ((1 << MINOR_BITS) - 1);
    Some(rustix::fs::makedev(major, minor))
}

fn list_proc_dir(pid: u32, dir: &str) -> Vec<PathBuf> {
    let entries = fs::read_dir(format!("/proc/{pid}/{dir}")).unwrap();
    entries.flatten().map(|entry| entry.path()).collect()
}

/// Reads the named `/proc` file of each thread, skipping threads that exit meanwhile.
fn read_thread_files(pid: u32, name: &str) -> Vec<String> {
    list_proc_dir(pid, "task")
        .iter()
        .filter_map(|thread| fs::read_to_string(thread.join(name)).ok())
        .collect()
}

/// Returns the number on the line that starts with `name`.
fn parse_field(status: &str, name: &str) -> Option<u64> {
    let rest = status.lines().find_map(|line| line.strip_prefix(name))?;
    first_number(rest)
}

fn first_number(text: &str) -> Option<u64> {
    text.split_whitespace().next()?.parse().ok()
}

/// Raises this process's limit on open files to its hard limit. Child processes inherit the limit.
pub fn raise_descriptor_limit() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    setrlimit(Resource::Nofile, limit).unwrap();
}
