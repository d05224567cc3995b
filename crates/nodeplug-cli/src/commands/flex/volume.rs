//! The flags that describe a volume, from which a call's JSON argument is built.

use std::path::PathBuf;

use nodeplug::flex::Options;
use nodeplug::volume::read_secrets_file;

use crate::flags::key_value;
use crate::terminal::exit::InconclusiveError;

/// The UID of a placeholder pod. The kubelet passes pod details to `mount`, and drivers may rely on
/// them.
const POD_UID: &str = "00000000-0000-0000-0000-000000000000";

#[derive(Debug, clap::Args)]
pub(super) struct VolumeArgs {
    /// A volume option; may be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    option: Vec<(String, String)>,
    /// A file with the volume's secrets: a YAML or JSON map, or a Kubernetes Secret
    #[arg(long, value_name = "FILE")]
    secrets_file: Option<PathBuf>,
    /// A secret in plain text, not base64; may be repeated. Overrides --secrets-file
    #[arg(long, value_name = "KEY=VALUE")]
    secret: Vec<String>,
    /// The volume's name [default: volume]
    #[arg(long, value_name = "NAME")]
    volume: Option<String>,
    /// The file system type
    #[arg(
        long,
        value_name = "TYPE",
        default_value = "",
        hide_default_value = true
    )]
    fs_type: String,
    /// Request a read-only volume
    #[arg(long)]
    read_only: bool,
}

impl VolumeArgs {
    pub(super) fn is_any_given(&self) -> bool {
        !self.option.is_empty()
            || self.secrets_file.is_some()
            || !self.secret.is_empty()
            || self.volume.is_some()
            || !self.fs_type.is_empty()
            || self.read_only
    }

    pub(super) async fn to_options(&self) -> Result<Options, InconclusiveError> {
        let mut options = Options::new(self.volume.as_deref().unwrap_or("volume"))
            .fs_type(&self.fs_type)
            .read_only(self.read_only)
            .pod("default", "pod", POD_UID)
            .service_account("default");
        for (key, value) in &self.option {
            options = options.option(key, value);
        }
        if let Some(file) = &self.secrets_file {
            let secrets = read_secrets_file(file).await;
            let secrets = secrets.map_err(|error| InconclusiveError(error.to_string()))?;
            for (key, value) in secrets.iter() {
                options = options.secret(key, value);
            }
        }
        for secret in &self.secret {
            // Parsed here and not by clap, whose error message would print the secret.
            let (key, value) =
                key_value(secret).map_err(|rule| InconclusiveError(format!("--secret: {rule}")))?;
            options = options.secret(&key, value);
        }
        Ok(options)
    }
}
