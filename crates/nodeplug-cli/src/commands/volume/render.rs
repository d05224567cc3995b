//! The answers of the `volume` commands as text for people.

use bytesize::ByteSize;
use nodeplug::csi::Usage;
use nodeplug::volume::{State, Status};
use nodeplug_wire::text::printable;

use crate::control::volumes::{Measured, Mounted, Removed, Unmounted, Volumes};
use crate::terminal::output::{BAD, GOOD, WARN, paint, paragraph, table, warning_paragraphs};

pub(super) fn added(volume: &Status) -> String {
    let verb = if volume.is_imported() {
        "imported"
    } else {
        "created"
    };
    match volume.capacity() {
        Some(bytes) => format!("{verb} {}, {}\n", volume.name(), size(bytes)),
        None => format!("{verb} {}\n", volume.name()),
    }
}

/// Only the path, so that a script can take it.
pub(super) fn mounted(answer: &Mounted) -> String {
    printable(&answer.mount.path().to_string_lossy()) + "\n"
}

pub(super) fn unmounted(answer: &Unmounted) -> String {
    let (name, owner) = (&answer.name, printable(&answer.owner));
    if answer.was_mounted {
        format!("unmounted {name} for {owner}\n")
    } else if answer.other_owners.is_empty() {
        format!("{name} was not mounted for {owner}\n")
    } else {
        let others = printable(&answer.other_owners.join(", "));
        format!("{name} was not mounted for {owner}; it is for {others}\n")
    }
}

pub(super) fn expanded(volume: &Status) -> String {
    match volume.capacity() {
        Some(bytes) => format!("{} has {}\n", volume.name(), size(bytes)),
        None => format!("{} grows when it is next mounted\n", volume.name()),
    }
}

pub(super) fn removed(answer: &Removed) -> String {
    if answer.deleted {
        format!("deleted {}\n", answer.name)
    } else {
        format!(
            "forgot {}; any data that it has stays with the driver\n",
            answer.name
        )
    }
}

pub(super) fn stats(answer: &Measured) -> String {
    let row = |unit: &str, usage: Usage, show: fn(u64) -> String| {
        let [total, used, available] = [usage.total(), usage.used(), usage.available()].map(show);
        [unit.to_owned(), total, used, available]
    };
    let bytes = answer.stats.bytes().map(|usage| row("space", usage, size));
    let inodes = answer.stats.inodes();
    let inodes = inodes.map(|usage| row("inodes", usage, |count| count.to_string()));

    let text = table(
        ["", "TOTAL", "USED", "AVAILABLE"],
        bytes.into_iter().chain(inodes),
    );
    let problem = answer.stats.problem();
    let problem = problem.map(|words| format!("the driver says: {words}"));
    text + &warning_paragraphs(&Vec::from_iter(problem))
}

pub(super) fn list(answer: &Volumes) -> String {
    let mut text = if answer.volumes.is_empty() {
        "There is no volume. Try `nodeplug volume create NAME --driver DRIVER`.\n".into()
    } else {
        let header = ["NAME", "STATE", "SIZE", "DRIVER", "HANDLE"];
        table(header, answer.volumes.iter().map(volume_cells))
    };

    let mut mounts = Vec::new();
    let mut warnings = answer.warnings.clone();
    for volume in &answer.volumes {
        for mount in volume.mounts() {
            mounts.push([
                volume.name().to_owned(),
                state(mount.state()),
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

    for volume in &answer.volumes {
        if let Some(error) = volume.error() {
            text += "\n";
            text += &paragraph(&paint(BAD, &format!("{}: ", volume.name())), error);
        }
    }
    text + &warning_paragraphs(&warnings)
}

fn volume_cells(volume: &Status) -> [String; 5] {
    let mut shown_state = state(volume.state());
    if let Some(call) = volume.call() {
        shown_state += &format!(" ({call})");
    }
    [
        volume.name().to_owned(),
        shown_state,
        volume.capacity().map_or("-".into(), size),
        volume.driver().to_owned(),
        printable(volume.handle().unwrap_or("-")),
    ]
}

fn state(state: State) -> String {
    let style = match state {
        State::Ready | State::Mounted => GOOD,
        State::Lost | State::Failed => BAD,
        _ => WARN,
    };
    paint(style, &state.to_string())
}

fn size(bytes: u64) -> String {
    ByteSize(bytes).display().iec().to_string()
}
