//! Renders the responses of the `volume` commands as human-readable text.

use bytesize::ByteSize;
use nodeplug::csi::Usage;
use nodeplug::volume::{State, Status};
use nodeplug_util::text::printable;

use crate::control::volumes::{
    Added, Health, Inspected, Mounted, Removed, UnknownVolume, Unmounted, VolumeRow, VolumeStats,
    Volumes,
};
use crate::terminal::output::{
    ERROR, SUCCESS, WARN, paint, paragraph, table, to_yaml, warning_paragraphs,
};

pub(super) fn added(
    Added {
        status: volume,
        reused,
        ..
    }: &Added,
) -> String {
    let verb = if *reused {
        "reused the retained data of"
    } else if volume.is_imported() {
        "imported"
    } else {
        "created"
    };
    match volume.capacity() {
        Some(bytes) => format!("{verb} {}, {}\n", volume.name(), format_size(bytes)),
        None => format!("{verb} {}\n", volume.name()),
    }
}

/// Renders only the path, so that a script can capture it.
pub(super) fn mounted(response: &Mounted) -> String {
    printable(&response.mount.path().to_string_lossy()) + "\n"
}

pub(super) fn unmounted(response: &Unmounted) -> String {
    let (name, owner) = (&response.name, printable(&response.owner));
    if response.was_mounted {
        format!("unmounted {name} for {owner}\n")
    } else if response.other_owners.is_empty() {
        format!("{name} was not mounted for {owner}\n")
    } else {
        let others = printable(&response.other_owners.join(", "));
        format!("{name} was not mounted for {owner}; it is mounted for {others}\n")
    }
}

pub(super) fn expanded(volume: &Status) -> String {
    match volume.capacity() {
        Some(bytes) => format!("{} has {}\n", volume.name(), format_size(bytes)),
        None => format!(
            "{} will be expanded when it is next mounted\n",
            volume.name()
        ),
    }
}

pub(super) fn updated(volume: &Status) -> String {
    format!(
        "the reclaim policy of {} is {:?}\n",
        volume.name(),
        volume.reclaim_policy()
    )
}

/// Renders the same keys as `-o yaml`, without those that have no value.
pub(super) fn inspected(volume: &Inspected) -> String {
    let yaml = to_yaml(volume).unwrap_or_default();
    let has_value = |line: &&str| {
        line.starts_with([' ', '-'])
            || ![": null", ": \"\"", ": []", ": {}"]
                .iter()
                .any(|end| line.ends_with(end))
    };
    yaml.lines()
        .filter(has_value)
        .map(|line| printable(line) + "\n")
        .collect()
}

/// Includes the handle, which may be the only way to find the data again.
pub(crate) fn forgotten(response: &Removed) -> String {
    match &response.handle {
        Some(handle) => format!(
            "forgot {}; its data stays under the handle {}\n",
            response.name,
            printable(handle)
        ),
        None => format!("forgot {}\n", response.name),
    }
}

pub(crate) fn removed(response: &Removed) -> String {
    if response.retained {
        format!(
            "retained the data of {0}, because its reclaim policy is Retain. To delete the data: \
             nodeplug volume remove {0} --delete-data\n",
            response.name
        )
    } else if response.deleted {
        format!("deleted {}\n", response.name)
    } else {
        format!(
            "removed the record of {}; its data, if any, was not deleted\n",
            response.name
        )
    }
}

pub(super) fn stats(response: &VolumeStats) -> String {
    let row = |unit: &str, usage: Usage, format_value: fn(u64) -> String| {
        let [total, used, available] =
            [usage.total(), usage.used(), usage.available()].map(format_value);
        [unit.to_owned(), total, used, available]
    };
    let bytes = response
        .stats
        .bytes()
        .map(|usage| row("space", usage, format_size));
    let inodes = response.stats.inodes();
    let inodes = inodes.map(|usage| row("inodes", usage, |count| count.to_string()));

    let text = table(
        ["", "TOTAL", "USED", "AVAILABLE"],
        bytes.into_iter().chain(inodes),
    );
    let problem = response.stats.problem();
    let problem = problem.map(|message| format!("the driver reports: {message}"));
    text + &warning_paragraphs(&Vec::from_iter(problem))
}

pub(super) fn list(response: &Volumes) -> String {
    let mut text = if response.volumes.is_empty() {
        "There are no volumes. Try `nodeplug volume create NAME --driver DRIVER`.\n".into()
    } else {
        let header = [
            "NAME", "STATE", "SIZE", "USED", "HEALTH", "DRIVER", "HANDLE",
        ];
        table(header, response.volumes.iter().map(volume_cells))
    };

    let mut mounts = Vec::new();
    let mut warnings = response.warnings.clone();
    for VolumeRow {
        status: volume,
        usage,
        ..
    } in &response.volumes
    {
        let problem = usage.as_ref().and_then(|usage| usage.problem());
        warnings.extend(problem.map(|it| format!("{}: the driver reports: {it}", volume.name())));
        for mount in volume.mounts() {
            mounts.push([
                volume.name().to_owned(),
                styled_state(mount.state()),
                printable(mount.owner()),
                printable(&mount.path().to_string_lossy()),
            ]);
            warnings.extend(mount.warning().map(String::from));
        }
    }
    if !mounts.is_empty() {
        text += "\n";
        text += &table(["VOLUME", "STATE", "OWNER", "PATH"], mounts);
    }

    if let Some(unknown) = &response.unknown {
        text += "\n";
        text += &list_unknown(unknown);
    }

    for VolumeRow { status: volume, .. } in &response.volumes {
        if let Some(error) = volume.error() {
            text += "\n";
            text += &paragraph(&paint(ERROR, &format!("{}: ", volume.name())), error);
        }
    }
    text + &warning_paragraphs(&warnings)
}

fn list_unknown(volumes: &[UnknownVolume]) -> String {
    if volumes.is_empty() {
        return "No driver has listed a volume that this host does not know.\n".into();
    }
    let cells = |volume: &UnknownVolume| {
        let size = volume.capacity.map_or("-".into(), format_size);
        [size, volume.driver.clone(), printable(&volume.handle)]
    };
    "Not known to this host:\n".to_owned()
        + &table(["SIZE", "DRIVER", "HANDLE"], volumes.iter().map(cells))
}

fn volume_cells(row: &VolumeRow) -> [String; 7] {
    let volume = &row.status;
    let bytes = row.usage.as_ref().and_then(|usage| usage.bytes());
    let mut shown_state = styled_state(volume.state());
    if let Some(call) = volume.call() {
        shown_state += &format!(" ({call})");
    }
    [
        volume.name().to_owned(),
        shown_state,
        volume.capacity().map_or("-".into(), format_size),
        bytes.map_or("-".into(), |bytes| format_size(bytes.used())),
        match row.health {
            Some(Health::Healthy) => paint(SUCCESS, "healthy"),
            Some(Health::Unhealthy) => paint(ERROR, "unhealthy"),
            Some(Health::Unknown) => paint(WARN, "unknown"),
            None => "-".into(),
        },
        volume.driver().to_owned(),
        printable(volume.handle().unwrap_or("-")),
    ]
}

fn styled_state(state: State) -> String {
    let style = match state {
        State::Ready | State::Mounted => SUCCESS,
        State::Lost | State::Failed => ERROR,
        _ => WARN,
    };
    paint(style, &state.to_string())
}

pub(crate) fn format_size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}
