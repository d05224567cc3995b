use std::process::ExitCode;

use nodeplug_wire::text::printable;

use crate::control::Client;
use crate::control::devices::{ClaimRow, Claims};
use crate::root::Root;
use crate::terminal::output::{self, BAD, GOOD, Output, paint};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Have a driver prepare claims
    Prepare(Args),
    /// Have a driver undo that
    Unprepare(Args),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The driver's name
    driver: String,
    /// A ResourceClaim; repeat it for more. The namespace defaults to "default", and the UID to the name
    #[arg(long = "claim", value_name = "[NAMESPACE/]NAME[:UID]", required = true, value_parser = claim)]
    claims: Vec<ClaimRow>,
    #[command(flatten)]
    output: Output,
}

fn claim(text: &str) -> Result<ClaimRow, &'static str> {
    let (namespace, rest) = text.split_once('/').unwrap_or(("default", text));
    let (name, uid) = rest.split_once(':').unwrap_or((rest, rest));
    if [namespace, name, uid].contains(&"") {
        return Err("no part of it may be empty");
    }
    Ok(ClaimRow {
        namespace: namespace.into(),
        name: name.into(),
        uid: uid.into(),
        ..ClaimRow::default()
    })
}

pub(crate) async fn run(command: Command, root: Root) -> anyhow::Result<ExitCode> {
    let (path, done, args) = match command {
        Command::Prepare(args) => ("/dra/prepare", "prepared", args),
        Command::Unprepare(args) => ("/dra/unprepare", "unprepared", args),
    };
    let answer: Claims = Client::connect(&root)
        .await?
        .post(
            path,
            &Claims {
                driver: args.driver,
                claims: args.claims,
            },
        )
        .await?;
    args.output.print(&answer, |answer| {
        output::table(
            ["CLAIM", "RESULT", "DETAILS"],
            answer.claims.iter().map(|claim| row(claim, done)),
        )
    })?;
    Ok(ExitCode::from(u8::from(
        answer.claims.iter().any(|claim| claim.error.is_some()),
    )))
}

fn row(claim: &ClaimRow, done: &str) -> [String; 3] {
    let name = printable(&format!("{}/{}", claim.namespace, claim.name));
    let devices = claim.devices.iter().map(|device| {
        printable(&format!(
            "{}/{} {}",
            device.pool_name,
            device.device_name,
            device.cdi_device_ids.join(" ")
        ))
    });
    match &claim.error {
        Some(error) => [name, paint(BAD, "failed"), error.clone()],
        None => [name, paint(GOOD, done), Vec::from_iter(devices).join("\n")],
    }
}
