//! The flags that describe a volume.

use std::path::PathBuf;

use anyhow::Context;
use clap::builder::NonEmptyStringValueParser;
use nodeplug::csi::AccessMode;
use nodeplug::volume::{DataSource, ReclaimPolicy};

use super::import_file;
use crate::control::volumes::Settings;
use crate::flags;
use crate::input;
use crate::terminal::exit::InconclusiveError;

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
    /// The StorageClass to take the settings from, among those of `run --classes` [default: the
    /// default class, unless --driver is given]
    #[arg(long, value_name = "NAME")]
    class: Option<String>,
    /// Start with the data of this snapshot
    #[arg(long, value_name = "SNAPSHOT", conflicts_with = "from_volume")]
    from_snapshot: Option<String>,
    /// Start with a copy of this volume's data
    #[arg(long, value_name = "VOLUME")]
    from_volume: Option<String>,
    /// Whether removing the volume deletes its data: Delete or Retain [default: the policy of the
    /// class, or Delete]
    #[arg(long, value_name = "POLICY")]
    reclaim_policy: Option<ReclaimPolicy>,
}

#[derive(Debug, clap::Args)]
pub(super) struct Import {
    #[command(flatten)]
    common: Common,
    /// The driver's ID for the volume, like a PersistentVolume's volumeHandle
    #[arg(long, value_name = "ID", required_unless_present = "file", requires = "driver", value_parser = NonEmptyStringValueParser::new())]
    handle: Option<String>,
    /// Read the settings from the JSON or YAML output of `volume inspect`, or from a
    /// PersistentVolume. Use - for standard input. Other flags override the file
    #[arg(long, short, value_name = "FILE", conflicts_with = "handle")]
    file: Option<PathBuf>,
    /// An entry of the volume's volumeAttributes; can be repeated
    #[arg(long, value_name = "KEY=VALUE", value_parser = flags::key_value)]
    attribute: Vec<(String, String)>,
}

#[derive(Debug, clap::Args)]
struct Common {
    /// The volume's name: letters, digits and _.-
    name: String,
    /// The CSI driver, as listed by `nodeplug status` [default: the driver of the class, or the only
    /// registered driver]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    driver: Option<String>,
    /// The file system type [default: chosen by the driver]
    #[arg(long, value_name = "TYPE")]
    fs_type: Option<String>,
    /// A mount option; can be repeated
    #[arg(long, value_name = "FLAG")]
    mount_flag: Vec<String>,
    /// ReadWriteOnce, ReadWriteOncePod, ReadOnlyMany or ReadWriteMany [default: ReadWriteOnce]
    #[arg(long, value_name = "MODE")]
    access_mode: Option<AccessMode>,
    /// Use the volume as a raw block device, without a file system
    #[arg(long, conflicts_with_all = ["fs_type", "mount_flag", "uid", "gid", "mode"])]
    block: bool,
    /// A file with the driver's secrets: a map in YAML or JSON, or a Secret. Keep the file as long
    /// as the volume exists
    #[arg(long, value_name = "FILE", value_parser = persistent_file)]
    secrets_file: Option<PathBuf>,
    /// The user who owns the volume's top directory
    #[arg(long, value_name = "ID", value_parser = flags::numeric_id)]
    uid: Option<u32>,
    /// The group of the volume's top directory
    #[arg(long, value_name = "ID", value_parser = flags::numeric_id)]
    gid: Option<u32>,
    /// The permissions of the volume's top directory, in octal
    #[arg(long, value_name = "MODE", value_parser = flags::file_mode)]
    mode: Option<u32>,
}

/// Parses `--secrets-file`. It rejects stdin and other paths that are specific to this process,
/// because the host, which is another process, reads the file.
pub(crate) fn persistent_file(text: &str) -> Result<PathBuf, String> {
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
        let settings = Settings {
            size: self.size,
            parameters: self.parameter.into_iter().collect(),
            class: self.class,
            source: (self.from_snapshot.map(DataSource::Snapshot))
                .or(self.from_volume.map(DataSource::Volume)),
            reclaim_policy: self.reclaim_policy,
            ..Settings::default()
        };
        self.common.apply_to(settings)
    }
}

impl Import {
    pub(super) fn into_request(self) -> anyhow::Result<(String, Settings)> {
        let Some(file) = self.file else {
            let settings = Settings {
                handle: self.handle,
                attributes: self.attribute.into_iter().collect(),
                ..Settings::default()
            };
            return Ok(self.common.apply_to(settings));
        };

        let context = || InconclusiveError(format!("cannot import {}", input::display_name(&file)));
        let mut settings = import_file::read(&file).with_context(context)?;
        settings.attributes.extend(self.attribute);
        let (name, settings) = self.common.apply_to(settings);
        import_file::check_nothing_is_redacted(&settings).with_context(context)?;
        Ok((name, settings))
    }
}

impl Common {
    /// Overrides `settings` with the flags that were given.
    fn apply_to(self, mut settings: Settings) -> (String, Settings) {
        settings.driver = self.driver.unwrap_or(settings.driver);
        settings.block |= self.block;
        settings.fs_type = self.fs_type.unwrap_or(settings.fs_type);
        if !self.mount_flag.is_empty() {
            settings.mount_flags = self.mount_flag;
        }
        settings.access_mode = self.access_mode.unwrap_or(settings.access_mode);
        settings.secrets_file = self.secrets_file.or(settings.secrets_file);
        settings.uid = self.uid.or(settings.uid);
        settings.gid = self.gid.or(settings.gid);
        settings.mode = self.mode.or(settings.mode);
        (self.name, settings)
    }
}
