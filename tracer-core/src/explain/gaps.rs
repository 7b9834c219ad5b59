//! A part of the client's way that was not shown to work, in words, with the command that would test it.

use itertools::Itertools as _;

use super::{
    Note,
    inconclusive::{CODE, again, watch},
    notes,
};
use crate::{
    case::{Case, status},
    diagnose::health::{Gap, GapKind, LookupGap},
    dns::survey::CONTROL_NAME,
    journey::{Hop, Journey, redirects::Redirect},
    model::{DataRule, Goal, RoutedBackend, Routing, RuleScope},
    path::{Fetch, proxies::Application},
    recording::NoAgents,
    words::{count, list, quote},
};

pub fn describe(gap: &Gap) -> Note {
    let case = gap.case;
    let note = match &gap.kind {
        GapKind::CutShort => unclear("The recording was cut short before the trace ended."),
        GapKind::NoAgents(no_agents) => only_read(case, no_agents),
        GapKind::NoProof { is_policy_isolated } => no_proof(case, *is_policy_isolated),
        GapKind::AgentsLost(nodes) => unclear(format!(
            "{} stopped answering during the trace, so its own probes have no result. It may be cut off.{}",
            list(nodes),
            readiness(case, nodes[0])
        ))
        .next(format!("nettrace node {}{}", quote(nodes[0]), case.setup.reach().unwrap_or_default())),
        GapKind::AgentsNeverStarted(nodes) => unclear(format!(
            "No probe failed, and the clients on {} were not tested, since no agent started there.{}",
            list(nodes),
            readiness(case, nodes[0])
        ))
        .next(format!("nettrace node {}{}", quote(nodes[0]), case.setup.reach().unwrap_or_default())),
        GapKind::UnseenClient(pod) => unclear(format!(
            "No probe failed, and none started in a pod on {}. The API lists pod {} there at {}, and no namespace \
             on that node has its address.",
            pod.node.as_deref().unwrap_or_default(),
            pod.full_name(),
            list(&pod.addresses)
        ))
        .next(case.kubectl(&pod.namespace, &format!("exec {} -- ip address", quote(&pod.name)))),
        GapKind::Disturbed { change, journeys } => {
            let probes = count(journeys.len(), "probe");
            shown_by(journeys[0], format!("{probes} failed while {change}. Run it again, or watch the real traffic."))
                .next(again(case, "").trim_end())
        }
        GapKind::Resent { journeys, node } => resent(journeys, node),
        GapKind::NodePortSkipped(journey) => skipped_node_port(case, journey),
        GapKind::TooBigForOwnCall(journey) => too_big_for_own_call(case, journey),
        GapKind::HeldBack { endpoint, node, limit } => unclear(format!(
            "No probe went to {}, because more probes would use up a rate limit of the firewall on {node} ({}).",
            case.named(*endpoint),
            limit.rule
        ))
        .next(watch(case, *endpoint)),
        GapKind::DataUntested(journey, hop, rule) => untested_data(case, journey, hop, rule),
        GapKind::Lookup(gap) => of_lookup(case, gap),
        GapKind::ProxyHidesWay(journey, proxy) => hidden_way(case, journey, proxy),
        GapKind::ProxyHidesServer(journey, proxy, application) => hidden_server(case, journey, proxy, *application),
        GapKind::ProxySkipped(journey, proxy) => skipped_proxy(case, journey, proxy),
        GapKind::BeyondForwardProxy(proxy) => or_request(case, format!(
            "The client's {} sends this URL through the proxy {proxy}, which answers. The path from the \
             proxy to the server was not tested.",
            proxy.variable
        )),
        GapKind::ControllerUntraced(routing) => untraced_controller(case, routing),
        GapKind::BackendUntested(RoutedBackend { object, backend, .. }, why) => {
            or_request(case, format!("The backend {} of {object} was not tested: {why}.", backend.service))
        }
        GapKind::RefusedBehindRoute { fetch, routing, status, alike } => {
            refused_behind_route(fetch, routing, *status, alike).next(again(case, "--expect STATUS"))
        }
        GapKind::NoRequestAnswered => unclear("No request got an answer, and no fault was seen.").next(again(case, "-v")),
        GapKind::CertificateUnchecked(fetch) => {
            let server = fetch.server_in_words();
            shown_by(fetch.journey, format!("The certificate that the API server must trust could not be checked at {server}: {}.", fetch.outcome()))
                .next(format!("openssl s_client -connect {} -servername {}", fetch.server(), quote(&fetch.request.url.host)))
        }
        GapKind::LeftOut(why) => or_request(case, (*why).to_owned()),
        GapKind::ShadowedServer(journey, process) => shadowed_server(case, journey, &format!("{} (pid {})", process.name, process.pid)),
        GapKind::MisplacedNode { caller, node, address } => unclear(format!(
            "The kubelet answers at its registered address, but /etc/hosts on {caller} gives {node} the \
             address {address}. The API server calls that one unless --kubelet-preferred-address-types puts \
             InternalIP first. Correct the file."
        ))
        .next(format!("{} get --raw {}", case.setup.kubectl, quote(&format!("/api/v1/nodes/{node}/proxy/healthz")))),
        GapKind::NestedNetwork { inner, outer } => unclear(format!(
            "The pod itself gets through, and the containers inside it were not tested. Their bridge {} \
             has the MTU {}, above the {} of {}, which stalls large replies wherever ICMP is filtered. \
             Give their runtime that MTU, as with dockerd --mtu={}.",
            inner.name, inner.mtu, outer.mtu, outer.name, outer.mtu
        ))
        .next(format!("sudo {} --from pid/PID", case.setup.command.split(" --from").next().unwrap_or_default())),
    };
    note.leaving_untested(gap.kind.part(), gap.is_required)
}

