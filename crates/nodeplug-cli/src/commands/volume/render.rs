//! Renders the responses of the `volume` commands as human-readable text.

use bytesize::ByteSize;
use nodeplug::csi::Usage;
use nodeplug::volume::{State, Status};
use nodeplug_util::text::printable;

use crate::control::volumes::{Mounted, Removed, Unmounted, VolumeStats, Volumes};
use crate::terminal::output::{ERROR, SUCCESS, WARN, paint, paragraph, table, warning_paragraphs};

pub(super) fn added(volume: &Status) -> String {
    let verb = if volume.is_imported() {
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

pub(super) fn removed(response: &Removed) -> String {
    if response.deleted {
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
        let header = ["NAME", "STATE", "SIZE", "DRIVER", "HANDLE"];
        table(header, response.volumes.iter().map(volume_cells))
    };

    let mut mounts = Vec::new();
    let mut warnings = response.warnings.clone();
    for volume in &response.volumes {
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

    for volume in &response.volumes {
        if let Some(error) = volume.error() {
            text += "\n";
            text += &paragraph(&paint(ERROR, &format!("{}: ", volume.name())), error);
        }
    }
    text + &warning_paragraphs(&warnings)
}

fn volume_cells(volume: &Status) -> [String; 5] {
    let mut shown_state = styled_state(volume.state());
    if let Some(call) = volume.call() {
        shown_state += &format!(" ({call})");
    }
    [
        volume.name().to_owned(),
        shown_state,
        volume.capacity().map_or("-".into(), format_size),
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

fn format_size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}
