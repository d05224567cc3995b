//! `nodeplug dra`: prepares and unprepares ResourceClaims through the running host.

use std::process::ExitCode;

use nodeplug_util::text::printable;

use crate::control::Client;
use crate::control::dra::{ClaimRow, Claims, PreparedDevice};
use crate::root::Root;
use crate::terminal::output::{ERROR, Output, SUCCESS, paint, table};

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Ask a driver to prepare the devices of ResourceClaims
    Prepare(Args),
    /// Ask a driver to unprepare the devices of ResourceClaims
    Unprepare(Args),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The driver's name
    driver: String,
    /// A ResourceClaim; may be repeated. The namespace defaults to "default", and the UID defaults
    /// to the name
    #[arg(
        long = "claim",
        value_name = "[NAMESPACE/]NAME[:UID]",
        required = true,
        value_parser = parse_claim
    )]
    claims: Vec<ClaimRow>,
    #[command(flatten)]
    output: Output,
}

impl Args {
    fn request(&self) -> Claims {
        Claims {
            driver: self.driver.clone(),
            claims: self.claims.clone(),
        }
    }
}

fn parse_claim(text: &str) -> Result<ClaimRow, &'static str> {
    let claim: crate::flags::Claim = text.parse()?;
    Ok(ClaimRow {
        namespace: claim.namespace,
        name: claim.name,
        uid: claim.uid,
        ..ClaimRow::default()
    })
}

pub(crate) async fn run(command: Command, root: Root) -> anyhow::Result<ExitCode> {
    let client = Client::connect(&root).await?;
    match command {
        Command::Prepare(args) => {
            let answer = client.prepare(&args.request()).await?;
            print_results(&answer, args.output, "prepared")
        }
        Command::Unprepare(args) => {
            let answer = client.unprepare(&args.request()).await?;
            print_results(&answer, args.output, "unprepared")
        }
    }
}

/// Prints the result of each claim, and returns the exit status. `success_text` is the RESULT
/// column's text for a claim that succeeded.
fn print_results(answer: &Claims, output: Output, success_text: &str) -> anyhow::Result<ExitCode> {
    output.print(answer, |answer| {
        let rows = answer
            .claims
            .iter()
            .map(|claim| claim_cells(claim, success_text));
        table(["CLAIM", "RESULT", "DETAILS"], rows)
    })?;

    if answer.claims.iter().any(|claim| claim.error.is_some()) {
        return Ok(ExitCode::FAILURE);
    }
    Ok(ExitCode::SUCCESS)
}

fn claim_cells(claim: &ClaimRow, success_text: &str) -> [String; 3] {
    let name = printable(&format!("{}/{}", claim.namespace, claim.name));
    if let Some(error) = &claim.error {
        return [name, paint(ERROR, "failed"), error.clone()];
    }
    let devices: Vec<_> = claim.devices.iter().map(describe_device).collect();
    [name, paint(SUCCESS, success_text), devices.join("\n")]
}

fn describe_device(device: &PreparedDevice) -> String {
    let cdi_ids = device.cdi_device_ids.join(" ");
    printable(&format!(
        "{}/{} {cdi_ids}",
        device.pool_name, device.device_name
    ))
}
