//! What follows the handshake: an Ingress's route, the API server's own call, TLS, and the answer to a request.

pub mod api_server;
pub mod greeting;
pub mod http;
pub mod mesh;

use itertools::Itertools as _;

use self::{api_server::Unreached, greeting::WithheldGreeting, http::Failure};
use super::{Blame, Cause, Conclusion, Mechanism, Standing};
use crate::{
    model::{ApiCaller, BackendState, Dial, HttpFailure, HttpStage, IngressRule, RoutedBackend},
    path::{Fetch, LaterSteps, fetches},
};

pub enum CallFault<'a> {
    /// An Ingress or an HTTPRoute names a Service or a port that does not exist.
    MissingBackend(&'a RoutedBackend),
    /// No controller takes this rule.
    RefusedRoute(&'a IngressRule),
    ApiServer(&'a Dial, Unreached<'a>),
    /// The request stalled, and completed once the client announced at most this segment size.
    LargeRepliesLost(Fetch<'a>, u32),
    /// It stalled, and whether a repeat completed did not depend on its segment size.
    StallsAtTimes(Fetch<'a>),
    Tls(Fetch<'a>, &'a HttpFailure),
    /// The API server would refuse this certificate when it calls that webhook.
    Certificate(Fetch<'a>, &'a ApiCaller, &'a HttpFailure),
    Greeting(WithheldGreeting<'a>),
    Mesh(Fetch<'a>, mesh::Proxy<'a>),
    Http(Fetch<'a>, Failure<'a>),
}

pub fn conclude(steps: LaterSteps<'_>) -> Vec<Conclusion<'_>> {
    let mut faults = broken_routes(&steps);
    faults.extend(
        steps
            .record()
            .dials
            .iter()
            .filter_map(|dial| Some(CallFault::ApiServer(dial, api_server::check(&steps, dial)?))),
    );

    faults.extend(steps.certificate_checks().filter_map(|(fetch, caller)| {
        let (_, failure) = fetch.result.failure.as_ref()?;
        failure.is_bad_certificate().then_some(CallFault::Certificate(fetch, caller, failure))
    }));
    faults.extend(
        fetches(steps.parts).filter_map(|fetch| greeting::check(&steps, fetch)).map(CallFault::Greeting),
    );

    let of_backends =
        steps.fetches().filter(|fetch| !fetch.is_front()).filter_map(|fetch| check_request(&steps, fetch));
    let of_backends = of_backends.collect_vec();
    // What the front says of a fault behind it is only a symptom.
    let has_fault_behind = steps.has_cause
        || steps.has_broken_route()
        || of_backends.iter().any(|fault| {
            matches!(fault, CallFault::Http(..) | CallFault::Mesh(..)) && fault.blame(&steps).is_fault()
        });
    let of_fronts = steps.fetches().filter(Fetch::is_front).filter_map(|fetch| check_request(&steps, fetch));
    faults.extend(of_backends);
    faults.extend(
        of_fronts.filter(|fault| {
            !(has_fault_behind && matches!(fault, CallFault::Http(..) | CallFault::Mesh(..)))
        }),
    );

    let conclusions = faults.into_iter().map(|fault| {
        let probes = Vec::from_iter(fault.fetch().map(|fetch| fetch.journey.probe.id));
        Conclusion::new(steps.whole, Mechanism::Call(steps, fault), probes)
    });
    conclusions.collect()
}

fn broken_routes<'a>(steps: &LaterSteps<'a>) -> Vec<CallFault<'a>> {
    let Some(routing) = steps.record().routing.as_ref().filter(|_| steps.has_broken_route()) else {
        return Vec::new();
    };
    let missing = routing
        .backends
        .iter()
        .filter(|each| matches!(each.state, BackendState::NoService(_) | BackendState::NoPort(_)));
    let missing = missing.map(CallFault::MissingBackend).collect_vec();
    // A controller refuses a route for a missing backend too, which says less.
    if missing.is_empty() && routing.rules.iter().all(|rule| rule.refusal.is_some()) {
        routing.rules.iter().map(CallFault::RefusedRoute).collect()
    } else {
        missing
    }
}

/// In the order in which a request meets them: packet size, TLS, HTTP.
fn check_request<'a>(steps: &LaterSteps<'a>, fetch: Fetch<'a>) -> Option<CallFault<'a>> {
    stalled(steps, fetch).or_else(|| match &fetch.result.failure {
        Some((HttpStage::Tls, failure))
            if !fetch.is_behind_controller()
                && !matches!(
                    failure,
                    HttpFailure::TimedOut | HttpFailure::Refused(_) | HttpFailure::NotSent(_)
                ) =>
        {
            Some(CallFault::Tls(fetch, failure))
        }
        _ => {
            let failure = http::check(steps, &fetch)?;
            let by_proxy = mesh::check(steps, &fetch).map(|proxy| CallFault::Mesh(fetch, proxy));
            Some(by_proxy.unwrap_or(CallFault::Http(fetch, failure)))
        }
    })
}

/// `None` unless it stalled, and a repeat completed.
fn stalled<'a>(steps: &LaterSteps<'a>, fetch: Fetch<'a>) -> Option<CallFault<'a>> {
    if !fetch.result.has_stalled() || steps.has_seen_drop(fetch.server()) {
        return None;
    }
    // Only one client's request to a server is repeated, and it stands for the others.
    let alike =
        steps.fetches().filter(|other| other.result.has_stalled() && other.server() == fetch.server());
    alike.map(|other| steps.repeats(other.journey.probe.id)).find_map(|repeats| {
        let sizes =
            repeats.iter().map(|(mss, repeat)| (mss.unwrap_or(u32::MAX), repeat.result.failure.is_none()));
        let largest_passing =
            sizes.clone().filter(|&(_, is_complete)| is_complete).map(|(mss, _)| mss).max()?;
        let stalling = sizes.filter(|&(_, is_complete)| !is_complete).map(|(mss, _)| mss).collect_vec();
        let depends_on_size =
            stalling.contains(&u32::MAX) && stalling.iter().all(|&mss| mss > largest_passing);
        Some(if depends_on_size {
            CallFault::LargeRepliesLost(fetch, largest_passing)
        } else {
            CallFault::StallsAtTimes(fetch)
        })
    })
}

impl<'a> CallFault<'a> {
    const fn fetch(&self) -> Option<&Fetch<'a>> {
        match self {
            Self::LargeRepliesLost(fetch, _)
            | Self::StallsAtTimes(fetch)
            | Self::Tls(fetch, _)
            | Self::Certificate(fetch, ..)
            | Self::Greeting(WithheldGreeting { through: fetch, .. })
            | Self::Mesh(fetch, _)
            | Self::Http(fetch, _) => Some(fetch),
            Self::MissingBackend(_) | Self::RefusedRoute(_) | Self::ApiServer(..) => None,
        }
    }

    pub fn blame(&self, steps: &LaterSteps) -> Blame<'a> {
        match self {
            Self::MissingBackend(RoutedBackend { object, backend, .. }) => {
                Blame::elsewhere(Cause::RouteMisconfigured)
                    .key((object, &backend.namespace, &backend.service, &backend.port))
                    .inferred()
            }
            Self::RefusedRoute(rule) => {
                Blame::elsewhere(Cause::RouteMisconfigured).key(&rule.object).inferred()
            }
            Self::ApiServer(dial, Unreached::NeverArrives(node)) => Blame::elsewhere(Cause::LostBetweenNodes)
                .key(("API server", dial.to.port()))
                .involving([*node])
                .inferred()
                .located(),
            Self::ApiServer(..) => Blame::elsewhere(Cause::LostBetweenNodes).standing(Standing::Unclear),
            Self::LargeRepliesLost(fetch, _) => Blame::elsewhere(Cause::Mtu)
                .key(("replies", fetch.server()))
                .involving([fetch.journey.probe.source.host.as_str()]),
            Self::StallsAtTimes(_) => Blame::elsewhere(Cause::Mtu).standing(Standing::Unclear),
            Self::Tls(fetch, failure) => Blame::elsewhere(Cause::Tls)
                .key(failure)
                .involving(fetch.node())
                .proven_if(!matches!(failure, HttpFailure::Error(_))),
            // Without a bundle the API server trusts its own system's authorities, which were not read.
            Self::Certificate(fetch, caller, failure) => Blame::elsewhere(Cause::Tls)
                .key((&caller.object, failure))
                .of_server((&fetch.request.url, failure))
                .involving(fetch.node())
                .proven_if(caller.authorities.is_some() || **failure != HttpFailure::Untrusted),
            Self::Greeting(withheld) => withheld.blame(),
            Self::Mesh(_, proxy) => Blame::on(proxy.node, Cause::Sidecar).key(&proxy.topic),
            Self::Http(fetch, failure) => Blame::elsewhere(Cause::HttpError)
                .key((fetch.server(), failure))
                .involving(fetch.node())
                .standing(failure.standing(http::has_logged_reason(steps, fetch))),
        }
    }
}
