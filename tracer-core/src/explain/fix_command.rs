//! The one check that every command of a fix passes.
//!
//! Reports print only [`FixCommand`]s, and only [`check`] makes one. It refuses a command that edits what a
//! controller owns, and it keeps with the command whom that lets in.

use std::hash::Hash;

use anyhow::Result;
use itertools::Itertools as _;
use serde::{Serialize, Serializer};

use crate::{
    case::{
        Case,
        patch::Patch,
        proposal::{Opens, Place, Proposal},
    },
    dataplane::{NodeView, Owned, owner_of},
};

/// A command that has passed the check.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub struct FixCommand {
    node: Option<String>,
    run: String,
    #[serde(serialize_with = "in_words")]
    opens: Vec<Opens>,
    #[serde(skip)]
    patch: Option<Patch>,
}

/// The error is what the command would have edited, with its owner.
pub(super) fn check(
    case: &Case,
    node_at_fault: Option<&str>,
    proposal: Proposal,
) -> Result<FixCommand, Owned> {
    let node = match proposal.place {
        Place::NodeAtFault => node_at_fault.map(str::to_owned),
        Place::Node(node) => Some(node),
        Place::Api => None,
    };
    let view = NodeView::of(case.recording, node.as_deref().unwrap_or_default());
    if let Some(owned) = owner_of(case, &view, &proposal.edits, proposal.is_in_pod) {
        return Err(owned);
    }
    Ok(FixCommand { node, run: proposal.run, opens: Vec::from_iter(proposal.opens), patch: proposal.patch })
}

impl FixCommand {
    /// Where to run it, as root. `None` for wherever kubectl works.
    pub fn node(&self) -> Option<&str> {
        self.node.as_deref()
    }

    pub fn run(&self) -> &str {
        &self.run
    }

    /// Whom it lets in that was kept out.
    pub fn opens(&self) -> &[Opens] {
        &self.opens
    }

    pub(super) const fn is_patch(&self) -> bool {
        self.patch.is_some()
    }

    /// A patch, together with all of these that patch the same object: a later one could undo an earlier one.
    pub(super) fn joined_with(&self, others: &[Self]) -> Self {
        let Some(own) = &self.patch else { return self.clone() };
        let alike = || {
            others.iter().filter(|each| each.patch.as_ref().is_some_and(|patch| patch.object == own.object))
        };
        let operations = alike().flat_map(|each| &each.patch).flat_map(|patch| &patch.operations);
        let patch = Patch { operations: operations.unique().cloned().collect(), ..own.clone() };
        let opens = alike().flat_map(|each| &each.opens).unique().cloned().collect();
        Self { node: None, run: patch.to_string(), opens, patch: Some(patch) }
    }
}

fn in_words<S: Serializer>(opens: &[Opens], serializer: S) -> Result<S::Ok, S::Error> {
    (!opens.is_empty()).then(|| opens.iter().join("; ")).serialize(serializer)
}
