//! Where two versions of an object differ. Only fields that hold no secret show their values.

use std::collections::BTreeMap;

use itertools::Itertools as _;
use serde_json::Value;

use super::Mask;
use crate::model::Difference;

const MAX_DIFFERENCES: usize = 4;
/// Free text, which people put passwords in.
const PRIVATE: [&str; 8] =
    ["annotations", "args", "command", "env", "filters", "headers", "httpHeaders", "queryParams"];
/// They differ between any two pods or revisions.
const GENERATED: [&str; 3] = ["creationTimestamp", "pod-template-hash", "volumeMounts"];

pub fn differences(other: &Value, own: &Value) -> Vec<Difference> {
    let (other, own) = (leaves(other), leaves(own));
    let paths = other.keys().merge(own.keys()).dedup();
    paths.filter_map(|path| difference(path, other.get(path), own.get(path))).take(MAX_DIFFERENCES).collect()
}

/// The same for what was applied, which lacks the defaults that the API has filled in.
pub fn edits(applied: &Value, own: &Value) -> Vec<Difference> {
    let (applied, own) = (leaves(applied), leaves(own));
    let changed = applied.iter().filter_map(|(path, value)| difference(path, Some(value), own.get(path)));
    changed.take(MAX_DIFFERENCES).collect()
}

fn difference(path: &[String], other: Option<&&Value>, own: Option<&&Value>) -> Option<Difference> {
    let is_private = path.last().is_some_and(|key| PRIVATE.contains(&key.as_str()));
    let shown = |value: Option<&&Value>| match value {
        Some(Value::String(text)) => Mask::default().apply(text),
        Some(value) => value.to_string(),
        None => "unset".to_owned(),
    };
    let values = || (!is_private).then(|| (shown(other), shown(own)));
    (other != own).then(|| Difference { path: path.join("."), values: values() })
}

/// By path. A private field counts as one value.
fn leaves(root: &Value) -> BTreeMap<Vec<String>, &Value> {
    let (mut leaves, mut open) = (BTreeMap::new(), vec![(Vec::<String>::new(), root)]);
    while let Some((path, value)) = open.pop() {
        let below = |key: String| [&path[..], &[key]].concat();
        match (path.last().map(String::as_str), value) {
            (Some(key), _) if GENERATED.contains(&key) => {}
            (Some(key), _) if PRIVATE.contains(&key) => drop(leaves.insert(path, value)),
            (_, Value::Object(fields)) => {
                open.extend(fields.iter().map(|(key, each)| (below(key.clone()), each)));
            }
            (_, Value::Array(items)) => {
                open.extend(items.iter().enumerate().map(|(index, each)| (below(index.to_string()), each)));
            }
            (_, Value::Null) => {}
            _ => drop(leaves.insert(path, value)),
        }
    }
    leaves
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_changed_variable_is_named_and_its_value_is_not() {
        let container =
            |image: &str, password: &str| json!({"image": image, "env": [{"name": "A", "value": password}]});
        let expected = [
            Difference { path: "env".to_owned(), values: None },
            Difference { path: "image".to_owned(), values: Some(("web:1".to_owned(), "web:2".to_owned())) },
        ];
        assert_eq!(differences(&container("web:1", "old"), &container("web:2", "new")), expected);
    }

    #[test]
    fn a_default_that_the_api_has_filled_in_is_no_edit() {
        assert_eq!(edits(&json!({"port": 80}), &json!({"port": 80, "protocol": "TCP"})), []);
    }
}
