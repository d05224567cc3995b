//! The flags of `nodeplug check`, and their conversion to a [`Check`].

use std::num::NonZeroUsize;
use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use nodeplug_check::{Check, Image, Volumes};

use crate::flags;
use crate::terminal::exit::InconclusiveError;
use crate::terminal::output::Output;

#[derive(Debug, clap::Args)]
#[command(
    after_help = "The kubelet's root is a temporary directory unless --root-dir is given.\n\n\
                  Example: nodeplug check -- my-plugin --plugin-directory {root}/device-plugins"
)]
pub(crate) struct Args {
    /// How long the plugin may take to start, and to complete each required step
    #[arg(long, value_name = "DURATION", default_value = "10s")]
    timeout: humantime::Duration,
    /// How many plugins to wait for [default: until no new plugin has appeared for 1 s]
    #[arg(long, value_name = "N")]
    plugins: Option<NonZeroUsize>,
    /// Check the CSI driver on this socket directly, without a registrar
    #[arg(long, value_name = "SOCKET", value_parser = parse_socket_path)]
    csi_endpoint: Option<String>,
    /// A ResourceClaim that the DRA driver can prepare; can be repeated
    #[arg(long, value_name = "[NAMESPACE/]NAME:UID", value_parser = parse_claim)]
    claim: Vec<flags::Claim>,
    #[command(flatten)]
    pub(super) output: Output,

    /// Also fail if a case warns or is skipped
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
    /// Run and report these cases, but do not let them fail the check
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

    /// The plugin's command line or, with --image, the container's arguments. {root} is replaced
    /// with the kubelet's root directory
    #[arg(
        last = true,
        required_unless_present = "image",
        value_name = "COMMAND",
        help_heading = "Arguments"
    )]
    pub(super) command: Vec<String>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Container image")]
struct ImageArgs {
    /// Run the plugin from this image, with the root directory mounted at its own path and at
    /// /var/lib/kubelet
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    image: Option<String>,
    /// The container engine: podman, docker or nerdctl [default: podman]
    #[arg(long, value_name = "PROGRAM", requires = "image")]
    engine: Option<String>,
    /// An extra argument for the engine's run command, such as --device=/dev/fuse; can be repeated
    #[arg(
        long,
        value_name = "ARG",
        requires = "image",
        allow_hyphen_values = true
    )]
    engine_arg: Vec<String>,
}

#[derive(Debug, clap::Args)]
#[command(next_help_heading = "Volume tests")]
struct VolumeArgs {
    /// Also create, mount, write to and delete a volume. This usually requires root
    #[arg(long)]
    volumes: bool,
    /// A CreateVolume parameter, as in a StorageClass; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = flags::key_value, requires = "volumes", conflicts_with = "handle")]
    parameter: Vec<(String, String)>,
    /// The size of the volume to create [default: 1Gi]
    #[arg(long, value_parser = flags::size, requires = "volumes", conflicts_with = "handle")]
    size: Option<u64>,
    /// Use this existing volume instead of creating one. It is not deleted
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new(), requires = "volumes")]
    handle: Option<String>,
    /// Confirm that the --handle volume is not in use, so that the check may unstage and detach it
    #[arg(long, requires = "handle")]
    assume_unused: bool,
    /// One of the volumeAttributes of the --handle volume; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = flags::key_value, requires = "handle")]
    attribute: Vec<(String, String)>,
    /// The volume's file system type [default: chosen by the driver]
    #[arg(long, value_name = "TYPE", requires = "volumes")]
    fs_type: Option<String>,
    /// A mount option; can be repeated
    #[arg(long, value_name = "FLAG", requires = "volumes")]
    mount_flag: Vec<String>,
    /// A file with the driver's secrets: a YAML or JSON map, or a Secret manifest
    #[arg(long, value_name = "FILE", requires = "volumes")]
    secrets_file: Option<PathBuf>,
}

fn parse_socket_path(text: &str) -> Result<String, &'static str> {
    flags::socket_path(text).map(String::from)
}

/// Parses `--claim`. Unlike in `nodeplug dra`, the UID does not default to the name, because a real
/// driver looks the ResourceClaim up and needs its actual UID.
fn parse_claim(text: &str) -> Result<flags::Claim, &'static str> {
    if !text.contains(':') {
        return Err("the UID is missing; write the claim as NAMESPACE/NAME:UID");
    }
    text.parse()
}

impl Args {
    /// Applies every flag except those that locate the root directory.
    pub(super) async fn configure(&self, check: Check) -> anyhow::Result<Check> {
        let mut check = check.timeout(*self.timeout).strict(self.strict);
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
            volumes =
                volumes.secrets(secrets.map_err(|error| InconclusiveError(error.to_string()))?);
        }
        Ok(volumes)
    }
}
