//! A command that a cause would like to print, with what it edits and whom it lets in.
//!
//! No report can show one. `explain::fix_command` checks it, and only that makes a printable command.

use std::fmt;

use super::{Case, patch::Patch};
use crate::model::{AttachedProgram, NetnsId, ObjectName, Route, RuleHit};

#[derive(Clone, Debug)]
pub struct Proposal {
    pub run: String,
    pub place: Place,
    pub edits: Edits,
    pub opens: Option<Opens>,
    /// It acts in a pod's network namespace, and not in the node's own.
    pub is_in_pod: bool,
    /// What `run` was written from, if it is a JSON patch. Patches of one object are printed as one.
    pub patch: Option<Patch>,
}

/// Where a command is to be run.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    NodeAtFault,
    Node(String),
    /// Wherever kubectl works.
    Api,
}

/// What a command changes.
#[derive(Clone, Debug)]
pub enum Edits {
    /// The chain that holds this rule.
    Chain(RuleHit),
    Program(AttachedProgram),
    /// The settings, peers or permanent entries of the device with this name.
    Device(String),
    /// A root qdisc of this kind.
    Qdisc(String),
    Route(Route),
    Object(ObjectName),
    /// A setting of the machine, or one that a controller takes its orders from.
    Setting,
    /// Something of its own, which it adds beside what is there.
    Addition,
    /// Something that the kernel learns again by itself, such as a conntrack entry.
    Cache,
    /// Nothing: it restarts a process.
    Restart,
}

/// The access that a command grants.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Opens {
    /// The clients that were kept out.
    pub whom: String,
    /// What they can then reach.
    pub what: String,
}

impl Opens {
    pub fn new(what: impl Into<String>, whom: impl Into<String>) -> Self {
        Self { whom: whom.into(), what: what.into() }
    }
}

impl fmt::Display for Opens {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} to {}", self.what, self.whom)
    }
}

impl Proposal {
    /// A command that mends a path, and lets in nobody whom a filter kept out.
    pub const fn repair(edits: Edits, run: String) -> Self {
        Self { run, place: Place::NodeAtFault, edits, opens: None, is_in_pod: false, patch: None }
    }

    /// A repair of a device's settings, peers or permanent entries.
    pub fn on_device(device: &str, run: String) -> Self {
        Self::repair(Edits::Device(device.to_owned()), run)
    }

    /// A repair that adds something of its own.
    pub const fn addition(run: String) -> Self {
        Self::repair(Edits::Addition, run)
    }

    /// A repair of one of the machine's settings.
    pub const fn setting(run: String) -> Self {
        Self::repair(Edits::Setting, run)
    }

    /// A command that lets someone in.
    pub fn opening(edits: Edits, run: String, opens: Opens) -> Self {
        Self::repair(edits, run).which_opens(opens)
    }

    pub fn which_opens(self, opens: Opens) -> Self {
        Self { opens: Some(opens), ..self }
    }

    pub fn on(self, node: &str) -> Self {
        Self { place: Place::Node(node.to_owned()), ..self }
    }

    /// Made to act in one of a node's network namespaces.
    pub fn inside(self, case: &Case, node: &str, netns: NetnsId) -> Self {
        let run = case.command_in(node, netns, &self.run);
        Self { is_in_pod: run != self.run, run, ..self }
    }

    pub fn through_api(self) -> Self {
        Self { place: Place::Api, ..self }
    }
}
