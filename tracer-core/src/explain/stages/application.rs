//! An Ingress's route, the API server's own call, large replies, and TLS.

use itertools::Itertools as _;

use super::{http, wire};
use crate::{
    case::Case,
    diagnose::application::{CallFault, api_server::Unreached, greeting::WithheldGreeting},
    explain::Words,
    model::{ApiCaller, BackendState, Dial, DialEnd, HttpFailure, IngressKind, IngressRule, RoutedBackend},
    path::{Fetch, LaterSteps},
    words::{list, time},
};

/// Below this, a Service is not taken for the one that was meant.
const LIKENESS_OF_A_TYPO: f64 = 0.7;

pub fn describe(steps: &LaterSteps, fault: &CallFault) -> Words {
    match fault {
        CallFault::MissingBackend(backend) => missing_backend(steps.whole, backend),
        CallFault::RefusedRoute(rule) => refused_route(rule),
        CallFault::ApiServer(dial, unreached) => api_server(steps, dial, *unreached),
        CallFault::LargeRepliesLost(fetch, mss) => large_replies(fetch, *mss),
        CallFault::StallsAtTimes(fetch) => Words::new(format!(
            "A request to {} stalled, and some of its repeats did not. Packet size is not the reason.",
            fetch.server_in_words()
        )),
        CallFault::Tls(fetch, failure) => tls(steps, fetch, failure),
        CallFault::Certificate(fetch, caller, failure) => certificate(fetch, caller, failure),
        CallFault::Greeting(withheld) => greeting(steps.whole, withheld),
        CallFault::Mesh(fetch, proxy) => http::refused_by_mesh(fetch, proxy),
        CallFault::Http(fetch, failure) => http::describe(steps, fetch, *failure),
    }
}

fn missing_backend(case: &Case, RoutedBackend { object, backend, state }: &RoutedBackend) -> Words {
    let (service, is_ingress) =
        (format!("{}/{}", backend.namespace, backend.service), object.kind == IngressKind::Ingress);
    let patch = |field: &str, value: serde_json::Value| {
        case.replacement(
            &object.namespace,
            object.kind.resource(),
            &object.name,
            &format!("{}/{field}", backend.pointer),
            value,
        )
        .repair()
    };
    match state {
        BackendState::NoService(others) => {
            let near = others.iter().filter(|name| {
                strsim::normalized_damerau_levenshtein(name, &backend.service) >= LIKENESS_OF_A_TYPO
            });
            let meant = near.exactly_one().ok();
            Words::new(format!("{object} sends these requests to Service {service}, which does not exist."))
                .evidence([format!("Services in namespace {}: {}", backend.namespace, list(others))])
                .advice(match meant {
                    Some(meant) => {
                        format!("Create that Service, or if you meant {meant}, point the route at it:")
                    }
                    None => {
                        format!(
                            "Create that Service, or point the route at one in namespace {}.",
                            backend.namespace
                        )
                    }
                })
                .run(case, meant.map(|meant| patch("name", meant.as_str().into())))
        }
        BackendState::NoPort(ports) => {
            let by_target =
                ports.iter().filter(|(_, target)| target.as_ref() == Some(&backend.port)).exactly_one().ok();
            let meant = by_target.or_else(|| ports.iter().exactly_one().ok()).map(|(port, _)| *port);
            let hint = if by_target.is_some() {
                format!(" {} is its pods' port.", backend.port)
            } else {
                String::new()
            };
            let value =
                |port: u16| if is_ingress { serde_json::json!({"number": port}) } else { port.into() };
            Words::new(format!(
                "{object} sends these requests to port {} of Service {service}, which has no such \
                 port.{hint}",
                backend.port
            ))
            .evidence([format!(
                "TCP ports of Service {service}: {}",
                list(ports.iter().map(|(port, _)| port))
            )])
            .advice(format!("Name one of the Service's own ports{}", if meant.is_some() { ":" } else { "." }))
            .run(case, meant.map(|port| patch("port", value(port))))
        }
        BackendState::Found | BackendState::Untested(_) => Words::default(),
    }
}

