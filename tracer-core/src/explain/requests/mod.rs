//! What each source tried, step by step.

mod behind;

use std::{hash::Hash, time::Duration};

use itertools::Itertools as _;
use serde::Serialize;

use self::behind::{controller_step, dial_request, http_steps};
use super::Diagnosis;
use crate::{
    dns::{
        lookup::{Lookup, LookupOutcome},
        survey::Resolution,
    },
    journey::{Ending, Journey, Origin, Recipient},
    model::{Goal, HttpResult, ProbeId, Protocol, Purpose, Source, Style, name_in_words},
    path::{self, Fetch, TracePart},
    recording::{Recording, Role},
    words::list,
};

pub struct ClientRequest<'a> {
    pub source: &'a Source,
    /// A name or an address, with its port if it has one.
    pub to: String,
    /// Each leads to the next.
    pub steps: Vec<RequestStep<'a>>,
    /// It is the call that was asked about, and none to a server behind that.
    pub is_clients: bool,
}

pub struct RequestStep<'a> {
    pub kind: StepKind<'a>,
    pub outcome: StepOutcome,
    pub detail: String,
    pub probes: Vec<ProbeId>,
    pub time: Option<Duration>,
}

pub enum StepKind<'a> {
    Resolve(&'a Resolution<'a>),
    /// With whose socket took the probes, if one did.
    Connect(Option<Recipient>),
    Tls(Option<&'a HttpResult>),
    Http(Option<&'a HttpResult>),
    /// The connection that something in between opens for the client.
    Proxy,
}

impl StepKind<'_> {
    pub const fn word(&self) -> &'static str {
        match self {
            Self::Resolve(_) => "dns",
            Self::Connect(_) => "connect",
            Self::Tls(_) => "tls",
            Self::Http(_) => "http",
            Self::Proxy => "proxy",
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
    Tls,
    Http,
}

impl Tested {
    pub const fn words(self) -> &'static str {
        match self {
            Self::Dns => "DNS answers",
            Self::Tcp => "TCP handshakes",
            Self::Udp => "UDP datagrams",
            Self::FullSize => "full-size packets",
            Self::Tls => "TLS",
            Self::Http => "HTTP requests",
        }
    }
}

impl Diagnosis<'_> {
    pub fn tested(&self) -> Vec<Tested> {
        let of_part = |part: &TracePart| {
            let is_dns_step = part.is_dns_step();
            let sent = part
                .case
                .journeys
                .iter()
                .filter(|each| each.origin() == Origin::Sent && !each.probe.aim.is_auxiliary());
            let of_probe = sent.map(move |each| match (each.probe.style, each.probe.protocol) {
                _ if is_dns_step => Tested::Dns,
                (Style::Padded(_), _) => Tested::FullSize,
                (_, Protocol::Tcp) => Tested::Tcp,
                _ => Tested::Udp,
            });
            of_probe.collect_vec()
        };
        let steps = &self.case().recording.steps;
        let of_requests =
            steps.results.values().flat_map(|result| &result.times).filter_map(|(stage, _)| match stage {
                crate::model::HttpStage::Tls => Some(Tested::Tls),
                crate::model::HttpStage::Response => Some(Tested::Http),
                _ => None,
            });
        let of_dials = steps.dials.iter().map(|_| Tested::Tcp);
        self.parts().flat_map(of_part).chain(of_requests).chain(of_dials).sorted().dedup().collect()
    }

    pub fn requests(&self) -> Vec<ClientRequest<'_>> {
        let (recording, goal) = (self.case().recording, &self.case().setup.subject.goal);
        let url = recording.steps.call.as_ref().map(|call| call.url.to_string());
        let port = if let Goal::Name { port, .. } = *goal { port } else { None };
        let mut fetches = path::fetches(&self.trace.steps)
            .filter(|each| !matches!(each.request.purpose, Purpose::Repeat { .. } | Purpose::Greeting { .. }))
            .collect_vec();
        let mut requests = Vec::new();

        for resolution in self.trace.survey.iter().flat_map(|survey| &survey.resolutions) {
            let source = &resolution.client.source;
            let parts = self.trace.steps.iter().filter(|part| part.case.recording.role().is_none());
            let calls = parts
                .flat_map(|part| {
                    part.calls().filter(|each| each.probe.source == *source && part.is_goal(each))
                })
                .collect_vec();
            let mut steps = vec![resolve_step(recording, resolution)];
            if port.is_some() {
                let own = fetches
                    .extract_if(.., |each| each.is_front() && each.journey.probe.source == *source)
                    .collect_vec();
                steps.extend(self.client_steps(&calls, &own));
            }
            let named = || {
                format!("{}{}", resolution.name, port.map_or(String::new(), |(_, port)| format!(":{port}")))
            };
            requests.push(ClientRequest {
                source,
                to: url.clone().unwrap_or_else(named),
                steps,
                is_clients: true,
            });
        }

        let is_listed = |part: &&TracePart| match part.case.recording.role() {
            None => part.case.recording.part.is_none() || port.is_none() || self.trace.survey.is_none(),
            Some(role) => matches!(role, Role::Backend(_) | Role::BehindBalancer(_)),
        };
        for part in self
            .parts()
            .filter(is_listed)
            .filter(|part| !part.is_dns_step() || std::ptr::eq(*part, &raw const self.trace.whole))
        {
            let key =
                |each: &Journey| (each.probe.source.clone(), each.probe.as_called().to, each.probe.protocol);
            let mut groups = part.calls().into_group_map_by(|each| key(each));
            for first in part.calls() {
                let Some(calls) = groups.remove(&key(first)) else { continue };
                let own = fetches.extract_if(.., |each| key(each.journey) == key(first)).collect_vec();
                let is_clients =
                    part.is_goal(first) && part.case.recording.role().is_none() && recording.steps.is_used();
                let steps = match own.first() {
                    _ if is_clients => self.client_steps(&calls, &own),
                    Some(fetch) => [connect_step(&calls)]
                        .into_iter()
                        .chain(http_steps(Some(fetch), fetch.request.url.is_tls))
                        .collect(),
                    None => connect_steps(&calls),
                };
                let to = url
                    .clone()
                    .filter(|_| is_clients)
                    .unwrap_or_else(|| first.probe.as_called().to.to_string());
                requests.push(ClientRequest { source: &first.probe.source, to, steps, is_clients });
            }
        }

        requests.extend(fetches.iter().map(|fetch| {
            let (probe, connect) = (fetch.journey.probe, connect_step(&[fetch.journey]));
            let steps =
                [connect].into_iter().chain(http_steps(Some(fetch), fetch.request.url.is_tls)).collect();
            ClientRequest { source: &probe.source, to: probe.to.to_string(), steps, is_clients: false }
        }));
        requests.extend(recording.steps.dials.iter().map(|dial| dial_request(recording, dial)));
        requests
    }

    /// From the connection on. Of several real requests, the one that failed is shown.
    fn client_steps<'s>(&self, calls: &[&Journey], fetches: &[Fetch<'s>]) -> Vec<RequestStep<'s>> {
        let (record, mut steps) = (&self.case().recording.steps, connect_steps(calls));
        if let Some(call) = record.call.as_ref().filter(|call| call.expected.is_some()) {
            steps.extend(http_steps(fetches.iter().min_by_key(|each| each.is_ok()), call.url.is_tls));
        }
        steps.extend(controller_step(self));
        steps
    }
}

