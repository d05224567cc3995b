use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, bail};
use nodeplug::flex::{Executable, Options};
use serde_json::{Map, Value};

use crate::flags::key_value;
use crate::root::Root;
use crate::terminal::exit::CouldNotLook;
use crate::terminal::output::{self, Output};

const JSON: &str = "[JSON]";
const CALLS: [(&str, &[&str]); 12] = [
    ("init", &[]),
    ("getvolumename", &[JSON]),
    ("attach", &[JSON, "NODE"]),
    ("isattached", &[JSON, "NODE"]),
    ("waitforattach", &["DEVICE", JSON]),
    ("mountdevice", &["DIR", "DEVICE", JSON]),
    ("mount", &["DIR", JSON]),
    ("unmount", &["DIR"]),
    ("unmountdevice", &["DIR"]),
    ("detach", &["VOLUME", "NODE"]),
    ("expandvolume", &[JSON, "DIR", "NEW_SIZE", "OLD_SIZE"]),
    ("expandfs", &[JSON, "DEVICE", "DIR", "NEW_SIZE", "OLD_SIZE"]),
];

#[derive(Debug, clap::Subcommand)]
pub(crate) enum Command {
    /// Install or upgrade a driver atomically
    Install {
        #[arg(value_name = "VENDOR/DRIVER")]
        name: String,
        /// The executable, or - for standard input
        file: PathBuf,
    },
    /// Make one call to a driver, with no running host
    #[command(after_help = calls_help())]
    Call(Box<Call>),
}

#[derive(Debug, clap::Args)]
pub(crate) struct Call {
    #[arg(value_name = "VENDOR/DRIVER")]
    name: String,
    /// One of the calls below
    call: String,
    /// The call's arguments, in the kubelet's order
    args: Vec<OsString>,
    /// One of the volume's options; repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    option: Vec<(String, String)>,
    /// One entry of the volume's Secret, not in base64; repeat it for more
    #[arg(long, value_name = "KEY=VALUE")]
    secret: Vec<String>,
    /// The volume's name [default: volume]
    #[arg(long, value_name = "NAME")]
    volume: Option<String>,
    /// The type of file system
    #[arg(
        long,
        value_name = "TYPE",
        default_value = "",
        hide_default_value = true
    )]
    fs_type: String,
    /// Ask for a read-only volume
    #[arg(long)]
    read_only: bool,
    /// When to kill the driver [default: 10s for init, else 10m]
    #[arg(long, value_name = "DURATION")]
    timeout: Option<humantime::Duration>,
    #[command(flatten)]
    output: Output,
}

fn calls_help() -> String {
    let lines = CALLS.map(|(call, args)| format!("  {call} {}", args.join(" ")));
    format!(
        "Calls (leave JSON out to have it made from the flags):\n{}",
        lines.join("\n")
    )
}

pub(crate) async fn run(command: Command, root: Root) -> anyhow::Result<ExitCode> {
    let locate = |name| {
        Executable::new(&root.volume_plugins, name).context(CouldNotLook("wrong usage".into()))
    };
    match &command {
        Command::Install { name, file } => {
            let driver = locate(name)?;
            driver
                .install(crate::input::open(file)?)
                .with_context(|| format!("{} was not installed", file.display()))?;
            output::print(&format!("{}\n", driver.path().display()))?;
            Ok(ExitCode::SUCCESS)
        }
        Command::Call(call) => call.make(locate(&call.name)?).await,
    }
}

impl Call {
    async fn make(&self, mut driver: Executable) -> anyhow::Result<ExitCode> {
        if let Some(timeout) = self.timeout {
            driver = driver.deadline(*timeout);
        }
        // The driver has a process group of its own, which Ctrl-C does not reach.
        let (args, interrupted) = (self.arguments()?, nodeplug_wire::signals::termination()?);
        let reply = interrupted
            .run_until_cancelled(driver.call(&self.call, &args))
            .await
            .context("interrupted")??;
        if reply.noise().is_some() {
            output::warn(
                "the kubelet would reject this reply, since it reads standard error as a part of it",
            );
        }
        let mut result = serde_json::to_value(&reply)?;
        if self.call == "init" && reply.is_supported() {
            result["capabilities"] = serde_json::to_value(reply.capabilities())?;
        }
        self.output.print(&result, |result| {
            output::table(["FIELD", "VALUE"], rows("", result))
        })?;
        Ok(if reply.is_supported() {
            ExitCode::SUCCESS
        } else {
            ExitCode::FAILURE
        })
    }

    fn arguments(&self) -> anyhow::Result<Vec<OsString>> {
        let Some((call, expected)) = CALLS.into_iter().find(|(call, _)| *call == self.call) else {
            bail!(CouldNotLook(format!(
                "there is no call {:?}; use one of {}",
                self.call,
                CALLS.map(|call| call.0).join(", ")
            )));
        };
        let mut args = self.args.clone();
        match expected.iter().position(|&name| name == JSON) {
            Some(place) if args.len() + 1 == expected.len() => {
                args.insert(place, self.options()?.to_argument(call).into())
            }
            _ if args.len() != expected.len() => bail!(CouldNotLook(format!(
                "usage: {call} {}",
                expected.join(" ")
            ))),
            _ if self.describes_a_volume() => {
                bail!(CouldNotLook(
                    "the flags that describe a volume go into a JSON argument that is left out"
                        .into()
                ))
            }
            // Secrets in it could not be found, and so not hidden.
            Some(place)
                if serde_json::from_slice::<Map<String, Value>>(args[place].as_encoded_bytes())
                    .is_err() =>
            {
                bail!(CouldNotLook(
                    "the JSON argument is not a JSON object; leave it out and use --option".into()
                ))
            }
            _ => {}
        }
        Ok(args)
    }

    fn describes_a_volume(&self) -> bool {
        self.option.len() + self.secret.len() + self.fs_type.len() > 0
            || self.read_only
            || self.volume.is_some()
    }

    fn options(&self) -> anyhow::Result<Options> {
        let mut options = Options::new(self.volume.as_deref().unwrap_or("volume"))
            .fs_type(&self.fs_type)
            .read_only(self.read_only);
        options = options
            .pod("default", "pod", "00000000-0000-0000-0000-000000000000")
            .service_account("default");
        for (key, value) in &self.option {
            options = options.option(key, value);
        }
        for secret in &self.secret {
            // clap's own error would repeat the value.
            let (key, value) =
                key_value(secret).map_err(|rule| CouldNotLook(format!("--secret: {rule}")))?;
            options = options.secret(&key, value);
        }
        Ok(options)
    }
}

fn rows(key: &str, value: &Value) -> Vec<[String; 2]> {
    match value {
        Value::Object(fields) => fields
            .iter()
            .flat_map(|(key, value)| rows(key, value))
            .collect(),
        Value::String(text) => vec![[key.into(), text.clone()]],
        other => vec![[key.into(), other.to_string()]],
    }
}
