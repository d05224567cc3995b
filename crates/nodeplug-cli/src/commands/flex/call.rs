//! `nodeplug flex call`: makes one call as the kubelet would, and prints the driver's reply.

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;

use anyhow::bail;
use serde_json::{Map, Value};

use super::driver::DriverName;
use super::signature::{self, Signature};
use super::volume::VolumeArgs;
use crate::root::Root;
use crate::terminal::exit::InconclusiveError;
use crate::terminal::interrupts;
use crate::terminal::output::{self, Output};

#[derive(Debug, clap::Args)]
#[command(after_help = signature::help())]
pub(crate) struct Args {
    #[command(flatten)]
    driver: DriverName,
    /// The call to make, from the list below
    call: String,
    /// The call's arguments, in the kubelet's order
    args: Vec<OsString>,
    #[command(flatten)]
    volume: VolumeArgs,
    /// How long to wait before killing the driver [default: 10s for init, otherwise 10m]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<humantime::Duration>,
    #[command(flatten)]
    output: Output,
}

pub(super) async fn run(args: &Args, root: &Root) -> anyhow::Result<ExitCode> {
    let mut driver = args.driver.locate(root)?;
    if let Some(timeout) = args.timeout {
        driver = driver.deadline(*timeout);
    }
    let arguments = driver_arguments(args).await?;

    // The driver runs in its own process group, which Ctrl-C does not reach. Dropping the call's
    // future kills that group.
    let interrupt = interrupts::listen()?;
    let reply = tokio::select! {
        reply = driver.call(&args.call, &arguments) => reply?,
        () = interrupt => bail!("interrupted"),
    };

    if reply.noise().is_some() {
        output::warn(
            "the kubelet would reject this reply, because the driver also wrote to standard \
             error, which the kubelet parses as part of the reply",
        );
    }
    let mut result = serde_json::to_value(&reply)?;
    if args.call == "init" && reply.is_supported() {
        result["capabilities"] = serde_json::to_value(reply.capabilities())?;
    }
    args.output.print(&result, render)?;

    if reply.is_supported() {
        Ok(ExitCode::SUCCESS)
    } else {
        Ok(ExitCode::FAILURE)
    }
}

/// Validates the call's arguments, and builds the JSON argument from the flags if it was omitted.
async fn driver_arguments(args: &Args) -> Result<Vec<OsString>, InconclusiveError> {
    let signature = Signature::lookup(&args.call)?;
    let mut arguments = args.args.clone();

    if let Some(index) = signature.json_index()
        && arguments.len() + 1 == signature.argument_count()
    {
        let json = args.volume.to_options().await?.to_argument(&args.call);
        arguments.insert(index, json.into());
        return Ok(arguments);
    }

    if arguments.len() != signature.argument_count() {
        return Err(InconclusiveError(format!("usage: {}", signature.usage())));
    }
    if args.volume.is_any_given() {
        return Err(InconclusiveError(
            "the flags that describe a volume require the JSON argument to be omitted".into(),
        ));
    }
    // Require a JSON object. In any other text we could not find the secrets, and so could not
    // redact them from the driver's output.
    if let Some(index) = signature.json_index()
        && !is_json_object(&arguments[index])
    {
        return Err(InconclusiveError(
            "the JSON argument is not a JSON object; omit it and use --option".into(),
        ));
    }
    Ok(arguments)
}

fn is_json_object(argument: &OsStr) -> bool {
    serde_json::from_slice::<Map<String, Value>>(argument.as_encoded_bytes()).is_ok()
}

fn render(reply: &Value) -> String {
    let mut rows = Vec::new();
    add_rows("", reply, &mut rows);
    output::table(["FIELD", "VALUE"], rows)
}

/// Adds a row for a field. An object, such as the capabilities, gets a row for each of its fields.
fn add_rows(key: &str, value: &Value, rows: &mut Vec<[String; 2]>) {
    match value {
        Value::Object(fields) => {
            for (key, value) in fields {
                add_rows(key, value, rows);
            }
        }
        Value::String(text) => rows.push([key.into(), text.clone()]),
        other => rows.push([key.into(), other.to_string()]),
    }
}
