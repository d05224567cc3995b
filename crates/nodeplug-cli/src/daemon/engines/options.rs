//! The options of `podman volume create` and `docker volume create`.

use std::collections::BTreeMap;

use nodeplug::csi::AccessMode;
use nodeplug::volume::{DataSource, ReclaimPolicy};
use nodeplug_util::spelling::suggest;

use crate::control::volumes::Settings;
use crate::flags;

const KNOWN_OPTIONS: [&str; 16] = [
    "class",
    "driver",
    "size",
    "parameter.KEY",
    "fs-type",
    "mount-flags",
    "access-mode",
    "secrets-file",
    "reclaim-policy",
    "from-snapshot",
    "from-volume",
    "uid",
    "gid",
    "mode",
    "handle",
    "attribute.KEY",
];

/// Parses the options. An error names the option, but never includes a value that may be secret.
pub(super) fn parse(options: BTreeMap<String, String>) -> Result<Settings, String> {
    let podman_option = options.get("o").cloned().unwrap_or_default();
    let mut settings = Settings::default();
    for (key, value) in options {
        let invalid_option = |reason: &str| format!("the option {key} is not valid: {reason}");
        match key.as_str() {
            "driver" => settings.driver = value,
            "size" => settings.size = Some(flags::docker_size(&value).map_err(invalid_option)?),
            "fs-type" => settings.fs_type = value,
            "mount-flags" => {
                settings
                    .mount_flags
                    .extend(value.split(',').map(String::from));
            }
            "access-mode" => match value.parse() {
                Ok(mode) => settings.access_mode = mode,
                Err(error) => return Err(invalid_option(&error.to_string())),
            },
            "secrets-file" => settings.secrets_file = Some(value.into()),
            "class" => settings.class = Some(value),
            "reclaim-policy" => {
                settings.reclaim_policy = Some(value.parse().map_err(invalid_option)?)
            }
            "from-snapshot" | "from-volume" if settings.source.is_some() => {
                return Err("give either from-snapshot or from-volume, not both".into());
            }
            "from-snapshot" => settings.source = Some(DataSource::Snapshot(value)),
            "from-volume" => settings.source = Some(DataSource::Volume(value)),
            "uid" => settings.uid = Some(flags::numeric_id(&value).map_err(invalid_option)?),
            "gid" => settings.gid = Some(flags::numeric_id(&value).map_err(invalid_option)?),
            "mode" => settings.mode = Some(parse_mode(&value).map_err(invalid_option)?),
            "handle" => settings.handle = Some(value),
            _ if let Some(key) = key.strip_prefix("parameter.") => {
                settings.parameters.insert(key.to_owned(), value);
            }
            _ if let Some(key) = key.strip_prefix("attribute.") => {
                settings.attributes.insert(key.to_owned(), value);
            }
            "o" if value.split(',').all(is_handled_by_podman) => {}
            "o" => {
                return Err(invalid_option(
                    "it takes only timeout=SECONDS; use size, uid, gid, mode and mount-flags",
                ));
            }
            _ if is_derived_by_podman(&key, &podman_option) => {}
            _ => {
                // Compare the prefix of `parameters.KEY` alone.
                let name = key
                    .split_once('.')
                    .map_or(key.clone(), |(prefix, _)| format!("{prefix}.KEY"));
                let advice = suggest(&name, "options", &KNOWN_OPTIONS);
                return Err(format!("unknown option {key:?}; {advice}"));
            }
        }
    }

    if settings.access_mode == AccessMode::ReadWriteOncePod {
        return Err(
            "containers share one mount, so ReadWriteOncePod cannot be enforced; use ReadWriteOnce"
                .into(),
        );
    }
    let has_create_options =
        settings.size.is_some() || !settings.parameters.is_empty() || settings.source.is_some();
    if settings.handle.is_some() && has_create_options {
        return Err(
            "handle imports an existing volume, so omit size, parameter.KEY and from-…".into(),
        );
    }
    if settings.handle.is_some() && settings.reclaim_policy == Some(ReclaimPolicy::Delete) {
        return Err("the host never deletes an imported volume, so omit reclaim-policy".into());
    }
    if settings.handle.is_none() && !settings.attributes.is_empty() {
        return Err("attribute.KEY requires handle; a new volume takes parameter.KEY".into());
    }
    Ok(settings)
}

/// Parses `mode`. Compose reads an unquoted `0770` as a number, and sends it in decimal as `504`,
/// which is also a valid mode in octal. So a mode is accepted only if it cannot be such a number: it
/// starts with a zero, or gives the owner full access when it is read in octal.
fn parse_mode(text: &str) -> Result<u32, &'static str> {
    const OWNER_BITS: u32 = 0o700;
    match flags::file_mode(text) {
        Ok(mode) if text.starts_with('0') || mode & OWNER_BITS == OWNER_BITS => Ok(mode),
        _ => Err(
            "write it in octal with a leading zero, and in a Compose file put it in quotes: \"0770\"",
        ),
    }
}

/// Returns whether Podman derived `key` from its own option `o`. For example, Podman adds `TIMEOUT`
/// when the user passes `o=timeout=5`. Such a key can be ignored, because `o` itself is checked.
fn is_derived_by_podman(key: &str, podman_option: &str) -> bool {
    podman_option.split_terminator(',').any(|part| {
        let name = part.split('=').next().unwrap_or_default();
        name.to_uppercase() == key
    })
}

/// Returns whether Podman itself handles this part of `o`. Any other part, such as `ro` or
/// `size=1G`, would have no effect.
fn is_handled_by_podman(part: &str) -> bool {
    part.is_empty() || part.starts_with("timeout=")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_error(options: &[(&str, &str)]) -> Option<String> {
        let options = options
            .iter()
            .map(|&(key, value)| (key.into(), value.into()));
        parse(options.collect()).err()
    }

    #[test]
    fn a_mode_that_compose_has_converted_to_decimal_is_refused() {
        for mode in [
            0o700, 0o750, 0o755, 0o770, 0o775, 0o777, 0o1777, 0o2770, 0o2775,
        ] {
            assert!(parse_mode(&mode.to_string()).is_err(), "{mode:o}");
            assert_eq!(parse_mode(&format!("{mode:o}")), Ok(mode));
        }
        assert_eq!(parse_mode("0550"), Ok(0o550));
    }

    #[test]
    fn a_misspelled_option_gets_the_nearest_one() {
        for (key, nearest) in [
            ("clas", "class"),
            ("reclaimPolicy", "reclaim-policy"),
            ("parameters.a", "parameter.KEY"),
        ] {
            let error = parse_error(&[(key, "a")]).unwrap();
            assert!(
                error.ends_with(&format!("did you mean {nearest}?")),
                "{error}"
            );
        }
    }

    #[test]
    fn an_upper_case_option_from_the_user_is_refused() {
        for options in [&[("SIZE", "1G")][..], &[("SIZE", "1G"), ("o", "timeout=5")]] {
            let error = parse_error(options).unwrap();
            assert!(error.contains("unknown option \"SIZE\""), "{error}");
        }
    }

    #[test]
    fn an_option_that_podman_derives_from_o_is_accepted_only_if_o_is_valid() {
        assert_eq!(parse_error(&[("TIMEOUT", "5"), ("o", "timeout=5")]), None);

        let error = parse_error(&[("SIZE", "1G"), ("o", "size=1G")]).unwrap();
        assert!(error.contains("use size, uid"), "{error}");
    }
}