/// A client's own proxy answers first, and the probes took the way behind it.
fn connect_steps<'a>(calls: &[&Journey]) -> Vec<RequestStep<'a>> {
    let step = connect_step(calls);
    let proxy = calls
        .first()
        .filter(|first| first.probe.protocol == Protocol::Tcp && first.taken_at_source().is_none())
        .and_then(|first| {
            let source = &first.probe.source;
            first.recording.steps.as_proxy.get(&(source.host.clone(), source.netns))
        });
    let Some(proxy) = proxy else { return vec![step] };
    let (kind, detail) =
        (StepKind::Connect(Some(Recipient::Proxy)), format!("its own proxy, on port {}", proxy.port()));
    vec![
        RequestStep { kind, outcome: StepOutcome::Ok, detail, probes: Vec::new(), time: None },
        RequestStep { kind: StepKind::Proxy, ..step },
    ]
}

fn resolve_step<'a>(recording: &Recording, resolution: &'a Resolution<'a>) -> RequestStep<'a> {
    let lookup = &resolution.lookup;
    let outcome = match lookup.outcome {
        LookupOutcome::Resolved => StepOutcome::Ok,
        // Any answer shows that the upstream is there.
        LookupOutcome::NotFound if resolution.is_upstream_test => StepOutcome::Ok,
        LookupOutcome::NotFound | LookupOutcome::Failed => StepOutcome::Failed,
        LookupOutcome::Unfinished => StepOutcome::NotTried,
    };
    let probes = lookup.exchanges().filter_map(|each| each.probe).collect_vec();
    // The tries of one name overlap, and each name waits for the one before.
    let waited = |id: ProbeId| {
        let record = recording.cases().find_map(|case| case.probes.get(&id))?;
        Some(Duration::from_nanos(record.closed.as_ref()?.1.saturating_sub(record.sent_ns)))
    };
    let by_name = lookup
        .exchanges()
        .filter_map(|each| Some((&each.query.question.name, waited(each.probe?)?)))
        .into_grouping_map()
        .max();
    let time = by_name.into_values().reduce(Duration::saturating_add);
    RequestStep { kind: StepKind::Resolve(resolution), outcome, detail: summary(lookup), probes, time }
}

fn summary(lookup: &Lookup) -> String {
    let failure = lookup
        .tries
        .iter()
        .find_map(|each| Some(format!("{}: {}", name_in_words(&each.name), each.failure()?)));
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

fn connect_step<'a>(journeys: &[&Journey]) -> RequestStep<'a> {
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
        time: journeys.iter().filter_map(|each| each.round_trip()).max().filter(|_| failed.is_none()),
    }
}

impl<'a> TracePart<'a> {
    fn calls(&self) -> impl Iterator<Item = &Journey<'a>> {
        self.case.journeys.iter().filter(|each| {
            each.origin() == Origin::Sent
                && !each.is_padded()
                && !each.probe.aim.is_auxiliary()
                && !each.probe.aim.is_way_back()
        })
    }

    fn is_goal(&self, journey: &Journey) -> bool {
        matches!(self.case.setup.subject.goal, Goal::Address { to, .. } if to == journey.probe.as_called().to)
    }
}
