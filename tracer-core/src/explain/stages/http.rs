//! A server that answers with an error, answers nothing, or breaks off.

use itertools::Itertools as _;

use crate::{
    diagnose::application::{
        http::{self, Failure, is_controller, is_replica, is_served_directly},
        mesh::Proxy,
    },
    explain::Words,
    model::{HttpStage, Purpose},
    path::{Fetch, LaterSteps, fetches},
    words::{list, quote, time},
};

pub fn describe(steps: &LaterSteps, fetch: &Fetch, failure: Failure) -> Words {
    let server = fetch.server_in_words();
    let client = fetch.journey.probe.source.label();
    let does = match failure {
        Failure::NotSent(why) => return Words::new(format!("{client} could not send the request: {why}.")),
        Failure::OutOfTime => {
            return Words::new(format!(
                "{server} began to answer shortly before nettrace's time was up. A larger --timeout shows whether it finishes."
            ));
        }
        Failure::Unacknowledged => {
            return Words::new(format!(
                "The connection from {client} to {server} opens, and what is sent on it is never acknowledged. No traced \
                 node was seen to drop it."
            ));
        }
        Failure::BehindUntracedController(status) => {
            return Words::new(format!(
                "{server} answers {status}, so the controller may not reach its backends. Its connections to them could not \
                 be tested. A cloud's load balancer also answers so when its health check fails, which by default expects \
                 status 200 for the path /."
            ));
        }
        Failure::OtherProtocol => {
            let summary = format!(
                "Asked directly, {server} gives no HTTP answer ({}). It may speak another protocol to its controller.",
                fetch.outcome()
            );
            return Words::note("not-tested", summary);
        }
        Failure::Status(status) => match fetch.expected().filter(|expected| !expected.is_default()) {
            Some(expected) => format!("answers {status}, and {expected} is expected"),
            None => format!("answers {status}"),
        },
        Failure::Hangs(HttpStage::Body) => format!("stops after {} bytes of its answer", fetch.result.bytes),
        Failure::Hangs(stage) => {
            format!(
                "accepts the connection and gives no answer within {}",
                time(fetch.result.time(&[stage]).unwrap_or_default())
            )
        }
        Failure::BreaksOff(error) => format!("ends the connection without a whole HTTP answer ({error})"),
        Failure::NoTunnel(failure) => format!("opens no tunnel ({failure})"),
    };
    let role = if fetch.request.is_proxied {
        "the client's proxy "
    } else if is_controller(steps, fetch) {
        "the controller "
    } else {
        ""
    };
    let delivery = match failure {
        Failure::Hangs(_) => "the server has acknowledged all that was sent",
        _ => "the connection opened, and carried packets both ways",
    };
    let backends = steps
        .fetches()
        .filter(|each| !each.is_front() && !is_replica(each) && each.server() != fetch.server())
        .collect_vec();
    let answers = backends.iter().map(|each| format!("{} gives {}", each.server_in_words(), each.outcome()));
    let words = Words::new(format!(
        "For {}, {role}{server} {does}. The network delivers the request: {delivery}.",
        fetch.request.url
    ))
    .evidence([fetch.describe()])
    .evidence((!backends.is_empty()).then(|| format!("asked directly: {}", list(answers))));
    let words = words.evidence(other_path(steps, fetch));
    if http::has_logged_reason(steps, fetch) {
        words.advice("It has logged why it failed this request. Mend what that line names.")
    } else if fetch.request.is_proxied || fetch.journey.taken_at_source().is_some() {
        of_clients_proxy(fetch, words)
    } else if is_controller(steps, fetch) {
        of_controller(steps, fetch, &backends, words)
    } else {
        of_server(steps, fetch, failure, words)
    }
}

pub fn refused_by_mesh(fetch: &Fetch, proxy: &Proxy) -> Words {
    let (client, url) = (fetch.journey.probe.source.label(), &fetch.request.url);
    let (whose, advice) = match proxy.server {
        Some(server) => (
            server.to_string(),
            "Mend what its log line names. If that is a policy, have the mesh's authorization policies admit this client.",
        ),
        None => (
            "the client".to_owned(),
            "Mend what its log line names. If it does not know the server, see whether it reaches the mesh's control plane.",
        ),
    };
    let what = format!(
        "the mesh's proxy for {whose} fails the request from {client} for {url}, and has logged why."
    );
    Words::on(proxy.node, what).evidence([fetch.describe()]).advice(advice)
}

