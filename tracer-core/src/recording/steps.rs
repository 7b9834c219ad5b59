//! What a recording holds about the steps that follow the first handshake.

use std::{collections::BTreeMap, net::SocketAddr};

use serde::{Deserialize, Serialize};

use super::Recording;
use crate::model::{
    ControlPlane, Dial, HttpRequest, HttpResult, IngressName, NetnsId, ProbeId, Routing, Sighting, UrlCall,
};

/// An agent stops at a part of this.
const MAX_REAL_SIGHTINGS: usize = 40_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum StepEntry {
    Url(UrlCall),
    Role(u32, Role),
    Routing(Routing),
    ControlPlane(ControlPlane),
    Dial(Dial),
    /// Something answers for the destination, and the way behind it could not be tested. With the reason.
    Untested(String),
    /// What was not checked for want of a permission or an answer of the API, as a sentence.
    Unchecked(String),
    NoAgents(NoAgents),
}

/// No agent can be started, so the answer rests on the API alone.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NoAgents {
    /// As a clause.
    pub why: String,
    /// A command that would start some.
    pub next: Option<String>,
    /// The pods that `--from` names, as `namespace/name`.
    pub clients: Vec<String>,
}

/// What a part is for, if it is not the client's own lookup or call.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    /// From a controller to the endpoints of one of this object's backends.
    Backend(IngressName),
    /// The Service behind the load balancer of this name, which answers handshakes by itself.
    BehindBalancer(String),
    /// Real requests. Nothing else is sent for it.
    Http,
    /// A real packet that was dropped.
    Seen,
    /// In a check: from other nodes to a closed port on this one.
    Pair(String),
    /// In a check: to this outside host.
    Egress(String),
    /// In a check: a Service of this workload, which wants no pods.
    ScaledToZero(String),
    /// A call that this pod's log or Events say has failed.
    Lead(String),
}

#[derive(Clone, Debug, Default)]
pub struct StepRecord {
    pub call: Option<UrlCall>,
    pub roles: BTreeMap<u32, Role>,
    pub routing: Option<Routing>,
    pub control_plane: Option<ControlPlane>,
    pub dials: Vec<Dial>,
    pub untested: Vec<String>,
    pub unchecked: Vec<String>,
    pub no_agents: Option<NoAgents>,
    pub requests: BTreeMap<ProbeId, HttpRequest>,
    pub results: BTreeMap<ProbeId, HttpResult>,
    /// By host and namespace: the proxy whose identity its probes have taken.
    pub as_proxy: BTreeMap<(String, NetnsId), SocketAddr>,
    /// Real packets, with the host that saw each.
    pub traffic: Vec<(String, Sighting)>,
}

impl StepRecord {
    pub(super) fn apply(&mut self, entry: StepEntry) {
        match entry {
            StepEntry::Url(call) => self.call = Some(call),
            StepEntry::Role(part, role) => drop(self.roles.insert(part, role)),
            StepEntry::Routing(routing) => self.routing = Some(routing),
            StepEntry::ControlPlane(control_plane) => self.control_plane = Some(control_plane),
            StepEntry::Dial(dial) => self.dials.push(dial),
            StepEntry::Untested(why) => self.untested.push(why),
            StepEntry::Unchecked(what) => self.unchecked.push(what),
            StepEntry::NoAgents(no_agents) => self.no_agents = Some(no_agents),
        }
    }

    pub(super) fn add_traffic(&mut self, host: String, sighting: Sighting) {
        if self.traffic.len() < MAX_REAL_SIGHTINGS {
            self.traffic.push((host, sighting));
        }
    }

    /// Whether there is more to the trace than its first handshakes.
    pub fn is_used(&self) -> bool {
        self.call.is_some()
            || self.routing.is_some()
            || self.control_plane.is_some()
            || !self.roles.is_empty()
            || !self.untested.is_empty()
            || !self.unchecked.is_empty()
    }

    pub fn sends_requests(&self) -> bool {
        self.call.as_ref().is_some_and(|call| call.expected.is_some())
    }
}

impl Recording {
    pub fn role(&self) -> Option<&Role> {
        self.steps.roles.get(&self.part.as_ref()?.index)
    }

    /// The parts that are done, or the trace itself if it has probes of its own.
    pub fn cases(&self) -> impl Iterator<Item = &Self> + Clone {
        std::iter::once(self).chain(&self.sealed)
    }
}
