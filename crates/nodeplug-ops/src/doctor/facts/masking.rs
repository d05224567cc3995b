//! Hides the secrets in other programs' messages.

const SECRET_KEYS: [&str; 5] = ["password=", "passwd=", "pass=", "secret=", "token="];

/// Replaces each value that is labelled as a secret, as in a mount option or a URL's query.
pub(crate) fn mask_secrets(text: &str) -> String {
    let lower_case = text.to_ascii_lowercase();
    let (mut masked, mut done) = (String::new(), 0);
    for (index, _) in text.match_indices('=') {
        let start = index + 1;
        if start > done
            && SECRET_KEYS
                .iter()
                .any(|key| lower_case[..start].ends_with(key))
        {
            let length = text[start..]
                .find([' ', ',', '&', '\n'])
                .unwrap_or(text.len() - start);
            masked += &text[done..start];
            masked += "[redacted]";
            done = start + length;
        }
    }
    masked + &text[done..]
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_labelled_values_are_masked_and_masking_twice_changes_nothing() {
        let masked = mask_secrets("-o vers=3,Password=a=b token=é");

        assert_eq!(masked, "-o vers=3,Password=[redacted] token=[redacted]");
        assert_eq!(mask_secrets(&masked), masked);
    }
}
