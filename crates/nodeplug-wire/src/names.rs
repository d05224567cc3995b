//! The rules of Kubernetes for the names that plugins choose.

/// A name that breaks a rule. The message states the rule.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{name:?} is not a valid {what}: {rule}")]
pub struct InvalidName {
    name: String,
    what: &'static str,
    rule: &'static str,
}

fn require(
    holds: bool,
    name: &str,
    what: &'static str,
    rule: &'static str,
) -> Result<(), InvalidName> {
    if holds {
        Ok(())
    } else {
        Err(InvalidName {
            name: name.chars().take(320).collect(),
            what,
            rule,
        })
    }
}

/// Checks the name of a CSI or DRA driver.
pub fn check_driver_name(name: &str) -> Result<(), InvalidName> {
    let valid = name.len() <= 63 && is_subdomain(&name.to_ascii_lowercase());
    let rule = "use 1 to 63 letters, digits, '-' and '.', like disk.example.com";
    require(valid, name, "driver name", rule)
}

/// Checks the name of a device plugin's resource.
pub fn check_resource_name(name: &str) -> Result<(), InvalidName> {
    let what = "resource name";
    require(
        !name.contains("kubernetes.io/"),
        name,
        what,
        "kubernetes.io is reserved; use a domain of your own",
    )?;
    require(
        !name.starts_with("requests."),
        name,
        what,
        "it may not start with \"requests.\"",
    )?;
    // Quotas put this prefix in front, and the result has to be valid too.
    let valid = name.contains('/') && is_qualified(&format!("requests.{name}"));
    require(
        valid,
        name,
        what,
        "use a lower-case domain, a '/' and a name of up to 63 characters, like example.com/gpu",
    )
}

/// Checks the name of a Node.
pub fn check_node_name(name: &str) -> Result<(), InvalidName> {
    require(
        is_subdomain(name),
        name,
        "node name",
        "use lower-case letters, digits, '-' and '.'",
    )
}

/// Checks a label key, or any other qualified name. `what` says what the name is for.
pub fn check_qualified_name(name: &str, what: &'static str) -> Result<(), InvalidName> {
    let rule = "use an optional lower-case domain and '/', then 1 to 63 letters, digits, '-', '_' and '.' \
                that start and end with a letter or digit";
    require(is_qualified(name), name, what, rule)
}

/// Checks the value of a label.
pub fn check_label_value(value: &str) -> Result<(), InvalidName> {
    let rule =
        "use up to 63 letters, digits, '-', '_' and '.' that start and end with a letter or digit";
    require(
        value.is_empty() || is_short_name(value),
        value,
        "label value",
        rule,
    )
}

fn is_qualified(name: &str) -> bool {
    match name.split_once('/') {
        Some((prefix, name)) => is_subdomain(prefix) && is_short_name(name),
        None => is_short_name(name),
    }
}

fn is_short_name(name: &str) -> bool {
    name.len() <= 63 && is_word(name, "-_.")
}

fn is_subdomain(name: &str) -> bool {
    name.len() <= 253
        && !name.contains(|c: char| c.is_ascii_uppercase())
        && name.split('.').all(|label| is_word(label, "-"))
}

fn is_word(word: &str, allowed_inside: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    word.starts_with(alphanumeric)
        && word.ends_with(alphanumeric)
        && word
            .chars()
            .all(|c| alphanumeric(c) || allowed_inside.contains(c))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn driver_names() {
        for name in ["a", "Disk.Example.com", "a-b.c", &"a".repeat(63)] {
            assert_eq!(check_driver_name(name), Ok(()));
        }
        for name in [
            "",
            "a_b",
            "-a",
            "a.",
            "a..b",
            "a.-b",
            "../a",
            "é",
            &"a".repeat(64),
        ] {
            assert!(check_driver_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn resource_names() {
        for name in [
            "example.com/gpu",
            "a/B_c.d",
            &format!("{}/x", "a".repeat(244)),
        ] {
            assert_eq!(check_resource_name(name), Ok(()));
        }
        let too_long = format!("{}/x", "a".repeat(245));
        for name in [
            "gpu",
            "/gpu",
            "a/",
            "a/b/c",
            "A/b",
            "x.kubernetes.io/gpu",
            "requests.a/b",
            &too_long,
        ] {
            assert!(check_resource_name(name).is_err(), "{name}");
        }
    }

    #[test]
    fn label_values() {
        assert_eq!(check_label_value(""), Ok(()));
        assert_eq!(check_label_value("us-east_1.a"), Ok(()));
        assert!(check_label_value("two words").is_err());
    }
}
