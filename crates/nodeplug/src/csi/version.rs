//! The kubelet's rules for choosing among a CSI driver's versions.

pub(super) fn choose(versions: &[String]) -> Result<&str, String> {
    let parsed = versions.iter().filter_map(|text| Some((parse(text)?, text.as_str())));
    let highest = parsed.filter(|(numbers, _)| numbers.first() == Some(&1)).max_by(|a, b| a.0.cmp(&b.0));
    highest
        .map(|(_, text)| text)
        .ok_or_else(|| format!("unsupported versions {versions:?}; list a 1.x, like \"1.0.0\""))
}

/// An optional `v`, then two or more numbers, then anything.
fn parse(text: &str) -> Option<Vec<u64>> {
    let text = text.trim_start();
    let text = text.strip_prefix('v').unwrap_or(text);
    let numeric = text.split(|c: char| !c.is_ascii_digit() && c != '.').next()?;
    let numbers = numeric.split('.').take_while(|part| !part.is_empty()).map(|part| part.parse().ok());
    let numbers: Vec<u64> = numbers.collect::<Option<_>>()?;
    let leading_zero = text.starts_with('0') && !text.starts_with("0.");
    (numbers.len() >= 2 && !leading_zero).then_some(numbers)
}

#[cfg(test)]
mod tests {
    fn choose(versions: &[&str]) -> Option<String> {
        super::choose(&versions.iter().map(|v| v.to_string()).collect::<Vec<_>>()).ok().map(Into::into)
    }

    #[test]
    fn the_highest_of_major_one_wins() {
        assert_eq!(choose(&["0.3.0", "1.2", "v1.10.0-rc1", "2.0.0", "junk"]).unwrap(), "v1.10.0-rc1");
        assert_eq!(choose(&[" 1.0"]).unwrap(), " 1.0");
    }

    #[test]
    fn others_are_refused() {
        for versions in
            [&[][..], &["1"], &["v1"], &["1."], &["01.0"], &["0.3.0"], &["2.0.0"], &["1.99999999999999999999"]]
        {
            assert_eq!(choose(versions), None, "{versions:?}");
        }
    }
}
