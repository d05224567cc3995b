//! `nodeplug snapshot`: takes, lists and removes snapshots of volumes through the running host.

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::NonEmptyStringValueParser;
use nodeplug::volume::{SnapshotState, SnapshotStatus};
use nodeplug_util::text::printable;

use super::host_client::HostClient;
use super::volume::render::{self, format_size};
use super::volume::settings::persistent_file;
use crate::control::routes;
use crate::control::snapshots::{Create, Created, Import, Snapshots};
use crate::control::volumes::Remove;
use crate::flags;
use crate::root::Root;
use crate::terminal::output::{
    self, ERROR, Output, SUCCESS, WARN, paint, paragraph, table, warning_paragraphs,
};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    /// How long to wait for the host to start and for the driver to become available
    #[arg(long, global = true, value_name = "DURATION", default_value = "0s")]
    wait: humantime::Duration,
    #[command(flatten)]
    output: Output,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// Take a snapshot of a volume, and wait until it is ready to use
    #[command(after_help = "To restore it: nodeplug volume create NEW --from-snapshot NAME")]
    Create {
        /// The snapshot's name: letters, digits and _.-
        name: String,
        /// The volume to take a snapshot of
        #[arg(long, value_name = "NAME")]
        volume: String,
        /// The VolumeSnapshotClass to take the settings from, among those of `run --classes`
        /// [default: the default or only class of the volume's driver, if any]
        #[arg(long, value_name = "NAME")]
        class: Option<String>,
        /// A driver parameter, as in a VolumeSnapshotClass; can be repeated
        #[arg(long, value_name = "KEY=VALUE", value_parser = flags::key_value)]
        parameter: Vec<(String, String)>,
    },
    /// Give a name to a snapshot that already exists in a CSI driver, so that it can be restored
    Import {
        /// The snapshot's name: letters, digits and _.-
        name: String,
        /// The CSI driver, as listed by `nodeplug status`
        #[arg(long, value_name = "NAME")]
        driver: String,
        /// The driver's ID for the snapshot
        #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
        handle: String,
        /// A file with the driver's secrets: a map in YAML or JSON, or a Secret
        #[arg(long, value_name = "FILE", value_parser = persistent_file)]
        secrets_file: Option<PathBuf>,
    },
    /// List the snapshots
    List {
        /// List only the snapshots of this CSI driver
        #[arg(long, value_name = "NAME")]
        driver: Option<String>,
        /// Also ask the drivers for the snapshots that this host does not know
        #[arg(long)]
        all: bool,
    },
    /// Drop the host's record of a snapshot, and keep the snapshot
    Forget {
        /// The snapshot's name
        name: String,
    },
    /// Delete a snapshot. Of an imported snapshot, only the host's record is deleted
    Remove {
        /// The snapshot's name
        name: String,
        /// Delete the snapshot even if the deletion policy of its class was Retain
        #[arg(long)]
        delete_data: bool,
    },
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    let host = HostClient::connect(root, *args.wait).await?;
    let output = args.output;
    match args.command {
        Command::Create {
            name,
            volume,
            class,
            parameter,
        } => {
            let parameters = parameter.into_iter().collect();
            let created = host
                .create_snapshot(
                    name,
                    Create {
                        volume,
                        class,
                        parameters,
                    },
                )
                .await?;
            if created.existed {
                output::warn("no new snapshot was taken; to take one, choose another name");
            }
            output.print(&created, render_created)?;
        }
        Command::Import {
            name,
            driver,
            handle,
            secrets_file,
        } => {
            let import = Import {
                driver,
                handle,
                secrets_file,
            };
            let snapshot = host
                .post_snapshot_request(routes::IMPORT_SNAPSHOT, name, import)
                .await?;
            output.print(&snapshot, |it: &SnapshotStatus| {
                format!("imported {}\n", it.name())
            })?;
        }
        Command::List { driver, all } => {
            output.print(
                &host.list(routes::SNAPSHOTS, driver, all).await?,
                render_list,
            )?;
        }
        Command::Forget { name } => {
            let forget = Remove {
                keep_data: true,
                ..Remove::default()
            };
            let response = host
                .post_snapshot_request(routes::REMOVE_SNAPSHOT, name, forget)
                .await?;
            output.print(&response, render::forgotten)?;
        }
        Command::Remove { name, delete_data } => {
            let remove = Remove {
                delete_data,
                ..Remove::default()
            };
            let removing = host.post_snapshot_request(routes::REMOVE_SNAPSHOT, name, remove);
            output.print(&removing.await?, render::removed)?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn render_created(Created { snapshot, existed }: &Created) -> String {
    let (name, volume) = (snapshot.name(), snapshot.volume().unwrap_or("-"));
    if *existed {
        let time = snapshot.created_at().unwrap_or("an unknown time");
        format!("the snapshot {name} of {volume} already exists, and was taken at {time}\n")
    } else {
        format!("created the snapshot {name} of {volume}\n")
    }
}

fn render_list(response: &Snapshots) -> String {
    const HEADER: [&str; 7] = [
        "NAME", "STATE", "VOLUME", "SIZE", "CREATED", "DRIVER", "HANDLE",
    ];
    let mut text = if response.snapshots.is_empty() {
        "There are no snapshots. Try `nodeplug snapshot create NAME --volume VOLUME`.\n".into()
    } else {
        table(HEADER, response.snapshots.iter().map(cells))
    };
    match response.unknown.as_deref() {
        None => {}
        Some([]) => text += "\nNo driver has listed a snapshot that this host does not know.\n",
        Some(unknown) => {
            text += "\nNot known to this host:\n";
            text += &table(HEADER, unknown.iter().map(cells));
        }
    }
    for snapshot in &response.snapshots {
        if let Some(error) = snapshot.error() {
            text += "\n";
            text += &paragraph(&paint(ERROR, &format!("{}: ", snapshot.name())), error);
        }
    }
    text + &warning_paragraphs(&response.warnings)
}

fn cells(snapshot: &SnapshotStatus) -> [String; 7] {
    let or_dash =
        |text: Option<&str>| printable(text.filter(|text| !text.is_empty()).unwrap_or("-"));
    let style = match snapshot.state() {
        SnapshotState::Ready => SUCCESS,
        SnapshotState::Failed => ERROR,
        _ => WARN,
    };
    [
        or_dash(Some(snapshot.name())),
        paint(style, &snapshot.state().to_string()),
        or_dash(snapshot.volume().or(snapshot.volume_handle())),
        snapshot.size().map_or("-".into(), format_size),
        or_dash(snapshot.created_at()),
        snapshot.driver().to_owned(),
        or_dash(snapshot.handle()),
    ]
}
