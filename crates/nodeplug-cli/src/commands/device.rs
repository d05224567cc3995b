//! `nodeplug device`: lists, allocates and releases devices through the running host.

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Instant;

use nodeplug_util::text::printable;

use crate::control::Client;
use crate::control::devices::{AllocateRequest, Allocated, Inventory, Released, ResourceRow};
use crate::root::Root;
use crate::terminal::output::{ERROR, Output, SUCCESS, WARN, paint, table, warning_paragraphs};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    output: Output,
}

#[derive(Debug, clap::Subcommand)]
enum Command {
    /// List resources and their allocations; -o json also lists every device
    List,
    /// Allocate devices to an owner. Repeating the command returns the same allocation
    Allocate {
        /// The resource, such as example.com/gpu
        resource: String,
        /// The number of devices to allocate
        #[arg(long, value_name = "N", default_value = "1", value_parser = parse_count)]
        count: NonZeroUsize,
        /// The owner of the allocation, which can be any name
        #[arg(long, value_name = "NAME")]
        owner: String,
        /// How long to wait for the host to start and for the resource's plugin to register
        #[arg(long, value_name = "DURATION", default_value = "0s")]
        wait: humantime::Duration,
    },
    /// Release all devices of an owner
    Release {
        /// The owner whose devices to release
        #[arg(long, value_name = "NAME")]
        owner: String,
    },
}

pub(crate) async fn run(args: Args, root: Root) -> anyhow::Result<ExitCode> {
    match args.command {
        Command::List => {
            let inventory = Client::connect(&root).await?.inventory().await?;
            args.output.print(&inventory, render_inventory)?;
        }
        Command::Allocate {
            resource,
            count,
            owner,
            wait,
        } => {
            let started = Instant::now();
            let client = Client::connect_within(&root, *wait).await?;
            let request = AllocateRequest {
                resource,
                owner,
                count: count.get(),
                wait: wait.saturating_sub(started.elapsed()),
            };
            let allocation = client.allocate(&request).await?;
            args.output.print(&allocation, render_allocation)?;
        }
        Command::Release { owner } => {
            let answer = Client::connect(&root).await?.release(&owner).await?;
            args.output
                .print(&answer, |answer| render_release(answer, &owner))?;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn parse_count(text: &str) -> Result<NonZeroUsize, &'static str> {
    text.parse()
        .map_err(|_| "expected a whole number of at least 1")
}

fn render_inventory(inventory: &Inventory) -> String {
    let mut text = if inventory.resources.is_empty() {
        "No device plugin has registered. Try `nodeplug mock device`.\n".into()
    } else {
        let header = ["RESOURCE", "STATE", "CAPACITY", "ALLOCATABLE", "FREE"];
        table(header, inventory.resources.iter().map(resource_cells))
    };

    let mut allocation_rows = Vec::new();
    for resource in &inventory.resources {
        for allocation in &resource.allocations {
            allocation_rows.push([
                printable(&allocation.owner),
                printable(&resource.name),
                printable(&allocation.device_ids.join(", ")),
            ]);
        }
    }
    if !allocation_rows.is_empty() {
        text += "\n";
        text += &table(["OWNER", "RESOURCE", "DEVICES"], allocation_rows);
    }

    text + &warning_paragraphs(&inventory.warnings)
}

fn resource_cells(resource: &ResourceRow) -> [String; 5] {
    let style = match resource.state.as_str() {
        "ready" => SUCCESS,
        "awaited" => WARN,
        _ => ERROR,
    };
    [
        resource.name.clone(),
        paint(style, &resource.state),
        resource.capacity.to_string(),
        resource.allocatable.to_string(),
        resource.free.to_string(),
    ]
}

/// Renders an allocation as a table. Mounts and devices use the syntax of a container engine's
/// `--volume` and `--device` flags.
fn render_allocation(answer: &Allocated) -> String {
    let allocation = &answer.allocation;
    let mut rows = Vec::new();
    let mut add_row = |kind: &str, value: &str| rows.push([kind.to_owned(), printable(value)]);

    add_row("ids", &allocation.device_ids().join(", "));
    for (key, value) in allocation.envs() {
        add_row("env", &format!("{key}={value}"));
    }
    for mount in allocation.mounts() {
        let mode = if mount.is_read_only() { "ro" } else { "rw" };
        let parts = [mount.host_path(), mount.container_path(), mode];
        add_row("mount", &parts.join(":"));
    }
    for device in allocation.devices() {
        let parts = [
            device.host_path(),
            device.container_path(),
            device.permissions(),
        ];
        add_row("device", &parts.join(":"));
    }
    for (key, value) in allocation.annotations() {
        add_row("annotation", &format!("{key}={value}"));
    }
    // If the host has written a CDI device for the allocation, print only that one. It already
    // includes the CDI devices that the plugin returned.
    match &answer.cdi_name {
        Some(name) => add_row("cdi", name),
        None => allocation
            .cdi_devices()
            .iter()
            .for_each(|name| add_row("cdi", name)),
    }
    table(["KIND", "VALUE"], rows)
}

fn render_release(answer: &Released, owner: &str) -> String {
    if answer.released.is_empty() {
        return format!("{} had no devices\n", printable(owner));
    }
    let mut text = String::new();
    for allocation in &answer.released {
        let count = allocation.device_ids().len();
        text += &format!("released {count} of {}\n", allocation.resource());
    }
    text
}
