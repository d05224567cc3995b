use std::num::NonZeroUsize;
use std::process::ExitCode;

use nodeplug::device::Allocation;
use nodeplug_wire::text::printable;

use crate::control::Client;
use crate::control::devices::{AllocateRequest, Inventory, Released};
use crate::root::Root;
use crate::terminal::output::{self, BAD, GOOD, Output, WARN, paint, paragraph};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// List resources and their owners; -o json has every device
    List,
    /// Give devices to an owner. Asking again gives the same answer
    Allocate {
        /// The resource, such as example.com/gpu
        resource: String,
        /// How many devices
        #[arg(long, value_name = "N", default_value = "1")]
        count: NonZeroUsize,
        /// Who gets them: any name
        #[arg(long, value_name = "NAME")]
        owner: String,
        /// How long to wait for the resource's plugin
        #[arg(long, value_name = "DURATION", default_value = "0s")]
        wait: humantime::Duration,
    },
    /// Free every device of an owner
    Release {
        /// Whose devices to free
        #[arg(long, value_name = "NAME")]
        owner: String,
    },
}

pub(crate) async fn run(Args { command, output }: Args, root: Root) -> anyhow::Result<ExitCode> {
    let client = Client::connect(&root).await?;
    match command {
        Command::List => output.print(&client.get("/devices").await?, render_inventory)?,
        Command::Allocate {
            resource,
            count,
            owner,
            wait,
        } => {
            let request = AllocateRequest {
                resource,
                owner,
                count: count.get(),
                wait: *wait,
            };
            output.print(
                &client.post("/devices/allocate", &request).await?,
                render_allocation,
            )?;
        }
        Command::Release { owner } => output.print(
            &client.post("/devices/release", &owner).await?,
            |answer: &Released| {
                let line = |held: &Allocation| {
                    format!(
                        "released {} of {}\n",
                        held.device_ids().len(),
                        held.resource()
                    )
                };
                if answer.released.is_empty() {
                    format!("{} had no devices\n", printable(&owner))
                } else {
                    answer.released.iter().map(line).collect()
                }
            },
        )?,
    }
    Ok(ExitCode::SUCCESS)
}

fn render_inventory(inventory: &Inventory) -> String {
    let rows = inventory.resources.iter().map(|resource| {
        let style = match resource.state.as_str() {
            "ready" => GOOD,
            "awaited" => WARN,
            _ => BAD,
        };
        let [capacity, allocatable, free] =
            [resource.capacity, resource.allocatable, resource.free].map(|count| count.to_string());
        [
            resource.name.clone(),
            paint(style, &resource.state),
            capacity,
            allocatable,
            free,
        ]
    });
    let mut text = match rows.len() {
        0 => "No device plugin has registered. Try `nodeplug mock device`.\n".into(),
        _ => output::table(
            ["RESOURCE", "STATE", "CAPACITY", "ALLOCATABLE", "FREE"],
            rows,
        ),
    };
    let held = inventory.resources.iter().flat_map(|resource| {
        resource
            .allocations
            .iter()
            .map(move |held| (resource, held))
    });
    let held: Vec<_> = held
        .map(|(resource, held)| {
            [&held.owner, &resource.name, &held.device_ids.join(", ")].map(|text| printable(text))
        })
        .collect();
    if !held.is_empty() {
        text += &format!(
            "\n{}",
            output::table(["OWNER", "RESOURCE", "DEVICES"], held)
        );
    }
    inventory.warnings.iter().fold(text, |text, warning| {
        text + "\n" + &paragraph(&paint(WARN, "warning: "), warning)
    })
}

fn render_allocation(allocation: &Allocation) -> String {
    let mut rows = vec![("ids", allocation.device_ids().join(", "))];
    rows.extend(
        allocation
            .envs()
            .iter()
            .map(|(key, value)| ("env", format!("{key}={value}"))),
    );
    rows.extend(allocation.mounts().iter().map(|m| {
        (
            "mount",
            format!(
                "{}:{}:{}",
                m.host_path(),
                m.container_path(),
                if m.is_read_only() { "ro" } else { "rw" }
            ),
        )
    }));
    rows.extend(allocation.devices().iter().map(|d| {
        (
            "device",
            format!(
                "{}:{}:{}",
                d.host_path(),
                d.container_path(),
                d.permissions()
            ),
        )
    }));
    rows.extend(
        allocation
            .annotations()
            .iter()
            .map(|(key, value)| ("annotation", format!("{key}={value}"))),
    );
    rows.extend(
        allocation
            .cdi_devices()
            .iter()
            .map(|name| ("cdi", name.clone())),
    );
    output::table(
        ["KIND", "VALUE"],
        rows.into_iter()
            .map(|(kind, value)| [kind.into(), printable(&value)]),
    )
}
