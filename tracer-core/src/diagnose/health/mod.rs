//! Health is earned. A part of the client's way that was not shown to work is a gap, and a gap that the client cannot
//! do without makes the verdict inconclusive.

mod lookups;
mod probes;
mod stand_ins;
mod steps;

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
};

use serde::Serialize;

pub use self::{
    lookups::LookupGap,
    probes::{blind_nodes, of_part, proves_health},
};
use crate::{
    case::Case,
    journey::{Hop, Journey, redirects::Redirect},
    model::{DataRule, HttpProxy, Link, Pod, ProbeId, Process, RateLimit, RoutedBackend, Routing},
    path::{Fetch, Trace, proxies::Application},
    recording::{Mode, NoAgents},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum WayPart {
    /// Where calls start.
    Client,
    Dns,
    /// From a client to one of the target's addresses.
    Path,
    FullSize,
    /// A sidecar, a forward proxy, a load balancer or an Ingress controller.
    Proxy,
    Tls,
    Server,
}

pub struct Gap<'a> {
    pub case: &'a Case<'a>,
    pub kind: GapKind<'a>,
    pub is_required: bool,
}

pub enum GapKind<'a> {
    CutShort,
    /// Only the API was read.
    NoAgents(&'a NoAgents),
    /// Nothing failed, and no probe shows that the target works.
    NoProof {
        is_policy_isolated: bool,
    },
    /// These nodes' agents stopped during the trace.
    AgentsLost(Vec<&'a str>),
    AgentsNeverStarted(Vec<&'a str>),
    /// Its node has no namespace with its address, and no other pod to probe from.
    UnseenClient(&'a Pod),
    /// These probes failed while the cluster changed, as the clause says.
    Disturbed {
        change: String,
        journeys: Vec<&'a Journey<'a>>,
    },
    /// They got through only when TCP sent again. The first one's first packet ended on this reduced node.
    Resent {
        journeys: Vec<&'a Journey<'a>>,
        node: &'a str,
    },
    /// A socket load balancer sent it past the NodePort that it was for.
    NodePortSkipped(&'a Journey<'a>),
    /// It was for its sender's own address and drew "packet too big", which such a connection may not heed.
    TooBigForOwnCall(&'a Journey<'a>),
    /// More probes would have used up this node's rate limit.
    HeldBack {
        endpoint: SocketAddr,
        node: &'a str,
        limit: &'a RateLimit,
    },
    /// The handshake passed this hop, where a rule may stop the data that would follow.
    DataUntested(&'a Journey<'a>, &'a Hop<'a>, &'a DataRule),
    Lookup(LookupGap<'a>),
    /// The client's proxy answered, and no probe could be sent past it.
    ProxyHidesWay(&'a Journey<'a>, Redirect<'a>),
    /// The server's proxy answered, and may have no application to forward to.
    ProxyHidesServer(&'a Journey<'a>, Redirect<'a>, Application),
    /// The way before it and behind it works, and nothing was seen to pass through it.
    ProxySkipped(&'a Journey<'a>, Redirect<'a>),
    BeyondForwardProxy(&'a HttpProxy),
    /// No pod of this route's controller is on a traced node.
    ControllerUntraced(&'a Routing),
    BackendUntested(&'a RoutedBackend, &'a str),
    /// The route may lead to the wrong Service.
    RefusedBehindRoute {
        fetch: Fetch<'a>,
        routing: &'a Routing,
        status: u16,
        alike: Vec<Fetch<'a>>,
    },
    NoRequestAnswered,
    /// The handshake failed before its certificate could be judged.
    CertificateUnchecked(Fetch<'a>),
    /// The planner left a step out, and recorded why.
    LeftOut(&'a str),
    /// A rule takes a node's port away from this process of the node's own.
    ShadowedServer(&'a Journey<'a>, &'a Process),
    /// The hosts file of the machine that calls this node's kubelet gives the node another address.
    MisplacedNode {
        caller: &'a str,
        node: &'a str,
        address: IpAddr,
    },
    /// The client's pod runs containers whose bridge takes larger packets than the pod's own device.
    NestedNetwork {
        inner: &'a Link,
        outer: &'a Link,
    },
}

impl<'a> GapKind<'a> {
    const fn required(self, case: &'a Case<'a>) -> Gap<'a> {
        Gap { case, kind: self, is_required: true }
    }

    pub const fn part(&self) -> WayPart {
        match self {
            Self::AgentsLost(_)
            | Self::AgentsNeverStarted(_)
            | Self::UnseenClient(_)
            | Self::NestedNetwork { .. } => WayPart::Client,
            Self::Lookup(_) | Self::MisplacedNode { .. } => WayPart::Dns,
            Self::CutShort
            | Self::NoAgents(_)
            | Self::NoProof { .. }
            | Self::Disturbed { .. }
            | Self::Resent { .. }
            | Self::NodePortSkipped(_)
            | Self::HeldBack { .. }
            | Self::DataUntested(..)
            | Self::LeftOut(_) => WayPart::Path,
            Self::ProxyHidesWay(..)
            | Self::ProxySkipped(..)
            | Self::BeyondForwardProxy(_)
            | Self::ControllerUntraced(_)
            | Self::RefusedBehindRoute { .. } => WayPart::Proxy,
            Self::TooBigForOwnCall(_) => WayPart::FullSize,
            Self::CertificateUnchecked(_) => WayPart::Tls,
            Self::ProxyHidesServer(..)
            | Self::BackendUntested(..)
            | Self::NoRequestAnswered
            | Self::ShadowedServer(..) => WayPart::Server,
        }
    }
}

/// For a trace in which nothing is wrong or unclear, in the order of the client's way. `by_design` are the probes that
/// are meant to fail.
pub fn of_trace<'a>(trace: &'a Trace<'a>, by_design: &HashSet<ProbeId>) -> Vec<Gap<'a>> {
    let whole = &trace.whole.case;
    if let Some(gap) = no_agents(whole) {
        return vec![gap];
    }
    let mut gaps = Vec::new();
    if let Some(later_steps) = trace.later_steps(false) {
        if !whole.recording.finished {
            return vec![GapKind::CutShort.required(whole)];
        }
        gaps.extend(lookups::of_step(trace, by_design).map(|gap| GapKind::Lookup(gap).required(whole)));
        gaps.extend(steps::of_answers(&later_steps).map(|kind| kind.required(whole)));
        gaps.extend(left_out(trace));
    }
    if whole.setup.mode != Mode::Watch {
        gaps.extend(blind_nodes(whole));
        gaps.extend(probes::unseen_clients(whole).map(|kind| kind.required(whole)));
        for case in trace.parts().map(|part| &part.case) {
            let kinds = probes::held_back(case)
                .into_iter()
                .chain(stand_ins::of(case))
                .chain(steps::skipped_proxy(trace, case));
            gaps.extend(kinds.map(|kind| kind.required(case)));
            gaps.extend(probes::untested_data(case));
        }
    }
    gaps
}

/// The steps that could not be followed. A real request passes them all, and so makes up for that.
pub fn left_out<'a>(trace: &'a Trace<'a>) -> Vec<Gap<'a>> {
    let case = &trace.whole.case;
    if let Some(gap) = no_agents(case) {
        return vec![gap];
    }
    let is_required = !case.recording.steps.sends_requests();
    let kinds = trace.later_steps(false).into_iter().flat_map(|later_steps| steps::left_out(&later_steps));
    kinds.map(|kind| Gap { case, kind, is_required }).collect()
}

/// It stands for every other gap.
pub fn no_agents<'a>(case: &'a Case<'a>) -> Option<Gap<'a>> {
    Some(GapKind::NoAgents(case.recording.steps.no_agents.as_ref()?).required(case))
}
