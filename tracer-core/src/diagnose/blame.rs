//! What a conclusion claims: the cause, the place, and how sure that is. No wording can change these.

use std::hash::{DefaultHasher, Hash, Hasher as _};

use serde::Serialize;

use super::Cause;
use crate::{
    case::Case,
    dataplane::{Job, NodeView},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Healthy,
    Broken,
    Inconclusive,
}

impl Verdict {
    pub(crate) const fn of(has_fault: bool, is_unclear: bool) -> Self {
        match (has_fault, is_unclear) {
            (true, _) => Self::Broken,
            (false, true) => Self::Inconclusive,
            (false, false) => Self::Healthy,
        }
    }

    pub const fn exit_status(self) -> u8 {
        match self {
            Self::Healthy => 0,
            Self::Broken => 1,
            Self::Inconclusive => 3,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Certainty {
    /// The evidence names the rule, setting, object or process.
    Proven,
    /// The failure and its place are certain, and several causes still fit.
    Located,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Basis {
    /// Seen happen to the packet.
    Observed,
    /// Concluded from the state of a node or the API.
    Inferred,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Standing {
    Fault(Certainty),
    /// The probes failed because they are meant to.
    Intended,
    /// It is worth a note, and keeps no client from working.
    Harmless,
    /// It may be a fault, so the target cannot be called healthy.
    Unclear,
}

/// The data that tells one fault from another of its kind, hashed so that data of any type fits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Key(u64);

impl Key {
    pub fn of(data: impl Hash) -> Self {
        let mut hasher = DefaultHasher::new();
        data.hash(&mut hasher);
        Self(hasher.finish())
    }
}

#[derive(Clone)]
pub struct Blame<'a> {
    pub cause: Cause,
    pub standing: Standing,
    pub basis: Basis,
    /// Where the fix goes. `None` for a fault in an API object or between nodes.
    pub node: Option<&'a str>,
    /// Other nodes that the fault touches.
    pub involved: Vec<&'a str>,
    /// Faults with the same cause and key are one finding.
    pub key: Key,
    /// The server or Service whose own fault this is. A check keeps it apart from the other faults of its node.
    pub server: Option<Key>,
}

impl<'a> Blame<'a> {
    /// A proven fault on a node, which was seen to happen to a packet.
    pub fn on(node: &'a str, cause: Cause) -> Self {
        Self { node: Some(node), ..Self::elsewhere(cause) }
    }

    /// The same in an API object or between nodes.
    pub fn elsewhere(cause: Cause) -> Self {
        Self {
            cause,
            standing: Standing::Fault(Certainty::Proven),
            basis: Basis::Observed,
            node: None,
            involved: Vec::new(),
            key: Key::of(()),
            server: None,
        }
    }

    /// A failure that would have this cause if it were not meant to happen.
    pub fn intended(cause: Cause) -> Self {
        Self::elsewhere(cause).standing(Standing::Intended)
    }

    pub fn standing(self, standing: Standing) -> Self {
        Self { standing, ..self }
    }

    pub fn located(self) -> Self {
        self.standing(Standing::Fault(Certainty::Located))
    }

    pub fn proven_if(self, is_proven: bool) -> Self {
        if is_proven { self } else { self.located() }
    }

    pub fn observed_if(self, was_seen: bool) -> Self {
        Self { basis: if was_seen { Basis::Observed } else { Basis::Inferred }, ..self }
    }

    pub fn inferred(self) -> Self {
        self.observed_if(false)
    }

    pub fn key(self, data: impl Hash) -> Self {
        Self { key: Key::of(data), ..self }
    }

    pub fn of_server(self, data: impl Hash) -> Self {
        Self { server: Some(Key::of(data)), ..self }
    }

    pub fn involving(mut self, nodes: impl IntoIterator<Item = &'a str>) -> Self {
        self.involved.extend(nodes);
        self
    }

    /// For a route or a tunnel's entry, which the CNI's agent writes. If that agent is down, it is the cause.
    pub fn or_its_agent(self, case: &Case) -> Self {
        let agent = self.node.and_then(|node| NodeView::of(case.recording, node).agent(Job::Routes));
        match agent.filter(crate::dataplane::AgentState::is_down) {
            Some(agent) => Self { cause: Cause::CniAgent, ..self }.key(agent.name),
            None => self,
        }
    }

    pub const fn is_fault(&self) -> bool {
        matches!(self.standing, Standing::Fault(_))
    }

    /// Whether both are the same fault on the same node.
    pub fn is_like(&self, other: &Self) -> bool {
        self.is_fault()
            && other.is_fault()
            && (self.cause, self.key, self.node) == (other.cause, other.key, other.node)
    }
}
