//! The packets get through, and the server answers with an error, answers nothing, or breaks off.

use itertools::Itertools as _;

use super::{Cause, CauseRule, Conclusion, Hypothesis, Note, Of};
use crate::{
    diagnose::{
        dns_step::ConclusionKind,
        inconclusive,
        later_steps::{Fetch, LaterSteps},
    },
    model::{Expected, SourceKind},
    model::{HttpFailure, Stage},
    words::{list, quote, time},
};

pub const RULE: CauseRule = CauseRule::of_steps(Of(Cause::HttpError), |steps| {
    let conclude = |fetch: Fetch| Some(fetch.conclusion(detect(steps, &fetch)?.describe(steps, &fetch)));
    let (fronts, backends): (Vec<Fetch>, Vec<Fetch>) = steps.fetches().partition(Fetch::is_front);
    let of_backends = backends.into_iter().filter_map(conclude).collect_vec();
    let is_fault = |each: &Conclusion| matches!(each.kind, ConclusionKind::Fault(_));
    // What the front says of a fault behind it is only a symptom.
    let is_explained = steps.has_cause || steps.has_broken_route() || of_backends.iter().any(is_fault);
    of_backends.into_iter().chain(fronts.into_iter().filter(|_| !is_explained).filter_map(conclude)).collect()
});