fn refused_route(rule: &IngressRule) -> Words {
    let object = &rule.object;
    let says = |reason: &str| rule.refusal.as_ref().is_some_and(|refusal| refusal.contains(reason));
    let advice = match object.kind {
        IngressKind::Ingress => "Set its ingressClassName to a class that `kubectl get ingressclass` lists.",
        _ if says("RefNotPermitted") => "Create a ReferenceGrant in its backend's namespace.",
        _ if says("NotAllowedByListeners") => {
            "Have a listener of that Gateway admit its namespace, by allowedRoutes."
        }
        _ if says("NoMatchingListenerHostname") => "Give it a host name that a listener of that Gateway has.",
        _ if says("NoMatchingParent") || says("does not exist") => {
            "Make its parentRefs name a Gateway and a listener that exist."
        }
        IngressKind::HttpRoute => "Mend what its controller has written into its status.",
    };
    Words::new(format!("No controller serves {object}.")).evidence(rule.refusal.clone()).advice(advice)
}

fn api_server(steps: &LaterSteps, dial: &Dial, unreached: Unreached) -> Words {
    let to = dial.to;
    let server = steps.whole.named(to);
    let no_answer = |why: &str| Words::new(format!("The API server gets no answer from {server}. {why}"));
    match unreached {
        Unreached::NotTested(why) => {
            Words::new(format!("The API server's own path to {server} was not tested: {why}."))
        }
        Unreached::NodeNotWatching => no_answer("That pod's node was not watching."),
        Unreached::Answered => {
            no_answer("The pod answered a SYN, so the way back may be at fault, or the server hangs.")
        }
        Unreached::Arrived => no_answer("A SYN got to the pod's node, and no drop was seen."),
        Unreached::NeverArrives(node) => {
            let said = match &dial.end {
                DialEnd::Failed(error) => format!("the API server dialled {to}, and says: {error}"),
                _ => format!("the API server dialled {to}, and got no answer"),
            };
            let senders = list(steps.record().control_plane.iter().flat_map(|plane| &plane.addresses));
            Words::new(format!("The API server's packets to {server} never reach {node}."))
                .evidence([said, format!("{node} was traced, and saw no SYN for {to}")])
                .could_be(
                    "A firewall between the control plane and the nodes, such as a cloud's security group.",
                    format!("Read its rules. It must allow TCP port {} from the control plane ({senders}) to the nodes and their pods.", to.port()),
                )
                .could_be(
                    "The control plane has no route to the pods, as when it is outside the overlay network.",
                    "Its calls to pods fail on every port. Then give the pod hostNetwork.",
                )
        }
    }
}

fn large_replies(fetch: &Fetch, mss: u32) -> Words {
    let (case, journey, server) = (fetch.case, fetch.journey, fetch.server());
    let what = format!(
        "Connections to {} open, but large packets from it vanish, and no ICMP error tells the sender. The \
         request stalled. Sent again with segments of at most {mss} bytes, it worked.",
        case.named(server)
    );
    let words = Words::new(what).evidence([
        fetch.describe(),
        format!("with a maximum segment size of {mss}, the whole answer comes"),
    ]);
    if journey.is_egress() {
        wire::with_clamp(case, words, server.ip(), mss)
    } else {
        words.advice(format!(
            "Find the link on the way back that carries less than its neighbours. Raise its MTU, or clamp \
             the MSS to {mss} there."
        ))
    }
}

