//! What is worth knowing about the steps behind a handshake, and what keeps them from proving health.

use itertools::Itertools as _;

use crate::{
    diagnose::Cause,
    explain::{Finding, Note, inconclusive},
    model::{BackendState, Expected, MAX_BODY_BYTES},
    path::{Fetch, LaterSteps},
    recording::Role,
    words::{list, quote},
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

/// Why the trace does not show that the call works, though nothing failed.
pub fn untested(steps: &LaterSteps) -> Option<Note> {
    let (record, case) = (steps.record(), steps.whole);
    let unclear = |summary: String| Note::new(inconclusive::CODE, summary);
    if let Some(summary) = steps.fetches().find_map(|fetch| refused_behind_route(steps, &fetch)) {
        return Some(unclear(summary).next(inconclusive::again(case, "--expect STATUS")));
    }
    if record.sends_requests() {
        let is_answered = steps.fetches().any(|fetch| fetch.is_front() && fetch.is_ok());
        return (!is_answered).then(|| {
            unclear("No request got an answer, and no fault was seen.".to_owned())
                .next(inconclusive::again(case, "-v"))
        });
    }
    let request = record.call.as_ref().map(|call| {
        let from = case
            .setup
            .sources
            .iter()
            .find(|source| source.requested)
            .map(|source| format!(" --from {}", quote(&source.label())));
        format!(
            "nettrace request {}{}{}",
            quote(&call.url.to_string()),
            from.unwrap_or_default(),
            case.setup.reach().unwrap_or_default()
        )
    });
    let proxy = record.call.as_ref().and_then(|call| call.proxy.as_ref());
    let of_proxy = proxy.map(|proxy| {
        format!(
            "The client's {} sends this URL through the proxy {proxy}, which answers. The path from the \
             proxy to the server was not tested.",
            proxy.variable
        )
    });
    let summary = of_proxy.or_else(|| gaps(steps).into_iter().next())?;
    Some(Note { next: widened(steps).or(request), ..unclear(summary) })
}

/// A 4xx behind a controller proves nothing: the route may lead to the wrong Service.
fn refused_behind_route(steps: &LaterSteps, fetch: &Fetch) -> Option<String> {
    let routing = steps.record().routing.as_ref().filter(|_| fetch.is_front())?;
    let status = fetch
        .result
        .status
        .filter(|status| (400..500).contains(status) && fetch.expected().is_some_and(Expected::is_default))?;
    let alike = steps.fetches().filter(|each| !each.is_front() && each.result.status == Some(status));
    let alike = alike.map(|each| each.server_in_words()).collect_vec();
    let source = if alike.is_empty() {
        "No backend does so when it is asked directly.".to_owned()
    } else {
        format!("So does {}, asked directly.", list(alike))
    };
    Some(format!(
        "{} answers {status}, by {} to Service {}. {source} That does not show that this is the right Service for the URL. \
         If the status is as it should be, list it with --expect.",
        fetch.request.url,
        list(routing.rules.iter().map(|rule| &rule.object)),
        list(routing.backends.iter().map(|each| &each.backend.service))
    ))
}

/// The command that adds the controller's node.
fn widened(steps: &LaterSteps) -> Option<String> {
    let routing = steps.record().routing.as_ref().filter(|_| steps.lacks_controller())?;
    let (setup, (_, node)) = (steps.whole.setup, routing.controller.first()?);
    let nodes =
        steps.whole.recording.hosts.keys().filter(|name| steps.whole.is_node(name)).chain([node]).unique();
    Some(match setup.reach() {
        Some(reach) => {
            format!("{}{reach} --nodes {}", setup.command, nodes.map(|name| quote(name)).join(","))
        }
        None => format!("{} --launch", setup.command),
    })
}

fn gaps(steps: &LaterSteps) -> Vec<String> {
    let record = steps.record();
    let of_routing = record.routing.iter().flat_map(|routing| {
        let objects = list(routing.rules.iter().map(|rule| &rule.object));
        let nodes = routing.controller.iter().map(|(_, node)| node);
        let of_controller = steps.lacks_controller().then(|| match routing.controller[..] {
            [] => format!(
                "No pod of the controller of {objects} was found, so its connections to the backends were \
                 not tested. It may run outside the cluster."
            ),
            _ => format!(
                "The controller of {objects} runs on {}, where there is no agent, so its connections to the \
                 backends were not tested.",
                list(nodes)
            ),
        });
        let of_backends = routing.backends.iter().filter_map(|each| match &each.state {
            BackendState::Untested(why) => Some(format!(
                "The backend {} of {} was not tested: {why}.",
                each.backend.service, each.object
            )),
            _ => None,
        });
        of_controller.into_iter().chain(of_backends)
    });
    of_routing.chain(record.untested.iter().cloned()).collect()
}

pub fn about(steps: &LaterSteps) -> Vec<Note> {
    let record = steps.record();
    let fronts = || steps.fetches().filter(Fetch::is_front);
    let mut notes = record.unchecked.iter().map(|what| Note::new("not-checked", what)).collect_vec();
    // Otherwise the first is why the verdict is inconclusive.
    let gaps = gaps(steps).into_iter().skip(usize::from(!record.sends_requests() && !steps.has_cause));
    notes.extend(gaps.map(|gap| Note::new("not-tested", gap)));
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
        Note::new(
            "not-tested",
            format!(
                "The load balancer {name} answers handshakes by itself. The Service behind it was traced \
                 from the nodes, and not from the balancer."
            ),
        )
    }));
    notes
}