#[derive(Clone, Copy, Hash)]
enum Failure<'a> {
    Status(u16),
    Hangs(Stage),
    BreaksOff(&'a str),
    /// A forward proxy does not open the tunnel.
    NoTunnel(&'a HttpFailure),
    /// It may speak another protocol to its controller, such as gRPC or a mesh's TLS.
    OtherProtocol,
    Unacknowledged,
    /// The body began so late that its silence shows nothing.
    OutOfTime,
    NotSent(&'a str),
}

fn detect<'a>(steps: &LaterSteps, fetch: &Fetch<'_, 'a>) -> Option<Failure<'a>> {
    let result = fetch.result;
    // A controller may rewrite the path, so a backend's lesser error counts only if the client gets it too.
    let is_passed_on = |status: u16| {
        steps.fetches().any(|front| front.is_front() && !front.is_ok() && front.result.status == Some(status))
    };
    let is_served = |each: &Fetch| match each.result.status {
        Some(401 | 403) => each.request.lacks_secrets,
        status => status.is_some_and(|status| status < 400),
    };
    let is_unrouted = |status: u16| {
        status == 404
            && fetch.expected().is_some_and(Expected::is_default)
            && steps.record().routing.is_some()
    };
    Some(match (result.status, &result.failure) {
        (Some(status), _) if is_replica(fetch) => {
            let is_odd = (status == 404 || status >= 500)
                && steps.fetches().any(|other| is_replica(&other) && is_served(&other));
            is_odd.then_some(Failure::Status(status))?
        }
        _ if is_replica(fetch) || may_want_secrets(steps, fetch) => return None,
        (Some(status), _) if fetch.is_front() && is_unrouted(status) && is_served_directly(steps) => {
            Failure::Status(status)
        }
        (Some(status), _) if fetch.is_behind_controller() && is_passed_on(status) => Failure::Status(status),
        _ if fetch.is_ok() => return None,
        (_, Some((_, HttpFailure::NotSent(why)))) => Failure::NotSent(why),
        // The rules about packets have these.
        (_, Some((Stage::Connect, _))) => return None,
        (_, Some((_, HttpFailure::TimedOut))) if steps.has_seen_drop(fetch.server()) || steps.has_cause => {
            return None;
        }
        (Some(status), _) if !fetch.expected()?.admits(status) => Failure::Status(status),
        (_, Some((_, HttpFailure::TimedOut))) if !result.is_acknowledged => Failure::Unacknowledged,
        (_, Some((Stage::Tunnel, failure))) => Failure::NoTunnel(failure),
        (_, Some((Stage::Body, HttpFailure::TimedOut)))
            if result.time(&[Stage::Body]) < Some(fetch.request.wait / 2) =>
        {
            Failure::OutOfTime
        }
        (_, Some((stage, HttpFailure::TimedOut))) => Failure::Hangs(*stage),
        (None, Some(_)) if fetch.is_behind_controller() => Failure::OtherProtocol,
        (_, Some((_, HttpFailure::Error(error)))) => Failure::BreaksOff(error),
        _ => return None,
    })
}

/// Whether a backend may have answered so only because it got no query and no headers. A 5xx or no answer still
/// counts if the client's request fails too, or if another pod of that Service answers the same request.
fn may_want_secrets(steps: &LaterSteps, fetch: &Fetch) -> bool {
    let is_answered = |each: &Fetch| each.result.status.is_some_and(|status| status < 500);
    let client_fails = steps.fetches().any(|each| each.is_front() && !each.is_ok() && !is_answered(&each));
    let sibling_answers = steps.fetches().any(|each| {
        each.request.lacks_secrets && each.journey.probe.part == fetch.journey.probe.part && each.is_ok()
    });
    let was_read = fetch.result.time(&[Stage::Response]).is_some();
    let is_confirmed = !is_answered(fetch) && (client_fails || sibling_answers);
    fetch.request.lacks_secrets && was_read && !is_confirmed
}

/// Whether it was put to one of the controller's own pods.
fn is_replica(fetch: &Fetch) -> bool {
    let mut pods = fetch.case.recording.steps.routing.iter().flat_map(|routing| &routing.controller);
    fetch.journey.probe.source.kind == SourceKind::Pod
        && !fetch.is_front()
        && fetch
            .case
            .cluster()
            .pod_with(fetch.server().ip())
            .is_some_and(|own| pods.any(|(name, _)| *name == own.full_name()))
}

/// Whether each backend that was asked serves the client's very request.
fn is_served_directly(steps: &LaterSteps) -> bool {
    let backends = steps.fetches().filter(|each| !each.is_front() && !is_replica(each)).collect_vec();
    !backends.is_empty()
        && backends
            .iter()
            .all(|each| !each.request.lacks_secrets && each.result.status.is_some_and(|status| status < 400))
}

/// Advice, if a node has sent a call for an outside load balancer straight to a pod.
pub fn skipped_balancer(steps: &LaterSteps) -> Option<String> {
    steps.fetches().filter(Fetch::is_front).find_map(|Fetch { case, journey, .. }| {
        let (to, node) = (journey.probe.to.ip(), journey.dnat()?.node);
        let mut services =
            steps.parts.iter().filter_map(|part| part.case.service()).chain(steps.whole.service());
        let is_outside =
            services.any(|service| service.balancer_ips.contains(&to)) && case.node_of(to).is_none();
        (is_outside && node == journey.probe.source.host).then(|| {
            format!(
                "The call never reached the load balancer at {to}: {node} sent it straight to the pod. If \
                 the balancer adds a PROXY header or ends TLS, the pod gets what it does not expect. Have \
                 the Service's status give a host name or ipMode: Proxy, or call the Service by a port that \
                 needs neither."
            )
        })
    })
}

impl Failure<'_> {
    fn describe(self, steps: &LaterSteps, fetch: &Fetch) -> ConclusionKind {
        let (server, who) = (fetch.server_in_words(), fetch.journey.probe.source.label());
        let unclear = |summary: String| {
            ConclusionKind::Unclear(Note {
                probe: Some(fetch.journey.probe.id),
                ..Note::new(inconclusive::CODE, summary)
            })
        };
        let waited = |stage: Stage| time(fetch.result.time(&[stage]).unwrap_or_default());
        let does = match self {
            Self::NotSent(why) => return unclear(format!("{who} could not send the request: {why}.")),
            Self::OutOfTime => {
                return unclear(format!(
                    "{server} began to answer shortly before nettrace's time was up. A larger --timeout \
                     shows whether it finishes."
                ));
            }
            Self::Unacknowledged => {
                return unclear(format!(
                    "The connection from {who} to {server} opens, and what is sent on it is never \
                     acknowledged. No traced node was seen to drop it."
                ));
            }
            Self::Status(status @ 502..=504) if fetch.is_front() && steps.lacks_controller() => {
                return unclear(format!(
                    "{server} answers {status}, so the controller may not reach its backends. Its \
                     connections to them could not be tested. A cloud's load balancer also answers so when \
                     its health check fails, which by default expects status 200 for the path /."
                ));
            }
            Self::OtherProtocol => {
                let summary = format!(
                    "Asked directly, {server} gives no HTTP answer ({}). It may speak another protocol to \
                     its controller.",
                    fetch.outcome()
                );
                return ConclusionKind::NoFault(Note::new("not-tested", summary));
            }
            Self::Status(status) => match fetch.expected().filter(|expected| !expected.is_default()) {
                Some(expected) => format!("answers {status}, and {expected} is expected"),
                None => format!("answers {status}"),
            },
            Self::Hangs(Stage::Body) => format!("stops after {} bytes of its answer", fetch.result.bytes),
            Self::Hangs(stage) => {
                format!("accepts the connection and gives no answer within {}", waited(stage))
            }
            Self::BreaksOff(error) => format!("ends the connection without a whole HTTP answer ({error})"),
            Self::NoTunnel(failure) => format!("opens no tunnel ({failure})"),
        };
        let backends = steps
            .fetches()
            .filter(|each| !each.is_front() && !is_replica(each) && each.server() != fetch.server())
            .collect_vec();
        let (role, advice) = self.role_and_advice(steps, fetch, &backends);
        let others = (!backends.is_empty()).then(|| {
            format!(
                "asked directly: {}",
                list(backends.iter().map(|each| format!(
                    "{} gives {}",
                    each.server_in_words(),
                    each.outcome()
                )))
            )
        });
        let sound = if matches!(self, Self::Hangs(_)) {
            "the server has acknowledged all that was sent"
        } else {
            "the connection opened, and carried packets both ways"
        };
        let what = format!(
            "For {}, {role}{server} {does}. The network delivers the request: {sound}.",
            fetch.request.url
        );
        let hypothesis =
            Hypothesis::elsewhere(Cause::HttpError, what).key((fetch.server(), self)).involving(fetch.node());
        hypothesis.evidence([fetch.describe()].into_iter().chain(others)).advice(advice).into()
    }

    /// What the server is to the client, and where to look next.
    fn role_and_advice(
        self,
        steps: &LaterSteps,
        fetch: &Fetch,
        backends: &[Fetch],
    ) -> (&'static str, String) {
        const CONTROLLER: &str = "the controller ";
        let log = log_of(steps, fetch);
        let is_controller = fetch.is_front() && steps.record().routing.is_some();
        let speaks_no_http = |each: &Fetch| matches!(detect(steps, each), Some(Failure::OtherProtocol));
        if fetch.request.is_proxied {
            let advice = "Read the proxy's log. It may want credentials, may not allow this host, or may \
                          not reach it. A host that needs no proxy belongs in NO_PROXY.";
            ("the client's proxy ", advice.to_owned())
        } else if fetch.journey.taken_at_source().is_some() {
            let advice = "The answer came through the client's own proxy, and may be that proxy's. Read its \
                          log, and then the server's.";
            ("", advice.to_owned())
        } else if fetch.is_front() && !backends.is_empty() && backends.iter().all(speaks_no_http) {
            let advice = "Its backends do not answer plain HTTP, which is what a controller speaks unless \
                          it is told otherwise. If they expect TLS or gRPC, say so with the controller's \
                          annotation (ingress-nginx: backend-protocol) or the port's appProtocol. Or have \
                          them serve HTTP.";
            (CONTROLLER, advice.to_owned())
        } else if is_replica(fetch) {
            let advice = format!(
                "Another replica serves this URL, so this one has not loaded the routes. Read {log}, and \
                 restart it."
            );
            (CONTROLLER, advice)
        } else if is_controller && is_served_directly(steps) {
            let advice = format!(
                "Its backends answer when asked directly, so it has not loaded this route or its present \
                 endpoints, or uses another protocol or path toward them. Check the route's class, read \
                 {log}, and restart it if it has fallen behind."
            );
            (CONTROLLER, advice)
        } else if let Some(advice) =
            skipped_balancer(steps).filter(|_| matches!(self, Self::BreaksOff(_) | Self::Status(400)))
        {
            ("", advice)
        } else if is_controller {
            (CONTROLLER, format!("Read {log}. Check which protocol and path it uses toward the backends."))
        } else if matches!(self, Self::Status(502 | 504)) {
            let advice = format!(
                "A proxy gives that status when its own upstream fails. Read {log} for that upstream, and \
                 trace it from there."
            );
            ("", advice)
        } else if matches!(self, Self::BreaksOff(_)) && !fetch.request.url.is_tls {
            ("", format!("Check that this port speaks plain HTTP and not TLS, and read {log}."))
        } else if matches!(self, Self::Hangs(_)) {
            ("", format!("Read {log}. If its clients wait longer than this, raise --timeout."))
        } else {
            ("", format!("The fault is the application's. Read {log}."))
        }
    }
}

/// The command that shows the server's log, if its pod is known.
fn log_of(steps: &LaterSteps, fetch: &Fetch) -> String {
    let case = fetch.case;
    let controllers =
        steps.record().routing.iter().flat_map(|routing| &routing.controller).filter(|_| fetch.is_front());
    let only_controller = controllers
        .exactly_one()
        .ok()
        .and_then(|(name, _)| case.cluster().pods.iter().find(|pod| pod.full_name() == *name));
    case.cluster().pod_with(fetch.server().ip()).or(only_controller).map_or("its log".to_owned(), |pod| {
        format!("`{}`", case.kubectl(&pod.namespace, &format!("logs {}", quote(&pod.name))))
    })
}