fn unclear(summary: impl Into<String>) -> Note {
    Note::new(CODE, summary)
}

fn shown_by(journey: &Journey, summary: String) -> Note {
    Note { probe: Some(journey.probe.id), ..unclear(summary) }
}

/// A sentence after a space, or nothing for a node that is ready.
fn readiness(case: &Case, node: &str) -> String {
    status::of_node(case, node).map_or(String::new(), |status| format!(" {status}"))
}

fn only_read(case: &Case, NoAgents { why, next, clients }: &NoAgents) -> Note {
    let policies =
        if clients.is_empty() { " With --from pod/NAME, its NetworkPolicies are checked too." } else { "" };
    let summary = format!(
        "Only the API was read, and no packet was sent: {why}.{} Root on a node, or the right to start privileged \
         pods, would add what happens to real packets: DNS, the nodes' Service rules, firewalls, routes and \
         sockets.{policies}",
        remark(case).unwrap_or_default()
    );
    Note { next: next.clone(), ..unclear(summary) }
}

/// A sentence after a space, on what looks wrong in the API and need not stop a packet.
fn remark(case: &Case) -> Option<String> {
    match &case.setup.subject.goal {
        Goal::Node(name) => Some(readiness(case, name)),
        Goal::Pod { pod, .. } => status::of_pod(case, pod).map(|(state, _)| format!(" {state}")),
        _ => undeclared_port(case),
    }
}

fn undeclared_port(case: &Case) -> Option<String> {
    case.service()?.endpoints().find_map(|endpoint| {
        let (pod, port) = (case.cluster().pod_with(endpoint.address.ip())?, endpoint.address.port());
        let declared = pod.ports.iter().map(|own| own.port).collect_vec();
        (!declared.is_empty() && !declared.contains(&port)).then(|| {
            format!(
                " The Service sends to port {port}, and pod {} declares only {}.",
                pod.name,
                list(declared)
            )
        })
    })
}

/// Where the target is a URL, a real request for it passes what the probes could not.
fn or_request(case: &Case, summary: String) -> Note {
    let Some(call) = &case.recording.steps.call else { return unclear(summary) };
    let named = case.setup.sources.iter().find(|source| source.requested);
    let from = named.map(|source| format!(" --from {}", quote(&source.label()))).unwrap_or_default();
    unclear(summary).next(format!(
        "nettrace request {}{from}{}",
        quote(&call.url.to_string()),
        case.setup.reach().unwrap_or_default()
    ))
}

fn request_like(journey: &Journey) -> String {
    let url = format!("http://{}", journey.probe.to);
    format!("nettrace request {} --from {}", quote(&url), quote(&journey.probe.source.label()))
}

