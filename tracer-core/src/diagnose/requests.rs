//! What each source tried, step by step.

use itertools::Itertools as _;
use serde::Serialize;

use super::Diagnosis;
use crate::{
    dns::{
        lookup::{Lookup, LookupOutcome},
        survey::Resolution,
    },
    journey::{Ending, Journey, Origin, Recipient},
    model::{Aim, Goal, ProbeId, Protocol, Source, Style},
    words::list,
};

pub struct ClientRequest<'d, 'a> {
    pub source: &'a Source,
    /// A name or an address, with its port if it has one.
    pub to: String,
    /// Each leads to the next.
    pub steps: Vec<RequestStep<'d, 'a>>,
}

pub struct RequestStep<'d, 'a> {
    pub kind: StepKind<'d, 'a>,
    pub outcome: StepOutcome,
    pub detail: String,
    pub probes: Vec<ProbeId>,
}

pub enum StepKind<'d, 'a> {
    Resolve(&'d Resolution<'a>),
    /// With whose socket took the probes, if one did.
    Connect(Option<Recipient>),
}

impl StepKind<'_, '_> {
    pub const fn word(&self) -> &'static str {
        match self {
            Self::Resolve(_) => "dns",
            Self::Connect(_) => "connect",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum StepOutcome {
    Ok,
    Failed,
    NotTried,
}

/// What a trace has put to the test.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Tested {
    Dns,
    Tcp,
    Udp,
    FullSize,
}

impl Tested {
    pub const fn words(self) -> &'static str {
        match self {
            Self::Dns => "DNS answers",
            Self::Tcp => "TCP handshakes",
            Self::Udp => "UDP datagrams",
            Self::FullSize => "full-size packets",
        }
    }
}

impl<'a> Diagnosis<'a> {
    #[doc(hidden)]
    pub fn tested(&self) -> Vec<Tested> {
        let of_part = |part: &Self| {
            let is_dns_step = part.is_dns_step();
            let sent = part
                .case
                .journeys
                .iter()
                .filter(|each| each.origin() == Origin::Sent && each.probe.aim != Aim::Tunnel);
            let of_probe = sent.map(move |each| match (each.probe.style, each.probe.protocol) {
                _ if is_dns_step => Tested::Dns,
                (Style::Padded(_), _) => Tested::FullSize,
                (_, Protocol::Tcp) => Tested::Tcp,
                _ => Tested::Udp,
            });
            of_probe.collect_vec()
        };
        self.parts().flat_map(of_part).sorted().dedup().collect()
    }

    #[doc(hidden)]
    pub fn requests(&self) -> Vec<ClientRequest<'_, 'a>> {
        let is_call = |each: &&Journey| {
            each.origin() == Origin::Sent
                && !each.is_padded()
                && !matches!(each.probe.aim, Aim::Tunnel | Aim::WayBack)
        };
        let port = if let Goal::Name { port, .. } = self.case.setup.subject.goal { port } else { None };
        let by_name = self.survey.iter().flat_map(|survey| &survey.resolutions).map(|resolution| {
            let source = &resolution.client.source;
            let calls = self.steps.iter().filter(|part| !part.is_dns_step()).flat_map(|part| {
                let Goal::Address { to, .. } = part.case.setup.subject.goal else { return Vec::new() };
                part.case
                    .journeys
                    .iter()
                    .filter(is_call)
                    .filter(|each| (&each.probe.source, each.probe.to) == (source, to))
                    .collect()
            });
            let connect = port.map(|_| connect_step(&calls.collect_vec()));
            let to =
                format!("{}{}", resolution.name, port.map_or(String::new(), |(_, port)| format!(":{port}")));
            ClientRequest {
                source,
                to,
                steps: [resolve_step(resolution)].into_iter().chain(connect).collect(),
            }
        });
        let key = |each: &Journey<'a>| (&each.probe.source, each.probe.to, each.probe.protocol);
        let mut calls = self.case.journeys.iter().filter(is_call).into_group_map_by(|each| key(each));
        let by_address = self.case.journeys.iter().filter_map(|first| {
            let step = connect_step(&calls.remove(&key(first))?);
            Some(ClientRequest {
                source: &first.probe.source,
                to: first.probe.to.to_string(),
                steps: vec![step],
            })
        });
        by_name.chain(by_address).collect()
    }
}

fn resolve_step<'d, 'a>(resolution: &'d Resolution<'a>) -> RequestStep<'d, 'a> {
    let lookup = &resolution.lookup;
    let outcome = match lookup.outcome {
        LookupOutcome::Resolved => StepOutcome::Ok,
        // Any answer shows that the upstream is there.
        LookupOutcome::NotFound if resolution.is_upstream_test => StepOutcome::Ok,
        LookupOutcome::NotFound | LookupOutcome::Failed => StepOutcome::Failed,
        LookupOutcome::Unfinished => StepOutcome::NotTried,
    };
    let probes = lookup.exchanges().filter_map(|each| each.probe).collect();
    RequestStep { kind: StepKind::Resolve(resolution), outcome, detail: summary(lookup), probes }
}

fn summary(lookup: &Lookup) -> String {
    let failure = lookup.tries.iter().find_map(|each| Some(format!("{}: {}", each.name, each.failure()?)));
    match (lookup.outcome, lookup.hit()) {
        (LookupOutcome::Resolved, None) => format!("{}, from the hosts file", list(&lookup.records)),
        (LookupOutcome::Resolved, Some(hit)) if hit.domain.is_some() => {
            format!("{}, as {}", list(&lookup.records), hit.name)
        }
        (LookupOutcome::Resolved, Some(_)) => list(&lookup.records),
        (LookupOutcome::NotFound, _) => {
            format!("no such name ({} tried)", lookup.tries.len())
        }
        (LookupOutcome::Failed, _) => failure.unwrap_or_default(),
        (LookupOutcome::Unfinished, _) => String::new(),
    }
}

fn connect_step<'d, 'a>(journeys: &[&Journey]) -> RequestStep<'d, 'a> {
    let failed = journeys.iter().find(|each| each.has_failed());
    let outcome = match (journeys, failed) {
        ([], _) => StepOutcome::NotTried,
        (_, Some(_)) => StepOutcome::Failed,
        (_, None) => StepOutcome::Ok,
    };
    let recipient = journeys
        .iter()
        .find_map(|each| if let Ending::Delivered(to) = each.ending() { Some(to) } else { None });
    let detail = match failed {
        Some(failed) => format!("{}: {}", failed.probe.to, failed.outcome.word()),
        None => journeys.iter().map(|each| each.probe.to).unique().join(", "),
    };
    RequestStep {
        kind: StepKind::Connect(recipient),
        outcome,
        detail,
        probes: journeys.iter().map(|each| each.probe.id).collect(),
    }
}
