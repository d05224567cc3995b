//! The options of `podman volume create` and `docker volume create`.

use std::collections::BTreeMap;

use nodeplug::csi::AccessMode;

use crate::control::volumes::Settings;
use crate::flags;

const KNOWN: &str = "driver, size, parameter.KEY, fs-type, mount-flags, access-mode, \
                     secrets-file, handle and attribute.KEY";
/// Podman makes these of its own option `o`, which it passes on too.
const MADE_BY_PODMAN: [&str; 6] = ["UID", "GID", "SIZE", "INODES", "NOQUOTA", "TIMEOUT"];

/// The error names the option, and never has the value of one that may be secret.
pub(super) fn parse(options: BTreeMap<String, String>) -> Result<Settings, String> {
    let mut settings = Settings::default();
    for (key, value) in options {
        let invalid = |reason: &str| format!("the option {key} is not valid: {reason}");
        match key.as_str() {
            "driver" => settings.driver = value,
            "size" => settings.size = Some(flags::size(&value).map_err(invalid)?),
            "fs-type" => settings.fs_type = value,
            "mount-flags" => {
                settings
                    .mount_flags
                    .extend(value.split(',').map(String::from));
            }
            "access-mode" => match value.parse() {
                Ok(mode) => settings.access_mode = mode,
                Err(error) => return Err(invalid(&error.to_string())),
            },
            "secrets-file" => settings.secrets_file = Some(value.into()),
            "handle" => settings.handle = Some(value),
            _ if let Some(key) = key.strip_prefix("parameter.") => {
                settings.parameters.insert(key.to_owned(), value);
            }
            _ if let Some(key) = key.strip_prefix("attribute.") => {
                settings.attributes.insert(key.to_owned(), value);
            }
            "o" if value.split(',').all(is_for_podman_alone) => {}
            "o" => {
                return Err(invalid(
                    "it takes only timeout=SECONDS; use size and mount-flags",
                ));
            }
            _ if MADE_BY_PODMAN.contains(&key.as_str()) => {}
            _ => return Err(format!("there is no option {key:?}; these are: {KNOWN}")),
        }
    }

    if settings.access_mode == AccessMode::ReadWriteOncePod {
        return Err(
            "containers share one mount, so ReadWriteOncePod cannot be kept; use ReadWriteOnce"
                .into(),
        );
    }
    let is_for_creating = settings.size.is_some() || !settings.parameters.is_empty();
    if settings.handle.is_some() && is_for_creating {
        return Err("a volume with a handle exists, and takes no size or parameter".into());
    }
    if settings.handle.is_none() && !settings.attributes.is_empty() {
        return Err("attributes go with a handle; a new volume takes parameter.KEY".into());
    }
    Ok(settings)
}

/// Any other part of `o`, such as `ro` or `size=1G`, would have no effect.
fn is_for_podman_alone(part: &str) -> bool {
    part.is_empty() || part.starts_with("timeout=")
}
