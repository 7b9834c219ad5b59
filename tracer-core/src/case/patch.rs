//! A JSON patch of one API object, as a `kubectl` command.

use std::fmt;

use serde_json::{Value, json};

use super::proposal::{Edits, Opens, Proposal};
use crate::{model::ObjectName, words::quote};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Patch {
    pub object: ObjectName,
    /// Up to the object's name.
    pub command: String,
    pub operations: Vec<Value>,
}

impl Patch {
    pub fn with(mut self, operation: &str, path: &str, value: impl serde::Serialize) -> Self {
        self.operations.push(json!({"op": operation, "path": path, "value": value}));
        self
    }

    /// For a patch that lets in nobody whom a filter kept out.
    pub fn repair(self) -> Proposal {
        let command = Proposal::repair(Edits::Object(self.object.clone()), self.to_string());
        Proposal { patch: Some(self), ..command.through_api() }
    }

    pub fn opening(self, opens: Opens) -> Proposal {
        self.repair().which_opens(opens)
    }
}

impl fmt::Display for Patch {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} --type=json -p {}", self.command, quote(&json!(self.operations).to_string()))
    }
}
