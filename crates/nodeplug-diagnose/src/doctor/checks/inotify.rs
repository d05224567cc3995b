//! How much of its inotify allowance the kubelet's user has left.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::doctor::report::Severity;
use crate::doctor::{Node, Report};

pub(crate) fn examine(node: &Node) -> Report {
    let mut report = Report::default();
    let own_uid = rustix::process::geteuid().as_raw();
    let uid = node.kubelet.as_ref().map_or(own_uid, |kubelet| kubelet.uid);
    if own_uid != 0 && own_uid != uid {
        report.skip(
            "inotify limits",
            "only root can count the kubelet's watches",
        );
        return report;
    }
    let processes = node
        .processes()
        .filter(|process| process.metadata().is_ok_and(|process| process.uid() == uid));
    let instances: Vec<_> = processes
        .flat_map(|process| watches_by_instance(&process))
        .collect();
    for (what, used) in [
        ("watches", instances.iter().sum()),
        ("instances", instances.len()),
    ] {
        // A user namespace has a limit of its own.
        let files = [
            format!("/proc/sys/fs/inotify/max_user_{what}"),
            format!("/proc/sys/user/max_inotify_{what}"),
        ];
        let setting = format!("fs.inotify.max_user_{what}");
        let Some(limit) = files
            .iter()
            .filter_map(|file| fs::read_to_string(file).ok()?.trim().parse::<usize>().ok())
            .min()
        else {
            report.skip(setting, "it cannot be read");
            continue;
        };
        if used * 10 >= limit * 9 {
            let severity = if used >= limit {
                Severity::Error
            } else {
                Severity::Warning
            };
            let message = format!(
                "the kubelet's user holds {used} of {limit} inotify {what}. With none left, a kubelet cannot watch for plugins, and reports \"no space left on device\" or \"too many open files\""
            );
            let fix = format!(
                "Run, and keep in /etc/sysctl.d: sysctl -w {setting}={}",
                (limit * 4).max(1024)
            );
            report.add(severity, "inotify-limit", setting, message, fix);
        }
    }
    report
}

fn watches_by_instance(process: &Path) -> Vec<usize> {
    let descriptors = fs::read_dir(process.join("fd"))
        .into_iter()
        .flatten()
        .flatten();
    let instances = descriptors.filter(|fd| {
        fd.path()
            .read_link()
            .is_ok_and(|target| target == Path::new("anon_inode:inotify"))
    });
    let watches = |info: String| {
        info.lines()
            .filter(|line| line.starts_with("inotify "))
            .count()
    };
    instances
        .filter_map(|fd| fs::read_to_string(process.join("fdinfo").join(fd.file_name())).ok())
        .map(watches)
        .collect()
}
