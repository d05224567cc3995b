//! What a process uses, from `/proc`.

use std::fs;
use std::time::Duration;

fn each(pid: u32, dir: &str, file: &str) -> Vec<String> {
    let entries = fs::read_dir(format!("/proc/{pid}/{dir}"))
        .unwrap()
        .flatten();
    entries
        .filter_map(|entry| {
            fs::read_to_string(if file.is_empty() {
                entry.path()
            } else {
                entry.path().join(file)
            })
            .ok()
        })
        .collect()
}

fn field(status: &str, name: &str) -> Option<u64> {
    status.lines().find_map(|line| {
        line.strip_prefix(name)?
            .split_whitespace()
            .next()?
            .parse()
            .ok()
    })
}

/// A line of `status` such as `VmRSS:`, in MiB. It is 0 once the process has ended.
pub fn memory(pid: u32, name: &str) -> f64 {
    field(
        &fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default(),
        name,
    )
    .unwrap_or(0) as f64
        / 1024.0
}

/// Of the threads that are alive.
pub fn cpu_time(pid: u32) -> Duration {
    Duration::from_nanos(
        each(pid, "task", "schedstat")
            .iter()
            .filter_map(|stat| field(stat, ""))
            .sum(),
    )
}

/// By thread, since one that ends takes its count along.
pub fn context_switches(pid: u32) -> Vec<(u64, u64)> {
    let count = |status: &String| {
        Some((
            field(status, "Pid:")?,
            field(status, "voluntary_ctxt_switches:")?
                + field(status, "nonvoluntary_ctxt_switches:")?,
        ))
    };
    each(pid, "task", "status")
        .iter()
        .filter_map(count)
        .collect()
}

pub fn descriptors(pid: u32) -> usize {
    fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count()
}

/// The device of each inotify watch, in the kernel's own encoding.
pub fn watches(pid: u32) -> Vec<u64> {
    let device = |line: &str| {
        u64::from_str_radix(
            line.strip_prefix("inotify ")?
                .split_once("sdev:")?
                .1
                .split(' ')
                .next()?,
            16,
        )
        .ok()
    };
    each(pid, "fdinfo", "")
        .iter()
        .flat_map(|info| info.lines().filter_map(device))
        .collect()
}
