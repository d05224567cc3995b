//! Parses the values of flags.

use std::fmt;
use std::path::{Component, PathBuf};
use std::str::FromStr;

use bytesize::ByteSize;

/// The `NAMESPACE/NAME` of a pod or a PersistentVolumeClaim.
#[derive(Debug, Clone)]
pub(crate) struct NamespacedName {
    pub(crate) namespace: String,
    pub(crate) name: String,
}

impl FromStr for NamespacedName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.split('/').collect::<Vec<_>>()[..] {
            [namespace, name] if !namespace.is_empty() && !name.is_empty() => Ok(Self {
                namespace: namespace.to_owned(),
                name: name.to_owned(),
            }),
            _ => Err("expected NAMESPACE/NAME, such as default/web"),
        }
    }
}

impl fmt::Display for NamespacedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.name)
    }
}

/// A ResourceClaim, written as `[NAMESPACE/]NAME[:UID]`. The UID defaults to the name.
#[derive(Debug, Clone)]
pub(crate) struct Claim {
    pub(crate) namespace: String,
    pub(crate) name: String,
    pub(crate) uid: String,
}

impl FromStr for Claim {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (namespace, rest) = text.split_once('/').unwrap_or(("default", text));
        let (name, uid) = rest.split_once(':').unwrap_or((rest, rest));
        if [namespace, name, uid].contains(&"") {
            return Err("the namespace, name and UID must not be empty");
        }
        Ok(Self {
            namespace: namespace.into(),
            name: name.into(),
            uid: uid.into(),
        })
    }
}

/// Parses the `KEY=VALUE` of a flag.
pub(crate) fn key_value(text: &str) -> Result<(String, String), &'static str> {
    let Some((key, value)) = text.split_once('=') else {
        return Err("expected KEY=VALUE");
    };
    Ok((key.into(), value.into()))
}

/// Parses a size such as `10Gi`, `500M` or `1.5GiB`, into bytes.
pub(crate) fn size(text: &str) -> Result<u64, &'static str> {
    match text.trim().parse() {
        // Sizes in CSI are signed 64-bit integers.
        Ok(ByteSize(bytes)) if (1..=i64::MAX as u64).contains(&bytes) => Ok(bytes),
        _ => Err("expected a size above zero, such as 500Mi or 10Gi"),
    }
}

/// Parses a size as Docker does, where every unit is a power of 1024: `500m` is 500 MiB.
pub(crate) fn docker_size(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let without_bytes = text.strip_suffix('b').unwrap_or(&text);
    if without_bytes.ends_with(['k', 'm', 'g', 't', 'p']) {
        return size(&format!("{without_bytes}i"));
    }
    size(&text)
}

/// Parses a user ID or a group ID.
pub(crate) fn numeric_id(text: &str) -> Result<u32, &'static str> {
    let id = text.parse().ok().filter(|id| *id != u32::MAX);
    id.ok_or("expected a number such as 1000, because names differ between images")
}

/// Parses permission bits in octal.
pub(crate) fn file_mode(text: &str) -> Result<u32, &'static str> {
    let mode = u32::from_str_radix(text.strip_prefix("0o").unwrap_or(text), 8).ok();
    mode.filter(|mode| *mode <= 0o7777)
        .ok_or("expected an octal mode such as 0770; in YAML, put it in quotes")
}

/// Parses a socket path. It accepts `unix://`, because drivers usually take their endpoint as a
/// URL.
pub(crate) fn socket_path(text: &str) -> Result<&str, &'static str> {
    let path = text.strip_prefix("unix://").unwrap_or(text);
    if path.is_empty() || path.contains("://") {
        return Err("expected the path of a Unix socket, with or without unix://");
    }
    Ok(path)
}

/// Makes a path absolute, because the host has a different working directory.
pub(crate) fn absolute_path(text: &str) -> Result<PathBuf, String> {
    let mut path = PathBuf::new();
    for part in std::path::absolute(text)
        .map_err(|error| error.to_string())?
        .components()
    {
        if part == Component::ParentDir {
            // `..` after a symlink is the parent of the symlink's target, so resolve the path.
            #[expect(clippy::disallowed_methods, reason = "no runtime has started yet")]
            let resolved = path.join(part).canonicalize();
            path = resolved.map_err(|error| format!("{}: {error}", path.display()))?;
        } else {
            path.push(part);
        }
    }
    Ok(path)
}

#[cfg(test)]
mod tests {
    use super::{docker_size, size};

    #[test]
    fn every_unit_of_a_docker_size_is_a_power_of_1024() {
        for text in [
            "500m",
            "500M",
            "500MB",
            "500Mi",
            "500 MiB",
            "524288000",
            "524288000b",
        ] {
            assert_eq!(docker_size(text), Ok(500 << 20), "{text}");
        }
        assert_eq!(docker_size("1.5g"), Ok(3 << 29));
    }

    #[test]
    fn a_size_accepts_decimal_and_binary_units() {
        let sizes =
            ["1024", "1Ki", "1k", "1.5Gi", "2G", "2GiB", "3m"].map(|text| size(text).unwrap());
        assert_eq!(
            sizes,
            [1024, 1024, 1000, 3 << 29, 2_000_000_000, 2 << 30, 3_000_000]
        );

        for text in ["", "0", "-1Gi", "big", "1 2", "99999999999Pi"] {
            assert!(size(text).is_err(), "{text}");
        }
    }
}