fn no_proof(case: &Case, is_policy_isolated: bool) -> Note {
    let udp_ports = notes::untested_udp_ports(case);
    if is_policy_isolated {
        unclear("Only the pod's own node got through, which NetworkPolicies always allow. Probe from a client that they admit.")
            .next(format!("{} --from pod/NAMESPACE/NAME", case.setup.command))
    } else if !case.journeys.is_empty() {
        unclear(
            "No probe got through, but each was stopped by a policy that is meant to stop it. Trace from a \
             node that runs one of the pods.",
        )
    } else if !udp_ports.is_empty() {
        unclear(format!(
            "Nothing was sent: UDP port {} gets a datagram only if you allow it.",
            list(udp_ports)
        ))
        .next(again(case, "--udp"))
    } else {
        unclear("Nothing was sent: the target has no address that these sources are meant to reach.")
    }
}

fn resent(journeys: &[&Journey], node: &str) -> Note {
    let summary = format!(
        "{} got through only when TCP sent again, so one backend may be out of reach. The first packet from \
         {} ended on {node}, where nettrace cannot read kernel memory and so sees only the firewall's drops.",
        count(journeys.len(), "probe"),
        journeys[0].probe.source.label()
    );
    shown_by(journeys[0], summary)
}

fn skipped_node_port(case: &Case, journey: &Journey) -> Note {
    let summary = format!(
        "A socket load balancer on {} sent the probe for {} straight to a pod, so that NodePort was not tested.",
        journey.probe.source.host, journey.probe.to
    );
    shown_by(journey, summary).next(format!("{} --from here", case.setup.command))
}

fn too_big_for_own_call(case: &Case, journey: &Journey) -> Note {
    let summary = format!(
        "The calls of {} to its own address {} send {} bytes, and the path to {} carries less: {}. Other clients \
         adapt to that. On a call to its own address Linux may keep the size, and stall. Make the MTUs on that path equal.",
        journey.probe.source.short_label(),
        journey.probe.to,
        journey.size(),
        case.named(journey.destination()),
        case.describe_end(journey)
    );
    shown_by(journey, summary).next(watch(case, journey.destination()))
}

fn untested_data(case: &Case, journey: &Journey, hop: &Hop, rule: &DataRule) -> Note {
    let DataRule { table, chain, text, .. } = rule;
    let stopped = match rule.scope {
        RuleScope::AllData => "packets with data, and no SYN",
        RuleScope::SomeContent => "packets by what they carry",
        RuleScope::SomeConnections => "some packets of open connections",
    };
    let summary = format!(
        "Connections to {} open, and no data was sent. A firewall rule{} on {} stops {stopped}: `{text}`, in \
         chain {chain} of table {} {}.",
        case.named(journey.destination()),
        case.inside(hop),
        hop.node,
        table.family,
        table.name
    );
    shown_by(journey, summary).next(request_like(journey) + &case.setup.reach().unwrap_or_default())
}

fn of_lookup(case: &Case, gap: &LookupGap) -> Note {
    let in_detail = |summary: String| unclear(summary).next(again(case, "-v"));
    match gap {
        LookupGap::Unfinished(each) => {
            in_detail(format!("The trace ended before {} had resolved {}.", each.client.source.short_label(), each.name))
        }
        LookupGap::FailedOnce { resolution, name, reply } => in_detail(format!(
            "{} got {reply} for {name}, and no server failed in the same way when it was asked directly.",
            resolution.client.source.short_label()
        )),
        LookupGap::Missed(each) => {
            in_detail(format!("{} found no record for {}, though a server has one.", each.client.source.short_label(), each.name))
        }
        LookupGap::MeansAnother(resolution, service) => {
            let who = resolution.client.source.label();
            let name = &resolution.name.name;
            let called = format!("{name}:{}", service.ports[0].port);
            unclear(format!("To {who}, {name} means {}, which is not Service {}.", list(&resolution.lookup.records), service.full_name()))
                .next(format!("nettrace addr {} --from {}", quote(&called), quote(&who)))
        }
        LookupGap::UnknownResolver(source, why) => unclear(format!("The resolver of {} is not known: {why}.", source.short_label())),
        LookupGap::NoClientResolves => unclear(
            "None of the pods that were tried resolves the name, as their policies intend. Use --from to name a client that should.",
        )
        .next(format!("{} --from pod/NAMESPACE/NAME", case.setup.command)),
        LookupGap::NoAddressToCall => unclear("The name resolves to no address that a client can call."),
        LookupGap::ErrorForProbe(journey, reply) => unclear(format!(
            "{} is reached, and gives {reply} for a name that does not exist. It may be failing all queries.",
            case.named(journey.destination())
        ))
        .next(format!("nettrace dns {CONTROL_NAME}")),
    }
}

