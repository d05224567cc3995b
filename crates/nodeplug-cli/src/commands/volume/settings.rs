//! The flags that describe a volume.

use std::path::PathBuf;

use clap::builder::NonEmptyStringValueParser;
use nodeplug::csi::AccessMode;

use crate::control::volumes::Settings;
use crate::flags;

#[derive(Debug, clap::Args)]
pub(super) struct Create {
    #[command(flatten)]
    common: Common,
    /// The volume's size, such as 10Gi [default: chosen by the driver]
    #[arg(long, value_parser = flags::size)]
    size: Option<u64>,
    /// A driver parameter, as in a StorageClass; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = flags::key_value)]
    parameter: Vec<(String, String)>,
}

#[derive(Debug, clap::Args)]
pub(super) struct Import {
    #[command(flatten)]
    common: Common,
    /// The driver's ID for the volume, like a PersistentVolume's volumeHandle
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    handle: String,
    /// An entry of the volume's volumeAttributes; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = flags::key_value)]
    attribute: Vec<(String, String)>,
}

#[derive(Debug, clap::Args)]
struct Common {
    /// The volume's name: letters, digits and _.-
    name: String,
    /// The CSI driver, as listed by `nodeplug status`
    #[arg(long, value_name = "NAME")]
    driver: String,
    /// The file system type [default: chosen by the driver]
    #[arg(long, value_name = "TYPE")]
    fs_type: Option<String>,
    /// A mount option; can be repeated
    #[arg(long, value_name = "FLAG")]
    mount_flag: Vec<String>,
    /// ReadWriteOnce, ReadWriteOncePod, ReadOnlyMany or ReadWriteMany
    #[arg(long, value_name = "MODE", default_value = "ReadWriteOnce")]
    access_mode: AccessMode,
    /// Use the volume as a raw block device, without a file system
    #[arg(long, conflicts_with_all = ["fs_type", "mount_flag"])]
    block: bool,
    /// A file with the driver's secrets: a map in YAML or JSON, or a Secret. Keep the file as long
    /// as the volume exists
    #[arg(long, value_name = "FILE", value_parser = persistent_file)]
    secrets_file: Option<PathBuf>,
}

/// Parses `--secrets-file`. It rejects stdin and other paths that are specific to this process,
/// because the host, which is another process, reads the file.
fn persistent_file(text: &str) -> Result<PathBuf, String> {
    let is_process_specific = ["/dev/stdin", "/dev/fd/", "/proc/self/"]
        .iter()
        .any(|prefix| text.starts_with(prefix));
    if text == "-" || is_process_specific {
        return Err("specify a regular file, because the host reads it again for each call".into());
    }
    flags::absolute_path(text)
}

impl Create {
    pub(super) fn into_request(self) -> (String, Settings) {
        let (name, mut settings) = self.common.into_request();
        settings.size = self.size;
        settings.parameters = self.parameter.into_iter().collect();
        (name, settings)
    }
}

impl Import {
    pub(super) fn into_request(self) -> (String, Settings) {
        let (name, mut settings) = self.common.into_request();
        settings.handle = Some(self.handle);
        settings.attributes = self.attribute.into_iter().collect();
        (name, settings)
    }
}

impl Common {
    fn into_request(self) -> (String, Settings) {
        let settings = Settings {
            driver: self.driver,
            block: self.block,
            fs_type: self.fs_type.unwrap_or_default(),
            mount_flags: self.mount_flag,
            access_mode: self.access_mode,
            secrets_file: self.secrets_file,
            ..Settings::default()
        };
        (self.name, settings)
    }
}
