//! What is worth knowing about the steps behind a handshake.

use std::time::Duration;

use itertools::Itertools as _;

use crate::{
    diagnose::{Cause, WayPart},
    explain::{Finding, Note},
    model::{HttpStage, MAX_BODY_BYTES},
    path::{Fetch, LaterSteps},
    recording::Role,
    words::{list, time},
};

/// Who meets the fault, where that is not the client that was named.
pub fn context(steps: &LaterSteps, finding: &Finding) -> Vec<String> {
    let callers = steps.record().control_plane.iter().flat_map(|plane| &plane.callers).collect_vec();
    let of_api =
        (!callers.is_empty()).then(|| format!("the API server calls this Service for {}", list(callers)));
    let failed = steps.fetches().filter(|fetch| fetch.is_front() && !fetch.is_ok());
    let symptom = failed
        .filter(|fetch| finding.cause != Cause::Tls && !finding.probes.contains(&fetch.journey.probe.id))
        .take(1);
    of_api.into_iter().chain(symptom.map(|fetch| fetch.describe())).collect()
}

pub fn about(steps: &LaterSteps) -> Vec<Note> {
    let record = steps.record();
    let fronts = || steps.fetches().filter(Fetch::is_front);
    let mut notes = record
        .unchecked
        .iter()
        .map(|what| Note::new("not-checked", what).leaving_untested(WayPart::Path, false))
        .collect_vec();
    if let Some(status) = fronts()
        .filter_map(|fetch| fetch.result.status)
        .find(|status| (300..400).contains(status) && *status != 304)
    {
        notes.push(Note::new(
            "redirect",
            format!("The answer {status} is a redirect, which was not followed."),
        ));
    }
    if fronts().any(|fetch| fetch.result.bytes >= MAX_BODY_BYTES) {
        notes.push(Note::new(
            "long-body",
            format!("The body was read up to the cap of {} MiB.", MAX_BODY_BYTES >> 20),
        ));
    } else if fronts().any(|fetch| fetch.result.is_cut_short) {
        notes.push(Note::new(
            "long-body",
            "The body was still arriving, and had not ended when the time was up.",
        ));
    } else if fronts().any(|fetch| fetch.result.is_stream()) {
        notes.push(Note::new(
            "long-body",
            "The body has no stated length, and had not ended when the time was up.",
        ));
    }
    notes.extend(fronts().filter(Fetch::is_ok).filter_map(|fetch| slow_request(&fetch)).take(1));
    if steps.fetches().any(|fetch| fetch.request.lacks_secrets) {
        notes.push(Note::new(
            "secrets-withheld",
            "The backends were asked without the query and the headers, so their answers may differ from \
             the client's. --secrets-to-backends sends those too.",
        ));
    }
    if let Some(proxy) =
        record.call.as_ref().filter(|call| call.expected.is_some()).and_then(|call| call.proxy.as_ref())
    {
        notes.push(Note::new(
            "http-proxy",
            format!("The request went through the proxy {proxy}, as the client's {} says.", proxy.variable),
        ));
    }
    let balancers = record
        .roles
        .values()
        .filter_map(|role| if let Role::BehindBalancer(name) = role { Some(name) } else { None });
    notes.extend(balancers.map(|name| {
        Note::not_tested(
            WayPart::Proxy,
            format!(
                "The load balancer {name} answers handshakes by itself. The Service behind it was traced \
                 from the nodes, and not from the balancer."
            ),
        )
    }));
    notes
}

/// Where the time of a slow request went, and what held its body back.
fn slow_request(fetch: &Fetch) -> Option<Note> {
    const SLOW: Duration = Duration::from_secs(1);
    let result = fetch.result;
    let whole = result.times.iter().map(|(_, taken)| *taken).reduce(Duration::saturating_add)?;
    let &(stage, longest) = result.times.iter().max_by_key(|(_, taken)| *taken).filter(|_| whole >= SLOW)?;
    let what = match (stage, result.limit) {
        (HttpStage::Connect, _) => "the handshake".to_owned(),
        (HttpStage::Tunnel, _) => "the proxy's tunnel".to_owned(),
        (HttpStage::Tls, _) => "TLS".to_owned(),
        (HttpStage::Greeting | HttpStage::Response, _) => "the wait for the server's answer".to_owned(),
        (HttpStage::Body, Some(limit)) => format!("the body, which was limited by {}", limit.in_words()),
        (HttpStage::Body, None) => {
            "the body. The client's window had room and nothing came out of order, so the server or the narrowest link set its pace".to_owned()
        }
    };
    Some(Note::new(
        "slow-request",
        format!("Of the request's {}, {} went into {what}.", time(whole), time(longest)),
    ))
}
