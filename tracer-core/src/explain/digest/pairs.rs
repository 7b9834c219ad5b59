//! What a check found between each two nodes.

use std::collections::BTreeMap;

use super::Digest;
use crate::{explain::Diagnosis, journey::Journey, model::Aim, recording::Role};

/// Of a pair's probes, the last in this order counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum PairState {
    /// A policy keeps the probes from testing it.
    Isolated,
    Ok,
    Unclear,
    Failed,
}

impl PairState {
    pub const fn word(self) -> &'static str {
        match self {
            Self::Isolated => "isolated",
            Self::Ok => "ok",
            Self::Unclear => "unclear",
            Self::Failed => "failed",
        }
    }

    pub(super) fn of(part: &Diagnosis, journey: &Journey) -> Option<Self> {
        if journey.probe.aim != Aim::Pair {
            return None;
        }
        let id = journey.probe.id;
        if part.findings.iter().any(|finding| finding.probes.contains(&id)) {
            return Some(Self::Failed);
        }
        let state = match (journey.has_failed(), part.by_design.contains(&id)) {
            (false, _) => Self::Ok,
            (true, true) => Self::Isolated,
            (true, false) => Self::Unclear,
        };
        (!journey.is_padded()).then_some(state)
    }
}

impl<'a> Digest<'a> {
    /// By the node that sent, and the one that it sent to.
    pub(crate) fn pairs(&self) -> BTreeMap<(&'a str, &'a str), PairState> {
        let mut pairs = BTreeMap::new();
        for part in self.parts.values() {
            let Some(Role::Pair(to)) = part.recording.role() else { continue };
            for each in &part.probes {
                let Some(state) = each.pair_state else { continue };
                let known = pairs.entry((each.probe.source.host.as_str(), to.as_str())).or_insert(state);
                *known = state.max(*known);
            }
        }
        pairs
    }
}