fn hidden_way(case: &Case, journey: &Journey, proxy: &Redirect) -> Note {
    let summary = format!(
        "The proxy on {} of {} answers for every address, and no probe could be sent past it.",
        proxy.proxy_in_words(case.recording),
        journey.probe.source.label()
    );
    shown_by(journey, summary).next(request_like(journey))
}

fn hidden_server(case: &Case, journey: &Journey, proxy: &Redirect, application: Application) -> Note {
    let port = proxy.called.port();
    let doubt = if application == Application::OnLoopback {
        format!(
            "The application listens on port {port} only at loopback, which most meshes do not forward to."
        )
    } else {
        format!(
            "No listener of the application was found on port {port}, and the redirect's rule could not be read."
        )
    };
    shown_by(journey, format!("A proxy{} answered. {doubt}", case.inside(journey.last_of_request())))
        .next(request_like(journey))
}

fn skipped_proxy(case: &Case, journey: &Journey, proxy: &Redirect) -> Note {
    let further = if case.setup.options.connect {
        "The server does not speak first, so only a request can test that."
    } else {
        "A request tests that, or --connect if the server speaks first."
    };
    let summary = format!(
        "The network works, and the proxy on {}{} was not tested. It answers handshakes by itself, and has no \
         open connection on which {} has sent data in the last minute. {further}",
        proxy.proxy_in_words(case.recording),
        case.inside_of(proxy.node, proxy.netns),
        case.named(proxy.called)
    );
    shown_by(journey, summary).next(request_like(journey) + &case.setup.reach().unwrap_or_default())
}

fn untraced_controller(case: &Case, routing: &Routing) -> Note {
    let objects = list(routing.rules.iter().map(|rule| &rule.object));
    let Some((_, node)) = routing.controller.first() else {
        return or_request(
            case,
            format!(
                "No pod of the controller of {objects} was found, so its connections to the backends were \
             not tested. It may run outside the cluster."
            ),
        );
    };
    let traced = case.recording.hosts.keys().filter(|name| case.is_node(name));
    let nodes = traced.chain([node]).unique().map(|name| quote(name)).join(",");
    let reach = case.setup.reach().map_or(" --launch".to_owned(), |reach| format!("{reach} --nodes {nodes}"));
    unclear(format!(
        "The controller of {objects} runs on {}, where there is no agent, so its connections to the backends were not tested.",
        list(routing.controller.iter().map(|(_, node)| node))
    ))
    .next(format!("{}{reach}", case.setup.command))
}

fn refused_behind_route(fetch: &Fetch, routing: &Routing, status: u16, alike: &[Fetch]) -> Note {
    let source = if alike.is_empty() {
        "No backend does so when it is asked directly.".to_owned()
    } else {
        format!("So does {}, asked directly.", list(alike.iter().map(Fetch::server_in_words)))
    };
    unclear(format!(
        "{} answers {status}, by {} to Service {}. {source} That does not show that this is the right Service for the URL. \
         If the status is as it should be, list it with --expect.",
        fetch.request.url,
        list(routing.rules.iter().map(|rule| &rule.object)),
        list(routing.backends.iter().map(|each| &each.backend.service))
    ))
}

fn shadowed_server(case: &Case, journey: &Journey, process: &str) -> Note {
    let summary = format!(
        "Two servers claim {}, and the node's own gets nothing: {process} listens there, but {}. If \
         that process is the one meant, take the hostPort or the Service off that port.",
        journey.probe.to,
        case.translation(journey).unwrap_or_default()
    );
    shown_by(journey, summary).next(format!("nettrace addr {}", quote(&journey.destination().to_string())))
}
