//! Splits the reply to `ListVolumes` or `ListSnapshots` into pages.

use tonic::{Result, Status};

/// A token is this prefix followed by the last ID of the previous page. Unlike an index, it skips
/// no entry when another entry is deleted between two pages.
const TOKEN_PREFIX: &str = "after:";

/// Returns the requested page of `entries`, and the token for the next page. That token is empty on
/// the last page.
pub(super) fn select_page<T>(
    mut entries: Vec<T>,
    id_of: impl Fn(&T) -> &str,
    max_entries: i32,
    token: &str,
) -> Result<(Vec<T>, String)> {
    let Ok(max_entries) = usize::try_from(max_entries) else {
        return Err(Status::invalid_argument("max_entries is negative"));
    };
    if !token.is_empty() {
        let Some(last_id) = token.strip_prefix(TOKEN_PREFIX) else {
            return Err(Status::aborted(
                "starting_token is not valid; start again without one",
            ));
        };
        entries.retain(|entry| id_of(entry) > last_id);
    }
    entries.sort_by(|a, b| id_of(a).cmp(id_of(b)));

    if max_entries == 0 || entries.len() <= max_entries {
        return Ok((entries, String::new()));
    }
    entries.truncate(max_entries);
    let next_token = format!("{TOKEN_PREFIX}{}", id_of(&entries[max_entries - 1]));
    Ok((entries, next_token))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(ids: &[&'static str], max: i32, token: &str) -> Result<(Vec<&'static str>, String)> {
        select_page(ids.to_vec(), |id| id, max, token)
    }

    #[test]
    fn a_deletion_between_two_pages_hides_no_entry() {
        let (first, token) = page(&["c", "a", "b"], 2, "").unwrap();
        let (second, token) = page(&["c", "b"], 2, &token).unwrap();

        assert_eq!((first, second, &*token), (vec!["a", "b"], vec!["c"], ""));
    }

    #[test]
    fn a_foreign_token_and_a_negative_limit_are_refused() {
        assert_eq!(
            page(&["a"], 0, "7").unwrap_err().code(),
            tonic::Code::Aborted
        );
        assert_eq!(
            page(&["a"], -1, "").unwrap_err().code(),
            tonic::Code::InvalidArgument
        );
    }
}