fn tls(steps: &LaterSteps, fetch: &Fetch, failure: &HttpFailure) -> Words {
    let host = &fetch.request.url.host;
    let rule = steps.record().routing.as_ref().and_then(|routing| routing.rules.first());
    let of_controller = rule.map_or(String::new(), |rule| {
        format!(
            " A controller shows a certificate of its own unless the TLS settings for {} name this host and a Secret that exists.",
            rule.object
        )
    });
    let server = if fetch.request.is_proxied {
        "the server behind the proxy".to_owned()
    } else {
        fetch.server_in_words()
    };
    let words =
        Words::new(format!("TLS for {host} fails at {server}: {failure}. The connection itself opens."))
            .evidence([fetch.describe()]);
    match failure {
        HttpFailure::WrongName(_) => words.advice(format!("Give the server a certificate for {host}, or call it by a name that this one has.{of_controller}")),
        HttpFailure::Expired(_) => words.advice("Renew the certificate, and have the server load it. If that date is still to come, set the client's clock."),
        HttpFailure::NotYetValid(_) => words.advice("Check the clocks of the client's node and of whatever issued the certificate."),
        HttpFailure::Untrusted => words
            .evidence(fetch.result.trust.as_ref().map(|trust| format!("the authorities are those of {trust}")))
            .advice(format!(
                "Have the server send its whole chain, or give the client the authority that signed it. If the application \
                 has that authority already, name it with --cacert.{of_controller}"
            )),
        _ => http::with_skipped_balancer(steps, words)
            .could_be("This port does not speak TLS 1.2 or 1.3.", "A request for http:// gets an answer.")
            .could_be("A firewall that reads the server's name ends the handshake.", "The handshake works from the server's own network."),
    }
}

fn certificate(fetch: &Fetch, caller: &ApiCaller, failure: &HttpFailure) -> Words {
    const INJECTOR: &str =
        "If a controller such as cert-manager's cainjector writes that field, get it working.";
    let host = &fetch.request.url.host;
    let object = format!("{} {}", caller.kind, caller.object);
    let words = |why: &str| {
        Words::new(format!(
            "The API server's TLS to {} fails: {why}. The connection itself opens.",
            fetch.server_in_words()
        ))
        .evidence([format!("{} called it as {host}: {failure}", fetch.journey.probe.source.label())])
    };
    match failure {
        HttpFailure::Untrusted if caller.authorities.is_some() => {
            words(&format!("no authority in the caBundle of {object} signed its certificate")).advice(format!(
                "Put the authority that signed it in that caBundle. {INJECTOR} If the authority was just replaced, \
                 restart the pod, which may still have its old certificate."
            ))
        }
        HttpFailure::Untrusted => words(&format!("{object} has no caBundle, and no usual authority signed its certificate"))
            .could_be("The caBundle was never filled in.", format!("The API server's errors say \"unknown authority\". {INJECTOR}"))
            .could_be("The API server's own system trusts that authority.", "The requests that it is called for succeed."),
        HttpFailure::WrongName(_) => words(&failure.to_string()).advice(format!("Give the server a certificate for {host}.")),
        _ => words(&failure.to_string()).advice("Renew the certificate, and have the server load it. If it is new, check the clocks."),
    }
}

fn greeting(case: &Case, WithheldGreeting { through, direct, proxies }: &WithheldGreeting) -> Words {
    let named = proxies.iter().map(|proxy| {
        format!(
            "the proxy on {}{}",
            proxy.proxy_in_words(case.recording),
            case.inside_of(proxy.node, proxy.netns)
        )
    });
    let named = named.collect_vec();
    let server = case.named(proxies[0].called);
    let client = through.journey.probe.source.label();
    let heard = match through.result.failure {
        Some((_, HttpFailure::TimedOut)) => format!("got nothing for {}", time(through.request.wait)),
        _ => "was cut off before any data".to_owned(),
    };
    let what = format!(
        "the server on {server} speaks first, and through {} its first bytes do not reach the client.",
        list(&named)
    );
    let words = Words::on(proxies[0].node, what).evidence([
        format!("{client} connected to {}, and {heard}", through.journey.probe.to),
        format!(
            "a connection from the server's own namespace to {} got data at once",
            direct.journey.probe.to
        ),
    ]);
    let advice = format!(
        "A proxy that detects the protocol waits for the client to speak. Declare port {} as plain TCP to the mesh, or have the \
         redirect leave it out. If the mesh admits only its own clients, add this one to it.",
        proxies[0].called.port()
    );
    if !through.journey.probe.source.requested {
        return Words::new(format!("For {client}, {}", words.what))
            .next(format!("{} --connect --from pod/NAMESPACE/NAME", case.setup.command));
    }
    let candidates = named.iter().filter(|_| named.len() > 1);
    candidates.fold(words.advice(advice), |words, proxy| {
        words.could_be(format!("It is {proxy}."), "The greeting comes once that proxy leaves the port out.")
    })
}
