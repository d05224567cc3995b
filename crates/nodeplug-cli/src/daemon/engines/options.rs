//! The options of `podman volume create` and `docker volume create`.

use std::collections::BTreeMap;

use nodeplug::csi::AccessMode;

use crate::control::volumes::Settings;
use crate::flags;

const KNOWN: &str = "driver, size, parameter.KEY, fs-type, mount-flags, access-mode, \
                     secrets-file, handle and attribute.KEY";
/// Podman derives these options from its own option `o`, which it also passes on.
const ADDED_BY_PODMAN: [&str; 6] = ["UID", "GID", "SIZE", "INODES", "NOQUOTA", "TIMEOUT"];

/// Parses the options. An error names the option, but never includes a value that may be secret.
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
            "o" if value.split(',').all(is_handled_by_podman) => {}
            "o" => {
                return Err(invalid(
                    "it takes only timeout=SECONDS; use size and mount-flags",
                ));
            }
            _ if ADDED_BY_PODMAN.contains(&key.as_str()) => {}
            _ => return Err(format!("unknown option {key:?}; the options are: {KNOWN}")),
        }
    }

    if settings.access_mode == AccessMode::ReadWriteOncePod {
        return Err(
            "containers share one mount, so ReadWriteOncePod cannot be enforced; use ReadWriteOnce"
                .into(),
        );
    }
    let is_for_creating = settings.size.is_some() || !settings.parameters.is_empty();
    if settings.handle.is_some() && is_for_creating {
        return Err("handle imports an existing volume, so omit size and parameter.KEY".into());
    }
    if settings.handle.is_none() && !settings.attributes.is_empty() {
        return Err("attribute.KEY requires handle; a new volume takes parameter.KEY".into());
    }
    Ok(settings)
}

/// Returns whether Podman itself handles this part of `o`. Any other part, such as `ro` or
/// `size=1G`, would have no effect.
fn is_handled_by_podman(part: &str) -> bool {
    part.is_empty() || part.starts_with("timeout=")
}
