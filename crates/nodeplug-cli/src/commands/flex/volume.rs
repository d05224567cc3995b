//! The flags that describe a volume, from which a call's JSON argument is made.

use std::path::PathBuf;

use nodeplug::flex::Options;
use nodeplug::volume::read_secrets_file;

use crate::flags::key_value;
use crate::terminal::exit::CouldNotLook;

/// The kubelet tells `mount` of the pod, and drivers may rely on that, so a pod is made up.
const POD_UID: &str = "00000000-0000-0000-0000-000000000000";

#[derive(Debug, clap::Args)]
pub(super) struct VolumeArgs {
    /// One of the volume's options; repeat it for more
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_value)]
    option: Vec<(String, String)>,
    /// The volume's secrets: a map in YAML or JSON, or a Secret
    #[arg(long, value_name = "FILE")]
    secrets_file: Option<PathBuf>,
    /// One secret, not in base64; repeat it for more. It overrides the file's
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

    pub(super) async fn options(&self) -> Result<Options, CouldNotLook> {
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
            let secrets = secrets.map_err(|error| CouldNotLook(error.to_string()))?;
            for (key, value) in secrets.iter() {
                options = options.secret(key, value);
            }
        }
        for secret in &self.secret {
            // This is not left to clap, whose error would show the secret.
            let (key, value) =
                key_value(secret).map_err(|rule| CouldNotLook(format!("--secret: {rule}")))?;
            options = options.secret(&key, value);
        }
        Ok(options)
    }
}
