//! Compares the shape of JSON output with the shape that was released. A shape consists of the keys
//! and the types of their values. The values themselves are not compared.

use std::mem::discriminant;

use serde_json::{Value, json};

#[track_caller]
pub(super) fn assert_shape(actual: &Value, released: &Value) {
    assert!(
        matches_shape(actual, released),
        "{actual:#}\ndoes not have every key and type of the released shape\n{released:#}"
    );
}

/// Whether `actual` has every key of `released`, with a value of the same type. Each item of a
/// list in `released` must match at least one item of the same list in `actual`.
fn matches_shape(actual: &Value, released: &Value) -> bool {
    match (actual, released) {
        (Value::Object(actual), Value::Object(released)) => {
            released
                .iter()
                .all(|(key, released)| match actual.get(key) {
                    Some(actual) => matches_shape(actual, released),
                    None => false,
                })
        }
        (Value::Array(actual), Value::Array(released)) => released
            .iter()
            .all(|released| actual.iter().any(|actual| matches_shape(actual, released))),
        _ => discriminant(actual) == discriminant(released),
    }
}

#[test]
fn output_may_gain_keys() {
    let released = json!({"list": [{"key": 1}]});
    assert_shape(&json!({"list": [{"key": 2, "new": true}]}), &released);
}

#[test]
fn output_may_not_lose_a_key_or_change_its_type() {
    let released = json!({"list": [{"key": 1}]});
    for changed in [
        json!({}),
        json!({"list": []}),
        json!({"list": [{}]}),
        json!({"list": [{"key": "1"}]}),
    ] {
        assert!(!matches_shape(&changed, &released), "{changed}");
    }
}
