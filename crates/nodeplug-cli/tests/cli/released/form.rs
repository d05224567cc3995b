//! Compares JSON output with its released form. Only the keys and the types of their values are
//! compared.

use std::mem::discriminant;

use serde_json::{Value, json};

#[track_caller]
pub(super) fn assert_form(actual: &Value, released: &Value) {
    assert!(
        keeps_form(actual, released),
        "{actual:#}\nhas lost a part of\n{released:#}"
    );
}

/// Whether `actual` has every key of `released`, with a value of the same type. Each released item
/// of a list must be matched by some actual item.
fn keeps_form(actual: &Value, released: &Value) -> bool {
    match (actual, released) {
        (Value::Object(actual), Value::Object(released)) => {
            released
                .iter()
                .all(|(key, released)| match actual.get(key) {
                    Some(actual) => keeps_form(actual, released),
                    None => false,
                })
        }
        (Value::Array(actual), Value::Array(released)) => released
            .iter()
            .all(|released| actual.iter().any(|actual| keeps_form(actual, released))),
        _ => discriminant(actual) == discriminant(released),
    }
}

#[test]
fn a_form_may_gain_keys() {
    let released = json!({"list": [{"key": 1}]});
    assert_form(&json!({"list": [{"key": 2, "new": true}]}), &released);
}

#[test]
fn a_form_may_not_lose_or_change_a_key() {
    let released = json!({"list": [{"key": 1}]});
    for changed in [
        json!({}),
        json!({"list": []}),
        json!({"list": [{}]}),
        json!({"list": [{"key": "1"}]}),
    ] {
        assert!(!keeps_form(&changed, &released), "{changed}");
    }
}
