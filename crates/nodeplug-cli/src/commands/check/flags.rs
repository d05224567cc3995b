//! The flags of `nodeplug check`, and the check that they describe.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use nodeplug_diagnose::check::{Check, Image, Volumes};

use crate::flags;
use crate::root::Root;
use crate::terminal::exit::CouldNotLook;
use crate::terminal::output::Output;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The root is a temporary directory unless --root-dir is given.\n\nExample: nodeplug check -- my-plugin --plugin-directory {root}/device-plugins"
)]
pub(crate) struct Args {
    /// How long the plugin may take to start, and to do what it must
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    timeout: humantime::Duration,
    /// How many plugins the command has to start [default: all that come within 1 s of each other]
    #[arg(long, value_name = "N")]
    plugins: Option<NonZeroUsize>,
    /// Check the CSI driver on this socket, with no registrar
    #[arg(long, value_name = "SOCKET", value_parser = socket_path)]
    csi_endpoint: Option<String>,
    /// A claim that the DRA driver can prepare; repeat it for more
    #[arg(long, value_name = "[NAMESPACE/]NAME:UID", value_parser = claim)]
    claim: Vec<flags::Claim>,
    #[command(flatten)]
    pub(super) output: Output,

    /// Also fail for a warning, and for a case that is skipped
    #[arg(long, help_heading = "For CI")]
    strict: bool,
    /// Run only these cases
    #[arg(
        long,
        value_name = "CASE,...",
        value_delimiter = ',',
        help_heading = "For CI"
    )]
    only: Vec<String>,
    /// Run and show these cases, but do not fail for them
    #[arg(
        long,
        value_name = "CASE,...",
        value_delimiter = ',',
        help_heading = "For CI"
    )]
    allow: Vec<String>,
    /// Also write a JUnit report to this file
    #[arg(long, value_name = "FILE", help_heading = "For CI")]
    pub(super) junit: Option<PathBuf>,

    #[command(flatten)]
    image: ImageArgs,
    #[command(flatten)]
    volumes: VolumeArgs,

    /// The plugin's command line, or its image's arguments. {root} stands for the kubelet's root
    #[arg(
        last = true,
        required_unless_present = "image",
        value_name = "COMMAND",
        help_heading = "Arguments"
    )]
    command: Vec<String>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "An image")]
struct ImageArgs {
    /// Run the plugin from this image, with the root at its own path and at /var/lib/kubelet
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    image: Option<String>,
    /// podman, docker or nerdctl [default: podman]
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    engine: Option<String>,
    /// An argument for the engine's run, such as --device=/dev/fuse; repeat it for more
    #[arg(
        long,
        value_name = "ARG",
        requires = "image",
        allow_hyphen_values = true
    )]
    engine_arg: Vec<String>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "A real volume")]
struct VolumeArgs {
    /// Also make, mount, write to and delete a volume. This mostly needs root
    #[arg(long)]
    volumes: bool,
    /// A setting of the driver's, as in a StorageClass; repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = flags::key_value, requires = "volumes", conflicts_with = "handle")]
    parameter: Vec<(String, String)>,
    /// How large it is to be [default: 1Gi]
    #[arg(long, value_parser = flags::size, requires = "volumes", conflicts_with = "handle")]
    size: Option<u64>,
    /// Use this existing volume, and keep it
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new(), requires = "volumes")]
    handle: Option<String>,
    /// Confirm that nothing uses that volume, so that the check may unstage and detach it
    #[arg(long, requires = "handle")]
    assume_unused: bool,
    /// One of that volume's volumeAttributes; repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = flags::key_value, requires = "handle")]
    attribute: Vec<(String, String)>,
    /// The type of its file system [default: the driver's]
    #[arg(long, value_name = "TYPE", requires = "volumes")]
    fs_type: Option<String>,
    /// An option for mount; repeat it for more
    #[arg(long, value_name = "FLAG", requires = "volumes")]
    mount_flag: Vec<String>,
    /// The driver's secrets: a map in YAML or JSON, or a Secret
    #[arg(long, value_name = "FILE", requires = "volumes")]
    secrets_file: Option<PathBuf>,
}

fn socket_path(text: &str) -> Result<String, &'static str> {
    flags::socket_path(text).map(String::from)
}

/// A real driver looks the claim up, so its UID cannot be left out.
fn claim(text: &str) -> Result<flags::Claim, &'static str> {
    if !text.contains(':') {
        return Err("write it as NAMESPACE/NAME:UID");
    }
    text.parse()
}

impl Args {
    pub(super) async fn check_in(&self, root: &Root) -> anyhow::Result<Check> {
        let mut check = Check::new(root.path(), &self.command)
            .device_plugin_dir(&root.device_plugins)
            .timeout(*self.timeout)
            .strict(self.strict);
        for case in &self.only {
            check = check.only(case);
        }
        for case in &self.allow {
            check = check.allow(case);
        }

        if let Some(count) = self.plugins {
            check = check.plugins(count.get());
        }
        if let Some(socket) = &self.csi_endpoint {
            check = check.csi_endpoint(socket);
        }
        for claim in &self.claim {
            check = check.claim(&claim.namespace, &claim.name, &claim.uid);
        }
        if let Some(image) = self.image.to_image() {
            check = check.image(image);
        }
        if self.volumes.volumes {
            check = check.volumes(self.volumes.to_volumes().await?);
        }
        Ok(check)
    }
}

impl ImageArgs {
    fn to_image(&self) -> Option<Image> {
        let mut image = Image::new(self.image.as_ref()?);
        if let Some(engine) = &self.engine {
            image = image.engine(engine);
        }
        for argument in &self.engine_arg {
            image = image.engine_arg(argument);
        }
        Some(image)
    }
}

impl VolumeArgs {
    async fn to_volumes(&self) -> anyhow::Result<Volumes> {
        let mut volumes = Volumes::new().fs_type(self.fs_type.clone().unwrap_or_default());
        for flag in &self.mount_flag {
            volumes = volumes.mount_flag(flag);
        }
        for (key, value) in &self.parameter {
            volumes = volumes.parameter(key, value);
        }
        if let Some(bytes) = self.size {
            volumes = volumes.size(bytes);
        }

        if let Some(handle) = &self.handle {
            volumes = volumes.handle(handle).assume_unused(self.assume_unused);
        }
        for (key, value) in &self.attribute {
            volumes = volumes.attribute(key, value);
        }

        if let Some(file) = &self.secrets_file {
            let secrets = nodeplug::volume::read_secrets_file(file).await;
            volumes = volumes.secrets(secrets.map_err(|error| CouldNotLook(error.to_string()))?);
        }
        Ok(volumes)
    }
}
