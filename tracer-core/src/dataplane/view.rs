//! One node's data planes, asked as one.

use std::net::SocketAddr;

use itertools::Itertools as _;

use super::{DEFAULT_PROXY, DataPlane, Meaning, PLANES, Problem, Remedy};
use crate::{
    case::Case,
    journey::{
        Hop, Journey,
        needs::Need,
        rules::{self, NamedRule},
    },
    model::{Host, Protocol, ProxiedFrontend, ServicePort, Source},
    recording::Recording,
};

/// What is known of one node.
pub struct NodeView<'a> {
    pub recording: &'a Recording,
    pub name: &'a str,
    /// The rule that ended the journey in question here. Some data planes show in nothing but their chains' names.
    pub rule: Option<NamedRule<'a>>,
}

impl<'a> NodeView<'a> {
    pub const fn of(recording: &'a Recording, name: &'a str) -> Self {
        Self { recording, name, rule: None }
    }

    pub fn at_end_of(journey: &Journey<'a>) -> Self {
        let (recording, end) = (journey.recording, journey.end());
        Self { recording, name: end.node, rule: rules::rule_behind(recording, end) }
    }

    pub fn host(&self) -> Option<&'a Host> {
        self.recording.host(self.name)
    }

    /// Whether the name of the rule's chain or table begins so.
    pub(super) fn rule_is_under(&self, prefix: &str) -> bool {
        self.rule
            .as_ref()
            .is_some_and(|rule| rule.hit.chain.starts_with(prefix) || rule.hit.table.name.starts_with(prefix))
    }

    pub(super) fn planes(&self) -> impl Iterator<Item = &'static dyn DataPlane> {
        PLANES.iter().copied().filter(|plane| plane.is_on(self))
    }

    pub fn needs(&self) -> impl Iterator<Item = Need> {
        self.planes().flat_map(DataPlane::needs).copied()
    }

    /// `None` unless a data plane here handles Services, and its tables were read.
    pub fn frontends(&self) -> Option<&'a [ProxiedFrontend]> {
        PLANES.iter().find_map(|plane| plane.frontends(self).filter(|_| plane.is_on(self)))
    }

    pub fn backends(&self, protocol: Protocol, frontend: SocketAddr) -> Option<Vec<SocketAddr>> {
        let frontends = self.frontends()?.iter().filter(|each| each.serves(protocol, frontend));
        Some(frontends.flat_map(|each| each.backends.iter().copied()).unique().collect())
    }

    /// Whether any frontend here leads to this address.
    pub fn sends_to(&self, backend: SocketAddr) -> Option<bool> {
        Some(self.frontends()?.iter().any(|frontend| frontend.backends.contains(&backend)))
    }

    /// The name of what handles Services here, or should.
    pub fn service_proxy(&self) -> &'static str {
        self.planes().find(|plane| plane.frontends(self).is_some()).unwrap_or(DEFAULT_PROXY).name()
    }

    pub fn opaque_balancers(&self) -> Vec<String> {
        self.planes().flat_map(|plane| plane.opaque_balancers(self)).collect()
    }

    pub fn meanings(&self, journey: &Journey) -> Vec<Meaning> {
        self.planes().filter_map(|plane| plane.meaning(self, journey)).collect()
    }

    /// A Service proxy that is not running is not detected, and still has to say how to start it.
    pub fn remedy(&self, case: &Case, problem: &Problem) -> Remedy {
        self.planes()
            .chain([DEFAULT_PROXY])
            .find_map(|plane| plane.remedy(case, self, problem))
            .unwrap_or_default()
    }
}

/// The translation that chose a Service's backend, on whichever node.
pub fn backend_choice<'j, 'a>(journey: &'j Journey<'a>) -> Option<&'j Hop<'a>> {
    PLANES.iter().find_map(|plane| {
        plane.backend_choice(journey).filter(|hop| plane.is_on(&NodeView::of(journey.recording, hop.node)))
    })
}

/// What the source's node would choose from for this frontend.
pub fn backends_of(
    recording: &Recording,
    source: &Source,
    port: &ServicePort,
    to: SocketAddr,
) -> Vec<SocketAddr> {
    NodeView::of(recording, &source.host).backends(port.protocol, to).unwrap_or_else(|| {
        port.serving()
            .map(|endpoint| endpoint.address)
            .filter(|address| address.is_ipv6() == to.is_ipv6())
            .collect()
    })
}