fn other_path(steps: &LaterSteps, failed: &Fetch) -> Option<String> {
    let other = fetches(steps.parts).find(|each| each.request.purpose == Purpose::OtherPath)?;
    let status = other.result.status.filter(|&status| status < 400 && failed.is_front())?;
    Some(format!("another path works: {} gives {status}", other.request.url))
}

fn of_clients_proxy(fetch: &Fetch, words: Words) -> Words {
    if fetch.request.is_proxied {
        words
            .could_be(
                "The proxy wants credentials, or does not allow this host.",
                "The proxy's log has the denial.",
            )
            .could_be(
                "It cannot reach this host.",
                "Its log has that error. A host that needs no proxy belongs in NO_PROXY.",
            )
    } else {
        words
            .could_be(
                "The answer is that of the client's own proxy, through which it came.",
                "A client outside the mesh gets another answer.",
            )
            .could_be("It is the server's.", "A client outside the mesh gets the same.")
    }
}

fn of_controller(steps: &LaterSteps, fetch: &Fetch, backends: &[Fetch], words: Words) -> Words {
    let speaks_no_http = |each: &Fetch| matches!(http::check(steps, each), Some(Failure::OtherProtocol));
    if is_replica(fetch) {
        return words.could_be(
            "This replica has not loaded the routes, since another serves this URL.",
            "It serves the URL after a restart.",
        );
    }
    if !backends.is_empty() && backends.iter().all(speaks_no_http) {
        return words.could_be(
            "Its backends do not answer plain HTTP, which is what a controller speaks unless it is told otherwise.",
            "If they expect TLS or gRPC, say so with the controller's annotation (ingress-nginx: backend-protocol) or the \
             port's appProtocol.",
        );
    }
    let words = if is_served_directly(steps) {
        words.could_be(
            "It has not loaded this route or its present endpoints. Its backends answer when asked directly.",
            "It serves the URL after a restart.",
        )
    } else {
        words
    };
    with_skipped_balancer(steps, words).could_be(
        "It uses another protocol or path toward the backends.",
        "`nettrace follow` on a backend's port, with --payload and --pcap, shows what it sends.",
    )
}

fn of_server(steps: &LaterSteps, fetch: &Fetch, failure: Failure, mut words: Words) -> Words {
    let pod = fetch.case.cluster().pod_with(fetch.server().ip());
    let from_server =
        pod.map_or("from there".to_owned(), |pod| format!("with --from pod/{}", quote(&pod.full_name())));
    if matches!(failure, Failure::BreaksOff(_) | Failure::Status(400)) {
        words = with_skipped_balancer(steps, words);
    }
    match failure {
        Failure::Status(502 | 504) => words.could_be(
            "It is a proxy, and its own upstream fails.",
            format!("Trace that upstream {from_server}."),
        ),
        Failure::BreaksOff(_) if !fetch.request.url.is_tls => words
            .could_be("This port speaks TLS, and not plain HTTP.", "A request for https:// gets an answer.")
            .could_be("The server crashes on this request.", "Its pod restarts after each one."),
        Failure::Hangs(_) => words
            .could_be(
                "It hangs, or waits for something that it calls.",
                format!("Trace what it calls {from_server}."),
            )
            .could_be("It is only slow.", "It answers within a larger --timeout."),
        _ => words
            .could_be("The server cannot serve this request.", "It serves other paths.")
            .could_be("Something that it calls is failing.", format!("Trace what it calls {from_server}.")),
    }
}

/// Adds a candidate if a node has sent a call for an outside load balancer straight to a pod.
pub fn with_skipped_balancer(steps: &LaterSteps, words: Words) -> Words {
    let skipped = steps.fetches().filter(Fetch::is_front).find_map(|Fetch { case, journey, .. }| {
        let to = journey.probe.to.ip();
        let node = journey.dnat()?.node;
        let mut services =
            steps.parts.iter().filter_map(|part| part.case.service()).chain(steps.whole.service());
        let is_outside =
            services.any(|service| service.balancer_ips.contains(&to)) && case.node_of(to).is_none();
        (is_outside && node == journey.probe.source.host).then_some((to, node))
    });
    let Some((to, node)) = skipped else { return words };
    words.could_be(
        format!("The call never reached the load balancer at {to}: {node} sent it straight to the pod, which expects the balancer's work."),
        "See whether the balancer adds a PROXY header or ends TLS. If so, have the Service's status give a host name or \
         ipMode: Proxy, or call the Service by a port that needs neither.",
    )
}
